"""A model's types as one plain tree, which validation, its messages and OpenAPI all walk."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import msgspec
from msgspec import inspect

from trainshed.api.errors import Cause
from trainshed.api.model import Model


@dataclass(slots=True)
class Shape:
    types: tuple[inspect.Type, ...]
    """The alternatives. Only scalars have more than one."""
    rule: str = ""
    checks: tuple[Callable[[Any], Iterable[Cause]], ...] = ()
    nullable: bool = False
    item: Shape | None = None
    """Of a list's entries, or a map's values."""
    model: type[Model] | None = None
    fields: dict[str, Shape] = field(default_factory=dict)
    attributes: dict[str, str] = field(default_factory=dict)
    """Each field's name in Python."""
    required: list[str] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)
    """The defaults that are stored. One that is a model is `{}`, which has defaults of its own."""
    plain: bool = False
    """A scalar of which msgspec has checked everything."""

    @property
    def is_open(self) -> bool:
        return isinstance(self.types[0], inspect.StructType) and not self.types[0].forbid_unknown_fields


@cache
def shape_of(model: type[Model]) -> Shape:
    return _shape(inspect.type_info(model))


def _shape(info: inspect.Type) -> Shape:
    extra: dict[str, Any] = {}
    types = tuple(_alternatives(info, extra))
    checks = tuple(check for key, check in extra.items() if key.startswith("check"))
    shape = Shape(types, extra.get("rule", ""), checks, "nullable" in extra)
    match types[0]:
        case inspect.ListType(item_type=item) | inspect.DictType(value_type=item):
            shape.item = _shape(item)
        case inspect.StructType() as struct:
            assert issubclass(struct.cls, Model)
            shape.model = struct.cls
            for member in struct.fields:
                _add_field(shape, member)
        case inspect.AnyType():
            pass
        case _:
            shape.plain = not checks
    return shape


def _add_field(shape: Shape, member: inspect.Field) -> None:
    name = member.encode_name
    shape.fields[name], shape.attributes[name] = _shape(member.type), member.name
    if member.required:
        shape.required.append(name)
    elif member.default_factory is shape.fields[name].model:
        shape.defaults[name] = {}
    elif member.default not in (None, msgspec.NODEFAULT, msgspec.UNSET):
        shape.defaults[name] = member.default


def _alternatives(info: inspect.Type, extra: dict[str, Any]) -> Iterable[inspect.Type]:
    match info:
        case inspect.Metadata():
            extra.update(info.extra or {})
            yield from _alternatives(info.type, extra)
        case inspect.UnionType():
            for alternative in info.types:
                yield from _alternatives(alternative, extra)
        case inspect.NoneType():
            extra["nullable"] = True
        case _:
            yield info
