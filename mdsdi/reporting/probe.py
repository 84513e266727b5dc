"""The paper's central claim, measured: Z_I should hide the domain, Z_S show it, and the two be unrelated."""

import warnings
from collections.abc import Mapping

import numpy as np

FOLDS = 3


def domain_probe(features: np.ndarray, domains: np.ndarray) -> float | None:
    """A fresh logistic regression's balanced accuracy on the domain, cross-validated, in percent."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from threadpoolctl import threadpool_limits

    counts = np.unique(domains, return_counts=True)[1]
    if len(counts) < 2 or counts.min() < FOLDS:
        return None
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=300, class_weight="balanced"))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), threadpool_limits(1):
        folds = cross_val_score(probe, features.astype(np.float64), domains, cv=FOLDS, scoring="balanced_accuracy")
    return 100 * float(folds.mean())


def mean_absolute_correlation(first: np.ndarray, second: np.ndarray) -> float | None:
    """Pearson's |r|, averaged over all pairs of a feature of each. Constant features are left out."""

    def standardised(features: np.ndarray) -> np.ndarray:
        varying = features[:, np.ptp(features, axis=0) > 0].astype(np.float64)
        return (varying - varying.mean(0)) / varying.std(0)

    correlations = standardised(first).T @ standardised(second) / len(first)
    return float(np.abs(correlations).mean()) if correlations.size else None


def measure(features: Mapping[str, np.ndarray], source_indices: list[int]) -> dict[str, float]:
    """Each representation's probe accuracy, and their "correlation", on the sources' validation images."""
    rows = np.isin(features["domain"], source_indices)
    named = {name: values[rows] for name, values in features.items() if values.ndim == 2}
    found = {name: domain_probe(values, features["domain"][rows]) for name, values in named.items()}
    if len(named) == 2:
        found["correlation"] = mean_absolute_correlation(*named.values())
    return {name: round(value, 4) for name, value in found.items() if value is not None}
