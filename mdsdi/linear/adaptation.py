"""A linear head for a new site.

A feature is taken to be its site's centre, plus its class's direction times the site's contrast, plus noise that all
classes share. Centre and contrast are estimated from the predicted classes, so that they do not follow the site's mix
of classes, as its plain mean would. The class means then move towards the site's own. The nearest of those means and
the model's own head, moved to the site, have an equal say. The constants were chosen on the PACS sample.
"""

from typing import NamedTuple

import numpy as np

from mdsdi.linear.calibration import softmax
from mdsdi.linear.sample import Sample, group_means, group_sums
from mdsdi.methods.shared.linear import LinearHead, fit_probe, unit_length

UNLABELLED = -1
STRENGTH = 1.0  # scikit-learn's C, on features of length 1
LEAST_IMAGES = 30
ROUNDS = 10
SHRINKAGE = 0.3  # of the noise's covariance, towards a sphere
CONTRASTS = (0.3, 1.2)
CONTRAST_PRIOR_IMAGES = 50  # a contrast of 1 counts as this many images of the site
MEAN_PRIOR_IMAGES = 10  # so does a class's mean from the sources
LABEL_WEIGHT = 3.0  # a labelled image of the site counts as this many others
SUPPORTS = 100  # the paper's M


class Geometry:
    """The sources' classes as directions from their centre, with each source's offset removed, and the noise."""

    def __init__(self, sources: Sample, classes: int) -> None:
        from scipy.linalg import cholesky

        self.sources = sources
        features, labels, sites = sources
        offsets = np.zeros((sites.max() + 1, features.shape[1]), features.dtype)
        for _ in range(ROUNDS):
            means = group_means(features - offsets[sites], labels, classes)
            offsets = group_means(features - means[labels], sites, len(offsets))
        self.offsets = offsets
        self.is_known = np.bincount(labels, minlength=classes) > 0
        self.centre = means[self.is_known].mean(0)
        self.directions = means - self.centre
        residuals = features - means[labels] - offsets[sites]
        covariance = (residuals.T @ residuals / len(residuals)).astype(np.float64)
        sphere = max(float(covariance.diagonal().mean()), 1e-9) * np.eye(len(covariance))
        self._factor = cholesky((1 - SHRINKAGE) * covariance + SHRINKAGE * sphere, lower=True)

    def whitened(self, rows: np.ndarray) -> np.ndarray:
        """In coordinates where the noise is alike in all directions."""
        from scipy.linalg import solve_triangular

        return solve_triangular(self._factor, rows.T, lower=True).T

    def nearest_mean_head(self, whitened_means: np.ndarray) -> LinearHead:
        """For features that are not whitened."""
        from scipy.linalg import solve_triangular

        weight = solve_triangular(self._factor, whitened_means.T, lower=True, trans="T").T
        return LinearHead(weight, -np.square(whitened_means).sum(1) / 2)


class Placement(NamedTuple):
    """Where a site lies. `contrast` is how far apart its classes are, where the sources' is 1."""

    centre: np.ndarray
    contrast: float


def adapted_head(geometry: Geometry, head: LinearHead, features: np.ndarray, labels: np.ndarray) -> LinearHead:
    """From all the site's images. `labels` is UNLABELLED for any or all of them. Logits keep `head`'s scale."""
    classes = len(geometry.is_known)
    is_labelled = labels != UNLABELLED
    is_new = ~geometry.is_known
    is_unseen = is_new & (np.bincount(labels[is_labelled], minlength=classes) == 0)
    site = geometry.whitened(features)
    # A new class has no mean but that of its labelled images, which is at the site already.
    new_means = group_means(site[is_labelled], labels[is_labelled], classes)

    def best(scores: np.ndarray) -> np.ndarray:
        return np.where(is_labelled, labels, np.where(is_unseen, -np.inf, scores).argmax(1))

    directions = geometry.whitened(geometry.directions)
    placement = Placement(geometry.centre, 1.0)
    for _ in range(ROUNDS):
        moved_means = geometry.whitened(placement.centre) + placement.contrast * directions
        prior = np.where(is_new[:, None], new_means, moved_means)
        guesses = best(-_squared_distances(site, prior))
        is_old = ~is_new[guesses]
        if is_old.any():
            contrast = _contrast(site[is_old], directions[guesses[is_old]], directions[~is_new])
            placement = Placement((features - contrast * geometry.directions[guesses])[is_old].mean(0), contrast)

    own = _moved_head(geometry, head, placement, features, labels)
    own_logits = own.logits(features)
    weights = np.where(is_labelled, LABEL_WEIGHT, 1.0)
    prior_images = np.where(is_new, 1.0, MEAN_PRIOR_IMAGES)
    for _ in range(ROUNDS):
        sums, _ = group_sums(site * weights[:, None], guesses, classes)
        sizes = np.bincount(guesses, weights, classes) + prior_images
        means = (sums + prior_images[:, None] * prior) / sizes[:, None]
        nearest = geometry.nearest_mean_head(means)
        for part in nearest:  # a class without any image gets the others' mean logit, which never wins
            part[is_unseen] = part[~is_unseen].mean(0)
        say = _spread(own) / _spread(nearest)
        distances = _squared_distances(site, means)
        # As if each image were left out of its own mean. Else a wrong guess would confirm itself.
        distances[np.arange(len(site)), guesses] *= np.square(sizes[guesses] / (sizes[guesses] - weights))
        guesses = best(own_logits - say * distances / 2)
    return scaled_like(LinearHead(own.weight + say * nearest.weight, own.bias + say * nearest.bias), head)


def centred_head(geometry: Geometry, head: LinearHead, features: np.ndarray, mix: np.ndarray) -> LinearHead:
    """Where each class's share of the site is known, the site's mean says how far it is offset."""
    offset = features.mean(0) - geometry.centre - mix @ geometry.directions
    return LinearHead(head.weight, (head.bias - head.weight @ offset).astype(head.bias.dtype))


def widened(head: LinearHead, classes: int) -> LinearHead:
    """Any further classes get a logit of 0."""
    added = classes - len(head.bias)
    return LinearHead(np.pad(head.weight, ((0, added), (0, 0))), np.pad(head.bias, (0, added)))


def taught_head(
    sources: Sample, head: LinearHead, features: np.ndarray, labels: np.ndarray, classes: int
) -> LinearHead:
    """From the site's labelled images alone, beside the sources'. It stays near `head`, and keeps its scale."""
    anchor = widened(head, classes)
    is_labelled = labels != UNLABELLED
    both = sources.with_site(features[is_labelled], labels[is_labelled])
    weights = np.concatenate([np.ones(len(sources.labels)), np.full(is_labelled.sum(), LABEL_WEIGHT)])
    # A new class has only its few labelled images to stand against all the others' images.
    totals = np.bincount(both.labels, weights, classes)
    is_new = ~np.isin(both.labels, sources.labels)
    weights[is_new] *= np.maximum(np.median(totals[sources.labels]) / totals[both.labels[is_new]], 1)
    return scaled_like(fit_probe(both.features, both.labels, classes, STRENGTH, weights, anchor), head)


def _contrast(rows: np.ndarray, their_directions: np.ndarray, all_directions: np.ndarray) -> float:
    """The slope of the rows on their classes' directions, pulled towards 1."""
    centred = their_directions - their_directions.mean(0)
    pull = CONTRAST_PRIOR_IMAGES * np.square(all_directions).sum(1).mean() + 1e-12
    return float(np.clip(((centred * rows).sum() + pull) / (np.square(centred).sum() + pull), *CONTRASTS))


def _moved_head(
    geometry: Geometry, head: LinearHead, placement: Placement, features: np.ndarray, labels: np.ndarray
) -> LinearHead:
    """`head` as it answers for an image that is first carried from the site to the sources. Labels teach it there."""
    if (labels != UNLABELLED).any():
        carried = geometry.centre + (features - placement.centre) / placement.contrast
        head = taught_head(geometry.sources, head, carried, labels, len(geometry.is_known))
    bias = placement.contrast * head.logits(geometry.centre) - head.weight @ placement.centre
    return LinearHead(head.weight, bias)


def _squared_distances(rows: np.ndarray, means: np.ndarray) -> np.ndarray:
    return np.square(rows).sum(1)[:, None] - 2 * rows @ means.T + np.square(means).sum(1)


def _spread(head: LinearHead) -> float:
    """How far apart the classes' weights lie."""
    return max(float(np.sqrt(head.weight.var(0).sum())), 1e-12)


def scaled_like(head: LinearHead, other: LinearHead) -> LinearHead:
    """The same answers, with logits about as far apart as the other's."""
    factor = _spread(other) / _spread(head)
    return LinearHead(*((factor * (part - part.mean(0))).astype(other.weight.dtype) for part in head))


def t3a_head(head: LinearHead, features: np.ndarray, most_supports: int = SUPPORTS) -> LinearHead:
    """Each class's template is the mean direction of the surest images taken for it. The weights count as images."""
    from scipy.special import entr

    supports = np.concatenate([head.weight, features])
    probabilities = softmax(head.logits(supports).astype(np.float64))
    surest_first = np.argsort(entr(probabilities).sum(1), kind="stable")
    predicted = probabilities.argmax(1)[surest_first]
    templates = np.zeros_like(head.weight)
    for label in range(len(templates)):
        templates[label] = unit_length(supports[surest_first[predicted == label][:most_supports]]).sum(0)
    return LinearHead(unit_length(templates), np.zeros_like(head.bias))
