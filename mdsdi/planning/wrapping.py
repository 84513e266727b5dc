"""What a wrapper changes in a run's specification."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from mdsdi.errors import UserError, listed
from mdsdi.search import choice, sample
from mdsdi.spec.config import Config
from mdsdi.spec.method_names import ADAPTATIONS, RECIPES
from mdsdi.spec.runs import BackboneSpec, RunSpec

# As shares of the budget, these give the papers' values at 5,000 steps, and scale with a shorter one.
SWAD_VALIDATIONS = 50
SWAD_VALIDATIONS_ON_DOMAIN_NET = 10
EOA_START = 0.02
PROBE_SHARE = 0.1


def swad_interval(steps: int, dataset: str) -> int:
    return max(1, steps // (SWAD_VALIDATIONS_ON_DOMAIN_NET if dataset == "domain_net" else SWAD_VALIDATIONS))


def wrapped(spec: RunSpec, wrappers: Sequence[str], config: Config, fixed: Collection[str]) -> RunSpec:
    """`fixed` are the backbone's keys that the members of a soup must not draw."""
    recipes = [wrapper for wrapper in wrappers if wrapper in RECIPES]
    _check(spec, wrappers, recipes)
    spec = replace(
        spec,
        mixstyle=config.mixstyle if "mixstyle" in wrappers else None,
        swad=config.swad if "swad" in wrappers else None,
    )
    training = spec.training
    backbone = spec.backbone
    if recipes and recipes[0] in ADAPTATIONS:
        # Its one member is the very run of the plain row, so that the two share their training.
        return replace(spec, recipe=recipes[0], members=(backbone,))
    if recipes == ["eoa"]:
        if training.average_from is None and not spec.swad:
            training = replace(training, average_from=int(EOA_START * backbone.steps))
        return replace(spec, recipe="eoa", training=training, members=(backbone,) * config.eoa.members)
    if recipes:
        probe = training.head_steps or max(1, int(PROBE_SHARE * backbone.steps))
        training = replace(training, head_steps=probe, probe_lr=config.diwa.probe_lr)
        drawn = (_mildly_drawn(backbone, number, fixed) for number in range(1, config.diwa.members))
        return replace(spec, recipe=recipes[0], training=training, members=(backbone, *drawn))
    return spec


def _mildly_drawn(backbone: BackboneSpec, number: int, fixed: Collection[str]) -> BackboneSpec:
    """DiWA's mild search, whose rates of 1, 3 and 5 × 10⁻⁵ are here shares of the backbone's."""
    space = {"lr": choice(*(float(f"{share * backbone.lr:.6g}") for share in (0.2, 0.6, 1)))}
    space |= backbone.traits.mild_space
    return replace(backbone, **sample({key: space[key] for key in space if key not in fixed}, "member", number))


def _check(spec: RunSpec, wrappers: Sequence[str], recipes: list[str]) -> None:
    name = "_".join([spec.method, *wrappers])
    if len(recipes) > 1 and not set(recipes).isdisjoint(ADAPTATIONS):
        raise UserError(f"{name} adapts what is not a single trained run. Keep one of {listed(recipes)}.")
    if len(recipes) > 1 or len(set(wrappers)) < len(wrappers):
        raise UserError(f"{name} repeats a wrapper, or combines its runs twice. Keep one of each.")
    if "mixstyle" in wrappers and spec.backbone.family not in ("convnet", "resnet"):
        raise UserError(f"{name} needs pixels, and the layers of the ConvNet or a torchvision ResNet. Use one of them.")
    if "swad" in wrappers and spec.training.average_from is not None:
        raise UserError(f"{name} chooses the steps to average itself. Set training.average_from: null for it.")
    if spec.leave_one_out and (recipes or "swad" in wrappers):
        raise UserError(
            f"{name} makes its model by source validation, so report.selection: leave_one_out has no step to choose. "
            "Take it out of the grid, or use another rule."
        )
