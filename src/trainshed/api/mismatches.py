"""Why a value does not have a shape, in the words of someone who is editing YAML."""

import json
import re
from typing import Any

from msgspec import inspect

from trainshed.api.model import either, nearest
from trainshed.api.shapes import Shape

_PYTHON_TYPES: dict[type[inspect.Type], tuple[tuple[type, ...], str]] = {
    inspect.BoolType: ((bool,), "true or false"),
    inspect.IntType: ((int,), "a whole number"),
    inspect.FloatType: ((int, float), "a number"),
    inspect.StrType: ((str,), "text"),
    inspect.ListType: ((list,), "a list"),
    inspect.DictType: ((dict,), "a mapping of keys to values"),
    inspect.StructType: ((dict,), "a mapping of fields"),
}


def mismatch(shape: Shape, value: Any) -> str | None:
    """What is wrong with the value itself, leaving aside whatever it contains."""
    first = shape.types[0]
    if isinstance(first, inspect.AnyType):
        return None
    if isinstance(first, inspect.LiteralType):
        choices = [str(choice) for choice in first.values if choice]
        return None if value in first.values else f"must be {either(choices)}, not {shown(value)}"
    for info in shape.types:
        if type(value) in _PYTHON_TYPES[type(info)][0]:
            return _out_of_range(info, value, shape.rule)
    expected = either([_PYTHON_TYPES[type(info)][1] for info in shape.types])
    return f"must be {expected}, not {shown(value)}{_type_fix(first, value)}"


def unknown_field_fix(name: str, shape: Shape, parent: Shape | None) -> str:
    homes = [key + ("[]" if child.item else "") for key, child in shape.fields.items() if name in _fields_in(child)]
    if close := nearest(name, shape.fields):
        return f'did you mean "{close}"?'
    if parent and name in parent.fields:
        return "it belongs one level further out, so check its indentation"
    if homes:
        return f"it belongs under {either(homes)}, so check its indentation"
    if 0 < len(shape.fields) <= 12:
        return f"use {either(list(shape.fields))}"
    return (
        "remove it, or look up the fields with kubectl explain" if shape.fields else "nothing goes here, so remove it"
    )


def shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a list" if isinstance(value, list) else "a mapping"
    text = "empty" if value is None else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 80 else f"{text[:70]}…"


def _fields_in(shape: Shape) -> dict[str, Shape]:
    return (shape.item or shape).fields


def _type_fix(expected: inspect.Type, value: Any) -> str:
    match expected, value:
        case inspect.StrType(), bool():
            return "; put quotes around it, since YAML reads a bare yes, no, on, off, true or false as a switch"
        case inspect.StrType(), int() | float():
            return "; put quotes around it"
        case inspect.StrType(), dict():
            return '; put quotes around text that has ": " or braces in it'
        case inspect.BoolType(), str():
            return "; write true or false with no quotes"
        case inspect.IntType() | inspect.FloatType(), str():
            return "; write it in plain digits, with no quotes, unit or leading zero"
        case inspect.ListType(), dict():
            return '; start each entry with "- "'
        case inspect.ListType(), str():
            return "; put the entries in brackets, as in [first, second]"
        case inspect.DictType() | inspect.StructType(), list():
            return '; write "key: value" lines with no "- " before them'
        case inspect.DictType() | inspect.StructType(), str():
            return '; write "key: value", with a space after the colon'
    return ""


def _out_of_range(info: inspect.Type, value: Any, rule: str) -> str | None:
    if isinstance(info, inspect.IntType | inspect.FloatType):
        if info.ge is not None and not value >= info.ge:
            return f"must be at least {info.ge}, not {shown(value)}"
        if info.le is not None and not value <= info.le:
            return f"must be at most {info.le}, not {shown(value)}"
    if isinstance(info, inspect.StrType | inspect.ListType | inspect.DictType):
        if info.min_length and len(value) < info.min_length:
            return "is empty; give it a value" if isinstance(value, str) else "is empty; add at least one entry"
        if info.max_length is not None and len(value) > info.max_length:
            unit = "characters" if isinstance(value, str) else "entries"
            return f"has {len(value)} {unit}; use at most {info.max_length}"
    if isinstance(info, inspect.StrType) and info.pattern and not re.search(info.pattern, value):
        return f"{shown(value)} must be {rule}"
    return None
