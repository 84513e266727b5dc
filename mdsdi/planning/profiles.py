"""Ready-made grids, and writing one into params.yaml."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ruamel.yaml.comments import CommentedSeq

from mdsdi.data.prepare import ensure_dataset
from mdsdi.data.recipe import recipe_for
from mdsdi.data.stored import read_info
from mdsdi.planning.grid import plan_stages
from mdsdi.planning.params import parse_config
from mdsdi.planning.planner import backbone_section
from mdsdi.spec.backbone_config import ConvNet, ResNet, SmallConvNet
from mdsdi.spec.catalogue import CATALOGUE
from mdsdi.spec.config import Config, Grid
from mdsdi.spec.method_names import ABLATIONS, LATER_METHODS, PAPER_METHODS
from mdsdi.spec.params_file import editing
from mdsdi.spec.wrappers import WRAPPERS
from mdsdi.store import Store
from mdsdi.util.errors import UserError, nearest

DIGIT_DATASETS = [name for name, benchmark in CATALOGUE.items() if benchmark.digits]
PHOTO_DATASETS = [name for name in CATALOGUE if name not in DIGIT_DATASETS]


@dataclass(frozen=True)
class Profile:
    """`ablations_only` are datasets that meet the ablations and not the methods. `steps` is set by section."""

    datasets: list[str]
    methods: list[str]
    ablated: list[str]
    digits: str
    digit_backbone: str
    steps: dict[str, int]
    ablations_only: list[str] = field(default_factory=list)
    photo_backbone: str = "resnet"
    recommend: bool = False


COMPARED_METHODS = ["erm", "coral", "groupdro", "mixup", "mdsdi"]
MODERN_METHODS = ["erm", "coral", "mdsdi", *LATER_METHODS, *WRAPPERS, "miro_swad", "mdsdi_swad"]
_SMALL = {"digits": "auto", "digit_backbone": "small_convnet", "steps": {"small_convnet": SmallConvNet.steps}}
PROFILES = {
    "quick": Profile(DIGIT_DATASETS, ["erm", "mdsdi"], ["background_colored_mnist"], **_SMALL),  # type: ignore[arg-type]
    "digits": Profile(DIGIT_DATASETS, list(PAPER_METHODS), ["background_colored_mnist"], **_SMALL),  # type: ignore[arg-type]
    "compare": Profile([], COMPARED_METHODS, [], "auto", "small_convnet", {}, photo_backbone="frozen", recommend=True),
    "modern": Profile(PHOTO_DATASETS, MODERN_METHODS, [], "full", "convnet", {"resnet": ResNet.steps}),
    "paper": Profile(
        datasets=list(CATALOGUE),
        methods=list(PAPER_METHODS),
        ablated=["background_colored_mnist", "pacs"],
        digits="full",
        digit_backbone="convnet",
        steps={"convnet": ConvNet.steps, "resnet": ResNet.steps},
        ablations_only=["background_colored_mnist"],
    ),
}


@dataclass(frozen=True)
class Choices:
    """What the user changes about a profile. A dataset may be given as NAME=SOURCE, which also declares it."""

    datasets: Sequence[str] | None = None
    methods: Sequence[str] | None = None
    ablations: Sequence[str] | None = None
    seeds: Sequence[int] | None = None
    steps: int | None = None
    draws: int = 1


def apply_profile(name: str, choices: Choices) -> Config:
    """Rewrite `grid`, and the budget that the profile owns. Nothing is written unless the result is valid."""
    if name not in PROFILES:
        raise UserError(f"Unknown profile '{name}'. {nearest(name, PROFILES)}")
    profile = PROFILES[name]
    if not (choices.datasets or profile.datasets):
        raise UserError(f"The profile {name} has no dataset of its own. Add --datasets NAME=PATH.")
    with editing() as document:
        datasets = []
        for entry in choices.datasets or profile.datasets:
            dataset, _, source = entry.partition("=")
            datasets.append(dataset)
            if source:
                _section(document, "own_datasets")[dataset] = source
        grid = _grid(name, datasets, choices, parse_config({**document, "grid": None}))
        for key, value in asdict(grid).items():
            _section(document, "grid")[key] = _flow(value) if isinstance(value, list) else value
        config = parse_config(document)
        steps = dict(profile.steps)
        if choices.steps is not None:
            steps |= {backbone_section(config, dataset): choices.steps for dataset in datasets}
        for section, count in steps.items():
            _section(document, section)["steps"] = count
        config = parse_config(document)
        plan_stages(config)
    return config


def _section(document: Any, name: str) -> Any:
    if document.get(name) is None:
        document[name] = {}
    return document[name]


def _flow(items: list[Any]) -> CommentedSeq:
    sequence = CommentedSeq(items)
    sequence.fa.set_flow_style()
    return sequence


def _test_envs(config: Config, dataset: str) -> list[str]:
    if dataset not in config.dataset_names:
        raise UserError(
            f"Unknown dataset '{dataset}'; give your own as NAME=PATH. {nearest(dataset, config.dataset_names)}"
        )
    if dataset in CATALOGUE:
        domains = CATALOGUE[dataset].test_envs
    else:
        domains = read_info(ensure_dataset(Store.open(), recipe_for(config, dataset))).test_envs
    return [f"{dataset}/{domain}" for domain in domains]


def _grid(name: str, datasets: list[str], choices: Choices, config: Config) -> Grid:
    profile = PROFILES[name]
    # Naming methods asks for those alone, on every dataset; naming ablations asks for them on every dataset.
    if choices.ablations is not None:
        ablations, ablated = list(choices.ablations), datasets
    else:
        ablations = [] if choices.methods else list(ABLATIONS)
        ablated = [dataset for dataset in datasets if dataset in profile.ablated]
    methods = list(choices.methods or profile.methods)
    compared = [d for d in datasets if choices.methods or not ablations or d not in profile.ablations_only]
    envs = {dataset: _test_envs(config, dataset) for dataset in datasets}
    return Grid(
        profile=name,
        datasets=datasets,
        test_envs=[env for dataset in compared for env in envs[dataset]],
        methods=methods if compared else [],
        ablation_envs=[env for dataset in ablated for env in envs[dataset]] if ablations else [],
        ablations=ablations if ablated else [],
        seeds=list(choices.seeds or Grid().seeds),
        draws=choices.draws,
        digits=profile.digits,  # type: ignore[arg-type]
        digit_backbone=profile.digit_backbone,  # type: ignore[arg-type]
        photo_backbone=profile.photo_backbone,  # type: ignore[arg-type]
        recommend=profile.recommend,
    )
