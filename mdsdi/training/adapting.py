"""A finished run with its last layer fitted to the held-out images, whose labels it never reads."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mdsdi.errors import UserError
from mdsdi.linear.adaptation import UNLABELLED, Geometry, adapted_head, t3a_head
from mdsdi.linear.sample import Sample, sample_rows
from mdsdi.spec.runs import MODEL_FILE, read_result
from mdsdi.training.averaging import with_weights
from mdsdi.training.checkpoint import Weights
from mdsdi.training.last_layer import LastLayer, typical_length
from mdsdi.training.loop import DivergedError, Loop
from mdsdi.training.saved_model import read_model


def settle_on_adapted(loop: Loop, base_run: Path, held_out: Sequence[np.ndarray]) -> None:
    """Validation is of the model before adapting, so that a search chooses as it does for that model."""
    if not held_out:
        raise UserError(f"{loop.spec.wrapped_name} adapts to a held-out domain. Give --test-env, or use `mdsdi adapt`.")
    base = read_result(base_run)
    if base.selected_step is None:
        raise DivergedError(base.diverged_at or 0)
    weights = read_model(base_run / MODEL_FILE)[1]
    loop.state.step = base.selected_step
    loop.settle_on(weights)
    with with_weights(loop.method, weights):
        adapted = _adapted_weights(loop, held_out)
    loop.state.kept.update(dict.fromkeys(loop.state.kept, adapted))


def _adapted_weights(loop: Loop, held_out: Sequence[np.ndarray]) -> Weights:
    """Several held-out domains are taken as one site."""
    spec = loop.spec
    scorer = loop.scorer
    layer = LastLayer(loop.method, spec.method)

    def features_of(domains: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([layer.split(scorer.outputs(rows, layer).numpy())[0] for rows in domains])

    features = features_of(held_out)
    if spec.recipe == "t3a":
        return layer.weights_with(t3a_head(layer.head(1), features), 1)
    dataset = scorer.images.dataset
    rows = np.concatenate(loop.validation_rows)
    if not spec.backbone.traits.on_pixels:  # a whole network bends the features of the images that it trains on
        rows = np.concatenate([rows, *loop.train_rows])
    rows = rows[sample_rows(dataset.labels[rows], dataset.domains[rows])]
    by_domain = [rows[dataset.domains[rows] == domain] for domain in np.unique(dataset.domains[rows])]
    rows = np.concatenate(by_domain)
    source_features = features_of(by_domain)
    scale = typical_length(source_features)
    sources = Sample(source_features / scale, dataset.labels[rows], dataset.domains[rows])
    geometry = Geometry(sources, len(dataset.info.classes))
    head = adapted_head(geometry, layer.head(scale), features / scale, np.full(len(features), UNLABELLED))
    return layer.weights_with(head, scale)
