"""Data and templates for `dvc plots`: the featured runs' curves and confusion matrices."""

import json
from typing import Any

import pandas as pd

from mdsdi.pages.escaping import csv_text
from mdsdi.reporting.study import Study

LOSS_POINTS = 25
COMMON = {
    "$schema": "https://vega.github.io/schema/vega-lite/v5.json",
    "data": {"values": "<DVC_METRIC_DATA>"},
    "title": "<DVC_METRIC_TITLE>",
}
CURVES = {
    "facet": {"field": "panel", "type": "nominal", "title": None},
    "columns": 3,
    "resolve": {"scale": {"x": "independent", "y": "independent"}},
    "spec": {
        "width": 260,
        "height": 180,
        "mark": {"type": "line", "point": {"size": 10}, "tooltip": True},
        "encoding": {
            "x": {"field": "<DVC_METRIC_X>", "type": "quantitative"},
            "y": {"field": "<DVC_METRIC_Y>", "type": "quantitative", "scale": {"zero": False}},
            "color": {"field": "method", "type": "nominal", "scale": {"scheme": "category20"}},
            "strokeDash": {"field": "rev", "type": "nominal"},
        },
    },
}
CONFUSION = {
    "facet": {
        "row": {"field": "panel", "type": "nominal", "title": None},
        "column": {"field": "rev", "type": "nominal"},
    },
    "resolve": {"scale": {"x": "independent", "y": "independent", "color": "independent"}},
    "spec": {
        "width": 240,
        "height": 240,
        "mark": {"type": "rect", "tooltip": True},
        "encoding": {
            "x": {"field": "<DVC_METRIC_X>", "type": "nominal"},
            "y": {"field": "<DVC_METRIC_Y>", "type": "nominal"},
            "color": {"field": "images", "type": "quantitative"},
        },
    },
}


def _csv(rows: list[tuple[Any, ...]], columns: list[str]) -> str:
    # DVC cannot plot a file without rows, which is all there is when every run diverged.
    frame = pd.DataFrame(rows or [("nothing to show", *[0] * (len(columns) - 1))], columns=columns)
    return str(frame.to_csv(index=False, lineterminator="\n", float_format="%.5g"))


def files(study: Study) -> dict[str, str]:
    validation: list[tuple[Any, ...]] = []
    losses: list[tuple[Any, ...]] = []
    confusion: list[tuple[Any, ...]] = []
    for dataset, results in study.results.items():
        classes = [csv_text(name) for name in results.info.classes]
        for run in (run for run in results.runs if run.featured):
            place = f"{dataset}/{run.env}, seed {run.seed}"
            validation += [(place, run.name, entry.step, entry.accuracy) for entry in run.result.history]
            confusion += [(f"{place}: {run.name}", classes[a], classes[p], count) for a, p, count in run.confusion]
            for name, points in run.result.curves.items():
                kept = points[:: -max(1, len(points) // LOSS_POINTS)][::-1]
                losses += [(f"{place}: {name}", run.name, step, value) for step, value in kept]
    return {
        "validation.csv": _csv(validation, ["panel", "method", "step", "accuracy"]),
        "losses.csv": _csv(losses, ["panel", "method", "step", "value"]),
        "confusion.csv": _csv(confusion, ["panel", "actual", "predicted", "images"]),
        "curves.vega.json": json.dumps(COMMON | CURVES, indent=1) + "\n",
        "confusion.vega.json": json.dumps(COMMON | CONFUSION, indent=1) + "\n",
    }
