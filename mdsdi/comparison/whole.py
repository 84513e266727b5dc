"""A comparison from start to finish: the trials, the choice, the model and the report."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mdsdi.comparison import page
from mdsdi.comparison.backbones import embed_all
from mdsdi.comparison.candidates import Encoder
from mdsdi.comparison.holding_out import MOST_CLUSTERS, HeldOut, by_clusters, by_sites, lone_sites
from mdsdi.comparison.mistake_maps import mistake_maps
from mdsdi.comparison.mistakes import weaknesses
from mdsdi.comparison.recommendation import Recommendation
from mdsdi.comparison.refit import MODEL_FILES, MODEL_FOLDER, deliver
from mdsdi.comparison.runs import Announce, Workspace
from mdsdi.comparison.selection import choose, with_ensemble
from mdsdi.comparison.time_budget import TimeBudget
from mdsdi.comparison.trials import CandidateScorer
from mdsdi.comparison.usability import flaws
from mdsdi.data.layout import are_splits_of_one_site
from mdsdi.data.stored import StoredDataset
from mdsdi.errors import UserError, listed, warn
from mdsdi.linear.metrics import balanced_accuracy
from mdsdi.linear.probe_search import one_blas_thread
from mdsdi.planning.planner import Planner
from mdsdi.spec.config import backbone_section
from mdsdi.spec.data_config import to_type
from mdsdi.spec.method_names import ADAPTATIONS, LINEAR_HEADS
from mdsdi.util.outputs import Content, Outputs

REPORTS = ("report.md", "report.html", "comparison.json")


def check_destination(out: Path) -> None:
    Outputs(out, "compare").check([*REPORTS, *(f"{MODEL_FOLDER}/{name}" for name in MODEL_FILES)])


def compare_on(
    workspace: Workspace,
    out: Path,
    methods: Sequence[str],
    seeds: Sequence[int],
    backbones: Sequence[str] = (),
    all_required: bool = True,
    clusters: int | None = None,
    announce: Announce = lambda jobs: None,
    minutes: float | None = None,
) -> Recommendation:
    """Write the report and the model to `out`. Without `backbones`, the one is `frozen.arch`.

    `announce` is shown each batch of runs before it starts. With `minutes`, slower candidates may follow.
    """
    dataset = StoredDataset(workspace.folder)
    is_frozen = backbone_section(workspace.config, workspace.dataset) == "frozen"
    _check(workspace, is_frozen, clusters)
    held_out = by_sites(dataset)
    methods = _able_to_run(workspace, dataset, held_out, methods)
    if not (methods or is_frozen):
        raise UserError("None of these methods can train on these sites. Add erm, or leave out --fine-tune.")
    frozen = workspace.config.frozen
    encoders = [Encoder(arch, frozen.views, frozen.blocks) for arch in backbones or [frozen.arch]]
    required = len(encoders) if all_required else 1
    embedded = embed_all(workspace, dataset, encoders[:required]) if is_frozen else {}
    if clusters:
        held_out = by_clusters(dataset, next(iter(embedded.values())).features, clusters)
    scorer = CandidateScorer(workspace, dataset, held_out, embedded, methods, seeds, announce)
    budget = TimeBudget(scorer, minutes) if minutes and embedded else None
    scored_poorly = False
    if budget:
        for encoder in encoders[required:]:
            budget.add_second_backbone(encoder)
        scored_poorly = budget.spend()
    with one_blas_thread(), tempfile.TemporaryDirectory() as scratch:
        choice = choose(scorer)
        if scored_poorly:
            choice = with_ensemble(scorer, choice, scorer.tuned)
        logits = scorer.held_out_logits(choice.shipped)
        weakest = weaknesses(held_out, workspace.info.classes, logits)
        # Building each fold's model again would be most of the time of a quick or an easy comparison.
        heat = mistake_maps(scorer, choice.shipped, weakest) if scored_poorly else {}
        delivery = deliver(scorer, choice.shipped, logits, Path(scratch))
        found = Recommendation(
            runs=scorer.runs(list(choice.standings)),
            held_out=held_out,
            metric=scorer.metric,
            choice=choice,
            speeds={encoder: backbone.speed for encoder, backbone in scorer.backbones.items()},
            embeddings={encoder: backbone.config.frozen.embedding for encoder, backbone in scorer.backbones.items()},
            seconds_an_image=delivery.seconds_an_image,
            weaknesses=weakest,
            balanced_accuracy=balanced_accuracy(dataset.labels, logits.argmax(1)),
            flaws=flaws(held_out, workspace.info.classes, logits.argmax(1)),
            untried=budget.untried if budget else None,
            remarks=delivery.remarks,
            extras=delivery.extras,
        )
        of_shipped = scorer.backbones.get(choice.baseline.encoder)
        reports = (
            page.markdown(found),
            page.html(found, dataset, of_shipped.features if of_shipped else None, out / MODEL_FOLDER, heat),
            json.dumps(found.as_json(), indent=1) + "\n",
        )
        files: dict[str, Content] = {f"{MODEL_FOLDER}/{name}": content for name, content in delivery.files.items()}
        Outputs(out, "compare").write(files | dict(zip(REPORTS, reports, strict=True)))
    return found


def _check(workspace: Workspace, is_frozen: bool, clusters: int | None) -> None:
    if workspace.info.test_envs != workspace.domains:
        raise UserError(
            f"A comparison holds out each domain in turn, and {workspace.info.title} allows that of "
            f"{len(workspace.info.test_envs)}. Train on it with `mdsdi train`."
        )
    entry = workspace.config.own_datasets.get(workspace.dataset)
    if entry and not entry.layout and entry.domain_column == "domain" and are_splits_of_one_site(workspace.domains):
        section = f"own_datasets.{workspace.dataset}"
        raise UserError(
            f"The domains {listed(workspace.domains)} look like splits of one site, which would flatter the forecast "
            "for "
            f"a new one. Choose a reading.\n  One site: {to_type(section, 'layout', 'any/class')}\n"
            f"  Several: {to_type(section, 'layout', 'folders')}"
        )
    if not (is_frozen or workspace.info.has_sites):
        raise UserError(
            "Methods are compared by holding out sites, and these images name none. Leave out --fine-tune, sort the "
            "images into <site>/<class>/, or train on all of them with `mdsdi train`."
        )
    if clusters is not None and workspace.info.has_sites:
        raise UserError("--clusters makes stand-in sites, and these images have real ones. Leave it out.")
    if clusters is not None and not 2 <= clusters <= MOST_CLUSTERS:
        raise UserError(f"--clusters is {clusters}. Give a number from 2 to {MOST_CLUSTERS}, such as 4.")


def _able_to_run(workspace: Workspace, dataset: StoredDataset, held_out: HeldOut, methods: Sequence[str]) -> list[str]:
    """Those that need training and can have it here, with ERM first as the simplest."""
    own = [*workspace.config.own_methods, *workspace.config.variants]
    methods = [name for name in dict.fromkeys(methods) if name in own or name not in LINEAR_HEADS]
    if not methods:
        return []
    if held_out.kind != "sites":
        warn(f"Left out, for they need sites: {listed(methods)}.")
        return []
    folds = held_out.folds
    if lone := lone_sites(dataset, held_out):
        warn(f"Left out: {listed(methods)}. They validate at every site, and {listed(lone)} has one image or group.")
        return []
    fewest_sources = len(folds.sizes) - np.bincount(folds.fold_of_site).max()
    able = []
    for name in sorted(methods, key=lambda name: name != "erm"):
        planner = Planner(workspace.config, name)
        if set(planner.wrappers) & set(ADAPTATIONS):
            raise UserError(f"{name} adapts to a held-out site, and the shipped model has none. See `mdsdi adapt`.")
        needed = planner.settings_class.min_sources
        if needed <= fewest_sources:
            able.append(name)
        else:
            warn(f"{name} is left out: it needs {needed} domains besides the held-out one.")
    return able
