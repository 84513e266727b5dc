"""The values that a method lays over a backbone's section, as a variant would."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from mdsdi.settings import Override, fields_by_key
from mdsdi.spec.config import Config
from mdsdi.util.errors import UserError, nearest, warn

_warn_once = cache(warn)


class Changes(NamedTuple):
    of_network: dict[str, Any]
    of_method: dict[str, Any]


def laid_over(
    config: Config,
    section: str,
    method: str,
    overrides: Mapping[str, Override],
    network: Mapping[str, Any],
    values: Mapping[str, Any],
) -> Changes:
    """What the method's `overrides` change in a run on `section`, which has these `network` and method `values`."""
    changes = Changes({}, {})
    for setting, override in overrides.items():
        value = values[setting]
        if override.section != section or value is None:
            continue
        key = override.key
        if key in network:
            changes.of_network[key] = network[key] * value if override.multiplies else value
            if not override.multiplies:
                _say_if_outranked(getattr(config, section), f"{section}.{key}", f"{method}.{setting}", value)
        elif key in values:
            changes.of_method[key] = values[key] * value if override.multiplies else value
        else:
            raise UserError(f"{method}.{setting} replaces no key of `{section}`. {nearest(key, network)}")
    return changes


def _say_if_outranked(section: Any, outranked: str, setting: str, value: Any) -> None:
    key = outranked.partition(".")[2]
    given = getattr(section, key)
    if given not in (fields_by_key(section)[key].default, value):
        _warn_once(f"{outranked} is {given}, but {setting}, {value}, takes its place. Set {setting}=null to use yours.")
