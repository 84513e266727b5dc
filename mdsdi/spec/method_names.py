"""The built-in methods' names. Knowing them needs no torch."""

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
LATER_METHODS = {
    "fish": "Fish",
    "fishr": "Fishr",
    "sd": "SD",
    "andmask": "ANDMask",
    "sandmask": "SANDMask",
    "iga": "IGA",
    "selfreg": "SelfReg",
    "ib_erm": "IB-ERM",
    "ib_irm": "IB-IRM",
    "cad": "CAD",
    "condcad": "CondCAD",
    "causirl_coral": "CausIRL-CORAL",
    "causirl_mmd": "CausIRL-MMD",
    "eqrm": "EQRM",
    "rdm": "RDM",
    "trm": "TRM",
    "transfer": "Transfer",
    "adrmx": "ADRMX",
    "urm": "URM",
    "erm_plus_plus": "ERM++",
    "miro": "MIRO",
}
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
