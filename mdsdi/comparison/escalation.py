"""Dearer features, which a comparison tries if its best head leaves room and its minutes allow."""

from collections.abc import Mapping
from typing import NamedTuple

from mdsdi.comparison.candidates import Encoder
from mdsdi.spec.backbone_config import MOST_VIEWS
from mdsdi.training.encoding import Speed

USUAL_MINUTES = 20.0
GOOD_ENOUGH = 95.0


class Escalation(NamedTuple):
    """Embedding with `encoder` takes `seconds`, and with what came before it `minutes_in_all`."""

    encoder: Encoder
    seconds: float
    minutes_in_all: float


def plan_escalation(speeds: Mapping[Encoder, Speed], images: int) -> Escalation | None:
    """Views of the first backbone alone: with few sites, more candidates only made the choice noisier.

    Stored features cost as if they were new, so that a repeated command makes the same plan.
    """
    first = next(iter(speeds))
    if first.views > 1:
        return None
    spent = images * sum(speed.seconds_an_image for speed in speeds.values())
    seconds = images * MOST_VIEWS * speeds[first].seconds_an_image
    return Escalation(Encoder(first.arch, MOST_VIEWS), seconds, (spent + seconds) / 60)
