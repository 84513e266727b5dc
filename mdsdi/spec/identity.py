"""Names for our code by what it computes, so that an upgrade keeps every stored run and dataset.

An identity has three parts, of which the last two are usually empty:
- what the first release called this code, from released.json, which never changes;
- the corrections that have since changed its results;
- each of its files that differs from certified.json, which `make certify` writes once the golden runs hold.
"""

import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from mdsdi.spec.code_digest import computing_imports, inspect, module_digest, module_digests, module_path, reachable
from mdsdi.spec.method_names import LINEAR_HEADS, module_name
from mdsdi.spec.own_code import helper_files
from mdsdi.spec.runs import BackboneSpec
from mdsdi.util.files import digest

CERTIFIED = Path(__file__).with_name("certified.json")
RELEASED = Path(__file__).with_name("released.json")
RUN = "mdsdi.training.run"
DATASET = ("mdsdi.data.prepare", "mdsdi.spec.catalogue")
RELEASED_DATASET_CODE = "f4b2e1e2b59d9250bd2c"
NORMALISATION = "mdsdi.spec.normalisation"
ENCODER = (
    "training.features",
    "training.encoding",
    "models.embedding",
    "models.resnet",
    "models.weights",
    "models.hub_vision",
)
# What else a frozen feature passes through, between the image's file and the store.
AROUND_THE_ENCODER = ("models.factory", "models.backbone", "models.layers", "spec.normalisation")
SOLVER = "mdsdi.training.solving"
ENCODER_KEYS = ("arch", "architecture", "weights", "weights_sha256", "image_size", "mean", "std")
# The modules that only some backbone families run.
FAMILY_MODULES = {
    "convnet": {"mdsdi.models.convnet", "mdsdi.models.kernels"},
    "resnet": {"mdsdi.models.resnet", "mdsdi.models.weights"},
    "timm": {"mdsdi.models.resnet", "mdsdi.models.weights"},
    "transformers": {"mdsdi.models.resnet", "mdsdi.models.weights", "mdsdi.models.hub_vision"},
    "frozen": {f"mdsdi.{name}" for name in (*ENCODER, "models.adapter")},
}


class Correction(NamedTuple):
    """A change of results, which retrains what runs through `module`: in these families, or in all."""

    name: str
    module: str
    families: tuple[str, ...] = ()


# Only ever add to this.
CORRECTIONS: list[Correction] = []


def training_modules(method: str, method_file: Path | None, family: str) -> dict[str, str]:
    """The digest of each of our files that training a method on a family of backbones runs."""
    left_out = set().union(*FAMILY_MODULES.values()) - FAMILY_MODULES[family]
    if method_file or method not in LINEAR_HEADS:
        left_out.add(SOLVER)
    if method_file:
        imported = set().union(*map(computing_imports, (method_file, *helper_files(method_file))))
    else:
        imported = {f"mdsdi.methods.{module_name(method)}"}
    return module_digests([RUN, NORMALISATION, *imported], without=left_out)


def training_code(method: str, method_file: Path | None, family: str = "convnet") -> str:
    """The identity of that code."""
    module = f"mdsdi.methods.{module_name(method)}"
    if method_file:
        first_name = _released_digest([RUN, *inspect(method_file).imports], inspect(method_file).digest)
    elif module in _table(RELEASED):
        first_name = _released_digest([RUN, module])
    else:
        first_name = digest(module)
    return _identity(first_name, training_modules(method, method_file, family), family)


def dataset_code() -> str:
    """The identity of the code that makes a stored dataset."""
    return _identity(RELEASED_DATASET_CODE, module_digests(DATASET), "dataset")


def encoder_key(backbone: BackboneSpec) -> str:
    """The name of the frozen features that a backbone gives, whatever trains on them."""
    network = {key: getattr(backbone.nameless, key) for key in ENCODER_KEYS}
    if backbone.embedding != "float32":
        network["embedding"] = backbone.embedding
    modules = {f"mdsdi.{name}": module_digest(f"mdsdi.{name}") for name in (*ENCODER, *AROUND_THE_ENCODER)}
    return digest([network, _identity("features", modules | module_digests(["mdsdi.data.transforms"]), "frozen")])


def stage_code(*roots: str) -> str:
    """The name of a stage's code. Certified files are no part of it, so certifying a change leaves it as it was."""
    modules = module_digests(roots)
    return digest(sorted(live for module, live in modules.items() if _table(CERTIFIED).get(module) != live))


def live_digests() -> dict[str, str]:
    """Every file that a run or a dataset may depend on, as it is now."""
    methods = [f"mdsdi.methods.{file.stem}" for file in module_path(RUN).parents[1].glob("methods/[!_]*.py")]
    return module_digests([RUN, NORMALISATION, *DATASET, *(name for name in methods if name != "mdsdi.methods.lookup")])


@cache
def _table(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes()))


def _released_digest(roots: Iterable[str], *own_digests: str) -> str:
    released = _table(RELEASED)
    modules = reachable(released.keys() & roots, lambda module: released[module][1])
    return digest(sorted([*(released[module][0] for module in modules), *own_digests]))


def _identity(first_name: str, modules: dict[str, str], family: str) -> str:
    corrections = []
    for fix in CORRECTIONS:
        reaches_family = not fix.families or family in fix.families
        if fix.module in modules and reaches_family:
            corrections.append(fix.name)
    edits = [live for module, live in modules.items() if _table(CERTIFIED).get(module, "") != live]
    return digest([first_name, corrections, edits]) if corrections or edits else first_name
