"""Typed settings: frozen dataclasses, filled from YAML with errors that name the key."""

import dataclasses
from collections.abc import Collection, Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args, get_origin, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from mdsdi.errors import UserError, nearest
from mdsdi.search import Space

T = TypeVar("T")

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]


@dataclasses.dataclass(frozen=True)
class MethodSettings:
    """The base of every method's `Settings`, whose fields are its section of params.yaml.

    A field `lambda_` has the key `lambda`. A field `resnet_KEY` replaces `resnet.KEY` for this method.
    """

    min_sources: ClassVar[int] = 1
    min_batch_size: ClassVar[int] = 1
    search: ClassVar[Space] = {}

    def unused(self) -> set[str]:
        """Keys without effect, given the others. Changing one retrains nothing."""
        return set()

    def second_order(self) -> bool:
        """Whether the update differentiates through a backbone's gradient."""
        return False


def to_values(settings: Any) -> dict[str, Any]:
    """A settings object by its keys in params.yaml."""
    return {name.rstrip("_"): value for name, value in dataclasses.asdict(settings).items()}


@cache
def _fields(cls: type) -> dict[str, tuple[dataclasses.Field[Any], Any, TypeAdapter[Any]]]:
    hints = get_type_hints(cls, include_extras=True)
    return {
        field.name.rstrip("_"): (field, hints[field.name], TypeAdapter(hints[field.name]))
        for field in dataclasses.fields(cls)
    }


def as_mapping(values: object, where: str) -> dict[str, Any]:
    """A YAML section. One left empty counts as having no keys."""
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise UserError(f"{where} must be a section of `key: value` lines, not {values!r}.")
    return {str(key): value for key, value in values.items()}


def parse(cls: type[T], values: object, where: str, hidden: Collection[str] = ()) -> T:
    """Build the dataclass `cls` from the section `where`. Keys left out take their defaults."""
    given = as_mapping(values, where)
    fields = {key: field for key, field in _fields(cls).items() if key not in hidden}  # type: ignore[arg-type]
    arguments = {}
    for key, value in given.items():
        if key not in fields:
            raise UserError(f"Unknown key {where}.{key}. {nearest(key, fields)}")
        field, hint, adapter = fields[key]
        try:
            arguments[field.name] = adapter.validate_python(value, strict=True)
        except ValidationError as error:
            raise UserError(f"{where}.{key} is {value!r}. {_advice(value, hint, field.default, error)}") from None
    for key, (field, _, _) in fields.items():
        if key not in given and field.default is field.default_factory is dataclasses.MISSING:
            raise UserError(f"{where}.{key} is missing. Add it.")
    try:
        return cls(**arguments)
    except ValueError as error:
        raise UserError(f"{where}: {error}") from None


def _advice(value: object, hint: Any, default: object, error: ValidationError) -> str:
    if get_origin(hint) is Literal:
        return nearest(value, get_args(hint))
    rule = error.errors()[0]["msg"].replace("Input", "Each item" if error.errors()[0]["loc"] else "It")
    if default is dataclasses.MISSING:
        return f"{rule}."
    return f"{rule}; the default is {'null' if default is None else repr(default)}."
