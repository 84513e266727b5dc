"""Probabilities that mean what they say, and the confidence below which an answer is unsure.

The temperature is that of Guo et al., "On Calibration of Modern Neural Networks", 2017. The threshold is found by
fixed-sequence testing from several starts, as in Angelopoulos et al., "Learn then Test", 2021.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from mdsdi.errors import UserError
from mdsdi.evaluation.model_folder import CALIBRATION_FILE, HOW_TO_ADD, part_of
from mdsdi.settings import Positive
from mdsdi.spec.records import read_record, seal

TEMPERATURES = (0.01, 100.0)
STEPS = 100  # thresholds that keep 1%, 2%, … of the images
FIRST_STEPS = (14, 29, 49, 74)
RISK = 0.1  # the chance that a threshold's true error is above the bound
NEVER = 2.0  # a confidence that no answer reaches
Basis = Literal["held-out sites", "cross-validation", "validation", "the site's labels"]
DESCRIBED = {
    "held-out sites": "images of sites that were held out in turn",
    "cross-validation": "cross-validated images, which show no shift",
    "validation": "images that the model did not train on",
    "the site's labels": "labelled images of the new site, cross-validated",
}


class Step(NamedTuple):
    """Of the calibrating images, `kept` were at least this confident, and `wrong` of those were mistaken."""

    confidence: float
    kept: int
    wrong: int


class Threshold(NamedTuple):
    """`kept` and `error` are in percent, on the calibrating images. `error` is None where none is kept."""

    confidence: float
    kept: float
    error: float | None


@dataclass(frozen=True)
class Calibration:
    """Logits are divided by `temperature`. `steps` go from the most confident answers to all of them."""

    temperature: Positive
    basis: Basis
    steps: Annotated[list[Step], Field(min_length=STEPS, max_length=STEPS)]

    @property
    def images(self) -> int:
        return self.steps[-1].kept

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(logits.astype(np.float64) / self.temperature)

    def threshold(self, max_error: float) -> Threshold:
        """The lowest confidence at which the error is shown to be at most `max_error` percent."""
        from scipy.special import bdtr

        if not 0 < max_error < 100:
            raise UserError(f"--max-error is {max_error:g}. Give a percentage above 0 and below 100, such as 2.")
        passed = []
        for first in FIRST_STEPS:
            for step in self.steps[first:]:
                if bdtr(step.wrong, step.kept, max_error / 100) > RISK / len(FIRST_STEPS):
                    break
                passed.append(step)
        if not passed:
            return Threshold(NEVER, 0.0, None)
        widest = max(passed, key=lambda step: step.kept)
        return Threshold(widest.confidence, 100 * widest.kept / self.images, 100 * widest.wrong / widest.kept)

    def promise(self, max_error: float) -> str:
        """What `max_error` will do, and how far that can be trusted."""
        threshold = self.threshold(max_error)
        measured = f"{self.images:,} {DESCRIBED[self.basis]}"
        if threshold.error is None:
            return (
                f"Every answer is unsure: no confidence kept the error within {max_error:g}% beyond chance, on "
                f"{measured}. Allow more error, or calibrate on more labelled images."
            )
        return (
            f"Answers below a probability of {threshold.confidence:.4f} are unsure: expect about "
            f"{100 - threshold.kept:.0f}% of them. The others had {threshold.error:.1f}% errors on {measured}. "
            f"On images like those the error is within {max_error:g}% with {1 - RISK:.0%} confidence. Under a "
            "new shift, or with unknown classes, that is an estimate and no guarantee."
        )


def softmax(logits: np.ndarray) -> np.ndarray:
    shifted = np.exp(logits - logits.max(1, keepdims=True))
    return shifted / shifted.sum(1, keepdims=True)


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The temperature of least cross-entropy."""
    from scipy.optimize import minimize_scalar

    count, classes = logits.shape
    centred = logits.astype(np.float64) - logits.max(1, keepdims=True)
    # As if one more image had been seen, of any class. Else a model that made no mistake would be certain of all.
    doubt = 1 / (count + classes)
    target = (1 - doubt) * centred[np.arange(count), labels] + doubt * centred.mean(1)

    def loss(log_temperature: float) -> float:
        scale = np.exp(-log_temperature)
        return float(np.mean(np.log(np.exp(scale * centred).sum(1)) - scale * target))

    return float(np.exp(minimize_scalar(loss, bounds=np.log(TEMPERATURES), method="bounded").x))


def calibrate(logits: np.ndarray, labels: np.ndarray, basis: Basis) -> Calibration:
    """`logits` must be of images that the model behind them did not train on."""
    temperature = fit_temperature(logits, labels)
    confidence = softmax(logits.astype(np.float64) / temperature).max(1)
    is_wrong = logits.argmax(1) != labels
    shares = np.arange(1, STEPS + 1) / STEPS
    steps = []
    for least in np.quantile(confidence, 1 - shares, method="lower"):
        is_kept = confidence >= least
        steps.append(Step(float(least), int(is_kept.sum()), int(is_wrong[is_kept].sum())))
    return Calibration(temperature, basis, steps)


def calibration_text(calibration: Calibration) -> str:
    """The content of CALIBRATION_FILE."""
    return seal("calibration", asdict(calibration)) + "\n"


def read_calibration(model_file: Path) -> Calibration | None:
    """The calibration beside this model, if it has one."""
    file = part_of(model_file, CALIBRATION_FILE)
    return read_record(file, "calibration", Calibration) if file else None


def required(calibration: Calibration | None) -> Calibration:
    if calibration is None:
        raise UserError(f"--max-error needs a calibration, and this model holds none. {HOW_TO_ADD}")
    return calibration
