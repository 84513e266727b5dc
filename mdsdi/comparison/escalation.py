"""Dearer features, which a comparison tries while its best head leaves room and its minutes last."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass

from mdsdi.comparison.candidates import Encoder
from mdsdi.spec.backbone_config import MOST_VIEWS
from mdsdi.training.encoding import Speed
from mdsdi.util.progress import duration

USUAL_MINUTES = 20.0
GOOD_ENOUGH = 95.0


@dataclass(frozen=True)
class Escalation:
    """`affordable` gives each encoder's seconds, the cheapest first. All of them would take `minutes_for_all`."""

    affordable: dict[Encoder, float]
    too_dear: list[Encoder]
    minutes_for_all: float

    def announce(self, best_score: float) -> None:
        steps = [f"{encoder} (about {duration(seconds)})" for encoder, seconds in self.affordable.items()]
        if steps:
            print(f"The best head has {best_score:.1f}. Next: {', then '.join(steps)}.", file=sys.stderr)


def plan_escalation(speeds: Mapping[Encoder, Speed], images: int, minutes: float) -> Escalation:
    """Stored features cost as if they were new, so that a repeated command makes the same plan."""
    costs = {encoder: images * speed.seconds_an_image for encoder, speed in speeds.items()}
    spent = sum(costs.values())
    affordable = {}
    too_dear = []
    for encoder in sorted(costs, key=lambda encoder: costs[encoder]):
        if encoder.views > 1:
            continue
        seconds = MOST_VIEWS * costs[encoder]
        spent += seconds
        with_views = Encoder(encoder.arch, MOST_VIEWS)
        if spent <= 60 * minutes:
            affordable[with_views] = seconds
        else:
            too_dear.append(with_views)
    return Escalation(affordable, too_dear, spent / 60)
