"""Where the paper's recipe would harm a user's own data, and what a run does in its place.

A dataset stores what was found at each site. A run goes by its own sources alone, and the changes enter its key, so
only runs that need one differ from the paper's recipe.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from mdsdi.data.augmentation_checks import Contrast, erased_pairs
from mdsdi.errors import shortened
from mdsdi.spec.config import Augmentation, Training
from mdsdi.spec.runs import RunSpec

UNEVEN_FROM = 3  # the largest class over the smallest
# The paper's crops are no wider than this, and no taller.
WIDEST_CROP = 4 / 3


@dataclass(frozen=True)
class Hazards:
    """By each site's id. Each is left empty where no run would change for it."""

    class_sizes: dict[str, list[int]] = field(default_factory=dict)
    contrasts: list[Contrast] = field(default_factory=list)
    oblong: list[str] = field(default_factory=list)

    def pooled_sizes(self, sites: list[str]) -> np.ndarray:
        return np.sum([sizes for site, sizes in self.class_sizes.items() if site in sites], axis=0, dtype=int)

    def are_uneven(self, sites: list[str]) -> bool:
        return bool(self.class_sizes) and is_uneven(self.pooled_sizes(sites))

    def training_for(self, training: Training, sites: list[str]) -> Training:
        if not self.are_uneven(sites):
            return training
        select_by = "balanced_accuracy" if training.select_by == "accuracy" else training.select_by
        return replace(training, balance_classes=True, select_by=select_by)

    def augmentation_for(self, augmentation: Augmentation, sites: list[str]) -> Augmentation:
        erased = erased_pairs(self.contrasts, sites)
        if "side" in erased:
            augmentation = replace(augmentation, flip=False)
        if "colour" in erased:
            augmentation = replace(augmentation, hue=0.0, grey=0.0)
        if augmentation.crop < 1 and set(self.oblong) & set(sites):
            augmentation = replace(augmentation, follow_shape=True)
        return augmentation

    def spec_for(self, spec: RunSpec, domains: list[str]) -> RunSpec:
        sources = [domain for domain in domains if domain not in spec.held_out]
        spec = replace(spec, training=self.training_for(spec.training, sources))
        if spec.backbone.traits.on_pixels:
            return replace(spec, augmentation=self.augmentation_for(spec.augmentation, sources)).with_harmless_views()
        return spec

    def on_classes(self, sites: list[str], classes: list[str]) -> list[str]:
        if not self.are_uneven(sites):
            return []
        sizes = self.pooled_sizes(sites)
        rarest = int(np.where(sizes > 0, sizes, sizes.sum()).argmin())
        return [
            f"The classes are uneven: '{shortened(classes[rarest])}' is {sizes[rarest] / sizes.sum():.1%} of the "
            "images, "
            f"and '{shortened(classes[sizes.argmax()])}' {sizes.max() / sizes.sum():.1%}. So every class counts alike "
            "in training and in selection, by balanced accuracy."
        ]

    def on_augmentation(self, sites: list[str], classes: list[str]) -> list[str]:
        turned_off = {"side": "makes no flips", "colour": "changes no hue and turns nothing grey"}
        return [
            f"Only {cue} tells '{shortened(classes[one])}' from '{shortened(classes[other])}', so fine-tuning "
            f"{turned_off[cue]}."
            for cue, (one, other) in erased_pairs(self.contrasts, sites).items()
        ]


def is_uneven(class_sizes: np.ndarray) -> bool:
    present = class_sizes[class_sizes > 0]
    return bool(present.size and present.max() >= UNEVEN_FROM * present.min())


def is_oblong(width: int, height: int) -> bool:
    # A little room, for 4 : 3 is seldom exact after resizing.
    return max(width, height) > 1.02 * WIDEST_CROP * min(width, height)
