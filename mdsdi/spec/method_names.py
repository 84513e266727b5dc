"""The built-in methods' names. Knowing them needs no torch."""

import re
from pathlib import Path
from typing import Any

from mdsdi.spec.wrappers import WRAPPERS, unwrap

# Each in the paper's order, with the name that tables print.
PAPER_METHODS = {
    name.lower(): name
    for name in "ERM IRM GroupDRO Mixup MLDG CORAL MMD DANN CDANN MTL SagNet ARM VREx RSC mDSDI".split()
}
ABLATIONS = {
    "di": "DI",
    "di_meta": "DI-Meta",
    "ds": "DS",
    "ds_meta": "DS-Meta",
    "dsdi_no_ld": "DSDI-Without L_D",
    "dsdi_no_meta": "DSDI-Without Meta",
    "dsdi_meta": "DSDI-Meta",
    "dsdi_meta_di": "DSDI-Meta DI",
    "mdsdi": "mDSDI-Meta DS",
}
CONTROLS = {"erm_two_backbones": "ERM (two backbones)", "erm_dropout": "ERM (mDSDI's dropout)"}
# Users' own methods and variants may bear any other name, and then take the place of ours.
RESERVED = [*ABLATIONS, *PAPER_METHODS, *CONTROLS]


def _titled_modules() -> dict[str, str]:
    """Each file in methods/ that has a line `TITLE = "..."`. It is read, since importing it would import torch."""
    titles = {}
    for file in sorted(Path(__file__).parents[1].glob("methods/*.py")):
        if found := re.search(r'^TITLE = "(.+)"', file.read_text("utf-8"), re.MULTILINE):
            titles[file.stem] = found[1]
    return titles


LATER_METHODS = _titled_modules()
BUILT_IN = ABLATIONS | PAPER_METHODS | CONTROLS | LATER_METHODS
# One linear layer on frozen features, solved in the place of training.
LINEAR_HEADS = {"probe": "Linear probe", "class_names": "Class names", "probe_names": "Probe near the names"}
KNOWN = BUILT_IN | LINEAR_HEADS
MODULES = [*PAPER_METHODS, *CONTROLS, *LATER_METHODS, *LINEAR_HEADS]


def module_name(method: str) -> str:
    """The module that implements a method, which also names its section of params.yaml."""
    return "mdsdi" if method in ABLATIONS else method


def preset(method: str) -> dict[str, Any]:
    """The settings that a method's name fixes."""
    return {"ablation": method} if method in ABLATIONS else {}


def label(name: str) -> str:
    """What tables print for a built-in method, wrapped or not. Any other name stays as it is."""
    method, wrappers = unwrap(name, KNOWN)
    parts = [KNOWN.get(method, name), *(WRAPPERS[wrapper] for wrapper in wrappers)]
    return " + ".join(parts[1:] if name in WRAPPERS else parts)
