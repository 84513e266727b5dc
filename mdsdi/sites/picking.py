"""The images most worth labelling: doubtful ones that stand for many others.

It is the clustering of Prabhu et al., "Active Domain Adaptation via Clustering Uncertainty-weighted Embeddings", 2021,
with the margin between the two likeliest classes as the doubt.
"""

import warnings

import numpy as np

LEAST_DOUBT = 1e-3


def pick_rows(features: np.ndarray, probabilities: np.ndarray, count: int) -> list[int]:
    """Distinct rows, the one that stands for the most doubt first."""
    if not count:
        return []
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    second, first = np.sort(probabilities, 1)[:, -2:].T
    doubt = 1 - (first - second) + LEAST_DOUBT
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # fewer distinct features than picks
        clusters = KMeans(count, n_init=1, random_state=0).fit(features, sample_weight=doubt)
    distances = clusters.transform(features)
    picks = []
    for cluster in np.argsort(-np.bincount(clusters.labels_, doubt, count), kind="stable"):
        picks.append(int(distances[:, cluster].argmin()))
        distances[picks[-1]] = np.inf
    return picks
