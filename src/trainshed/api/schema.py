"""The models as OpenAPI: structural schemas, as `kubectl explain` and a CRD need them."""

import ast
import inspect as source
import sys
from functools import cache
from itertools import pairwise

from msgspec import inspect

from trainshed.api.catalogue import model_of
from trainshed.api.kinds import Kind
from trainshed.api.model import Model
from trainshed.api.objects import Json
from trainshed.api.shapes import Shape, shape_of

FREE_FORM = {"x-kubernetes-preserve-unknown-fields": True}

_TYPES: dict[type[inspect.Type], str] = {
    inspect.BoolType: "boolean",
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.StrType: "string",
    inspect.LiteralType: "string",
    inspect.ListType: "array",
    inspect.DictType: "object",
    inspect.StructType: "object",
}


def openapi(kind: Kind, version: str) -> Json:
    schema = _schema(shape_of(model_of(kind, version)))
    # A CRD may say nothing more about metadata: the API server knows it already.
    schema["properties"]["metadata"] = {"type": "object"}
    return schema | {"description": model_of(kind).__doc__}


def _schema(shape: Shape) -> Json:
    first = shape.types[0]
    if isinstance(first, inspect.AnyType) or any(isinstance(t, inspect.FloatType) for t in shape.types[1:]):
        return dict(FREE_FORM)
    if len(shape.types) > 1:
        return {"x-kubernetes-int-or-string": True}
    schema: Json = {"type": _TYPES[type(first)]}
    if shape.model:
        schema["properties"] = {name: _field(shape, shape.model, name) for name in shape.fields}
        return schema | ({"required": shape.required} if shape.required else {}) | (FREE_FORM if shape.is_open else {})
    if isinstance(first, inspect.LiteralType):
        return schema | {"enum": list(first.values)}
    if shape.item and isinstance(first, inspect.DictType):
        is_free = isinstance(shape.item.types[0], inspect.AnyType)
        return schema | (FREE_FORM if is_free else {"additionalProperties": _schema(shape.item)})
    if shape.item:
        schema["items"] = _schema(shape.item)
    unit = "Items" if shape.item else "Length"
    bounds = {"ge": "minimum", "le": "maximum", "min_length": f"min{unit}", "max_length": f"max{unit}"}
    return schema | {key: value for name, key in bounds.items() if (value := getattr(first, name, None)) is not None}


def _field(shape: Shape, model: type[Model], name: str) -> Json:
    schema = _schema(shape.fields[name])
    if name in shape.defaults:
        schema["default"] = shape.defaults[name]
    for owner in model.__mro__:
        if issubclass(owner, Model) and (
            text := _docstrings(owner.__module__).get((owner.__name__, shape.attributes[name]))
        ):
            return schema | {"description": text}
    return schema


@cache
def _docstrings(module: str) -> dict[tuple[str, str], str]:
    """The text under each field, by class and field. Python itself throws these away."""
    found = {}
    for definition in ast.parse(source.getsource(sys.modules[module])).body:
        for statement, after in pairwise(definition.body) if isinstance(definition, ast.ClassDef) else ():
            match statement, after:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[getattr(definition, "name", ""), name] = text
    return found
