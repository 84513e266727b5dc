"""A comparison's figures."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mdsdi.comparison.advice import PARTS, metric_name
from mdsdi.comparison.holding_out import HeldOut
from mdsdi.comparison.recommendation import Recommendation
from mdsdi.methods.shared.linear import unit_length
from mdsdi.util.seeds import stream

NAMED_SITES = 10
MOST_POINTS = 1500
LABEL_LENGTH = 45
MARKERS = "os^DvP<X>*"


def candidates_by_site(found: Recommendation) -> Figure:
    showings = found.choice.showings
    figure = Figure(figsize=(9.5, 1.1 + 0.34 * len(showings)), layout="constrained")
    axes = figure.subplots()
    heights = np.arange(len(showings))
    chosen = list(showings).index(found.choice.shipped)
    axes.axhspan(chosen - 0.5, chosen + 0.5, color="#fff3bf")
    scores = np.stack([showing.by_site for showing in showings.values()])
    for site, name in enumerate(found.held_out.names.values()):
        axes.scatter(scores[:, site], heights, s=30, alpha=0.8, zorder=3, **_look(found.held_out, site, name))
    averages = [found.score_of(candidate) for candidate in showings]
    axes.scatter(averages, heights, s=300, marker="|", color="black", linewidths=2, zorder=4, label="average")
    axes.set_yticks(heights, [str(candidate)[:LABEL_LENGTH] for candidate in showings])
    axes.set(
        ylim=(len(showings) - 0.5, -0.5), xlabel=f"{metric_name(found)} (%), {PARTS[found.held_out.kind]} held out"
    )
    axes.grid(axis="y", color="#e3e6ea")
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def sites_in_feature_space(held_out: HeldOut, features: np.ndarray) -> Figure:
    """The two main directions of the features, once each class's mean is removed."""
    rows = stream("map").permutation(len(features))[:MOST_POINTS]
    points = unit_length(features[rows])
    labels = held_out.folds.labels[rows]
    for label in np.unique(labels):
        points[labels == label] -= points[labels == label].mean(0)
    _, directions = np.linalg.eigh(points.T @ points)
    flat = points @ directions[:, [-1, -min(2, len(directions))]]
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    for site, name in enumerate(held_out.names.values()):
        across, up = flat[held_out.folds.sites[rows] == site].T
        axes.scatter(across, up, s=10, alpha=0.65, **_look(held_out, site, name))
    axes.set(xticks=[], yticks=[], xlabel="first direction", ylabel="second direction")
    if len(held_out.names) <= NAMED_SITES:
        figure.legend(loc="outside right upper", frameon=False, markerscale=2)
    return figure


def _look(held_out: HeldOut, site: int, name: str) -> dict[str, Any]:
    look = {"color": f"C{site % 10}", "marker": MARKERS[site % len(MARKERS)]}
    if len(held_out.names) <= NAMED_SITES:
        look["label"] = " " + name[:LABEL_LENGTH]  # matplotlib hides a label that starts with _
    return look
