"""A linear head for a new site.

A feature is taken to be its class's mean, plus its site's offset, plus noise that all classes share. The offset is
estimated from the residuals to the predicted classes, so that it does not follow the site's mix of classes, as the
site's mean would. The class means then move part of the way to the site's own. The nearest of those means and the
model's own head, moved by the offset, have an equal say. The constants were chosen on the PACS sample.
"""

import numpy as np

from mdsdi.methods.shared.linear import LinearHead, fit_probe
from mdsdi.sites.sample import Sample, group_means, group_sums

UNLABELLED = -1
STRENGTH = 1.0  # scikit-learn's C, on features of length 1
LEAST_IMAGES = 30
ROUNDS = 10
SHRINKAGE = 0.3  # of the noise's covariance, towards a sphere
PRIOR_IMAGES = 40  # a class's mean from the sources counts as this many images of the site
LABEL_WEIGHT = 3.0  # a labelled image of the site counts as this many others


class Geometry:
    """The sources' class means and site offsets, by least squares, and the noise around them."""

    def __init__(self, sources: Sample, classes: int) -> None:
        from scipy.linalg import cho_factor

        features, labels, sites = sources
        offsets = np.zeros((sites.max() + 1, features.shape[1]), features.dtype)
        for _ in range(ROUNDS):
            self.means = group_means(features - offsets[sites], labels, classes)
            offsets = group_means(features - self.means[labels], sites, len(offsets))
        self.is_known = np.bincount(labels, minlength=classes) > 0
        residuals = features - self.means[labels] - offsets[sites]
        covariance = (residuals.T @ residuals / len(residuals)).astype(np.float64)
        sphere = max(float(covariance.diagonal().mean()), 1e-9) * np.eye(len(covariance))
        self._factor = cho_factor((1 - SHRINKAGE) * covariance + SHRINKAGE * sphere, lower=True)[0]

    def whitened(self, rows: np.ndarray) -> np.ndarray:
        """In coordinates where the noise is alike in all directions."""
        from scipy.linalg import solve_triangular

        return solve_triangular(self._factor, rows.T, lower=True).T

    def nearest_mean_head(self, whitened_means: np.ndarray) -> LinearHead:
        from scipy.linalg import solve_triangular

        weight = solve_triangular(self._factor, whitened_means.T, lower=True, trans="T").T
        return LinearHead(weight, -np.square(whitened_means).sum(1) / 2)


def adapted_head(geometry: Geometry, head: LinearHead, features: np.ndarray, labels: np.ndarray) -> LinearHead:
    """From all the site's images. `labels` is UNLABELLED for any or all of them. Logits keep `head`'s scale.

    `head` must know every class of `labels`, as after `taught_head`.
    """
    is_labelled = labels != UNLABELLED
    is_new = ~geometry.is_known
    classes = len(is_new)
    site = geometry.whitened(features)
    source_means = geometry.whitened(geometry.means)
    labelled_sums, labelled_sizes = group_sums(site[is_labelled], labels[is_labelled], classes)
    is_unseen = is_new & (labelled_sizes[:, 0] == 0)

    def nearest(distances: np.ndarray) -> np.ndarray:
        distances[:, is_unseen] = np.inf
        return np.where(is_labelled, labels, distances.argmin(1))

    def offset(rows: np.ndarray, means: np.ndarray) -> np.ndarray:
        is_old = ~is_new[guesses]
        return (rows[is_old] - means[guesses[is_old]]).sum(0) / max(is_old.sum(), 1)

    # A new class has no mean but that of its labelled images, which is at the site already.
    prior = source_means.copy()
    prior[is_new] = (labelled_sums / np.maximum(labelled_sizes, 1))[is_new]
    for _ in range(ROUNDS):
        guesses = nearest(_squared_distances(site, prior))
        prior[~is_new] = source_means[~is_new] + offset(site, source_means)
    weights = np.where(is_labelled, LABEL_WEIGHT, 1.0)
    prior_images = np.where(is_new, 1.0, PRIOR_IMAGES)
    for _ in range(ROUNDS):
        sums, _ = group_sums(site * weights[:, None], guesses, classes)
        sizes = np.bincount(guesses, weights, classes) + prior_images
        means = (sums + prior_images[:, None] * prior) / sizes[:, None]
        distances = _squared_distances(site, means)
        # As if each image were left out of its own mean. Else a wrong guess would confirm itself.
        distances[np.arange(len(site)), guesses] *= np.square(sizes[guesses] / (sizes[guesses] - weights))
        guesses = nearest(distances)
    of_site = geometry.nearest_mean_head(means)
    for part in of_site:  # a class without any image gets the others' mean logit, and so never wins here
        part[is_unseen] = part[~is_unseen].mean(0)
    of_site = _scaled_like(of_site, head)
    moved_bias = head.bias - head.weight @ offset(features, geometry.means)
    mixed = LinearHead(of_site.weight + head.weight, of_site.bias + moved_bias)
    return _scaled_like(mixed, head)


def taught_head(
    sources: Sample, head: LinearHead, features: np.ndarray, labels: np.ndarray, classes: int
) -> LinearHead:
    """From the site's labelled images alone, beside the sources'. It stays near `head`, and keeps its scale."""
    added = classes - len(head.bias)
    anchor = LinearHead(np.pad(head.weight, ((0, added), (0, 0))), np.pad(head.bias, (0, added)))
    is_labelled = labels != UNLABELLED
    both = sources.with_site(features[is_labelled], labels[is_labelled])
    weights = np.concatenate([np.ones(len(sources.labels)), np.full(is_labelled.sum(), LABEL_WEIGHT)])
    taught = fit_probe(both.features, both.labels, classes, STRENGTH, weights, anchor)
    return _scaled_like(taught, head)


def _squared_distances(rows: np.ndarray, means: np.ndarray) -> np.ndarray:
    return np.square(rows).sum(1)[:, None] - 2 * rows @ means.T + np.square(means).sum(1)


def _scaled_like(head: LinearHead, other: LinearHead) -> LinearHead:
    """The same answers, with logits about as far apart as the other's."""
    weight = head.weight - head.weight.mean(0)
    spread = np.sqrt(weight.var(0).sum())
    factor = np.sqrt(other.weight.var(0).sum()) / spread if spread else 1.0
    return LinearHead(
        (factor * weight).astype(other.weight.dtype),
        (factor * (head.bias - head.bias.mean())).astype(other.weight.dtype),
    )
