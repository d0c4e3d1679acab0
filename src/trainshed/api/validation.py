"""Checking a document against a model.

msgspec passes a well-formed document in one call. Only when it objects is the document walked in Python, to find
every fault rather than the first and to put each in words.
"""

from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import inspect

from trainshed.api.errors import Cause
from trainshed.api.mismatches import mismatch, unknown_field_fix
from trainshed.api.model import Advice, Model
from trainshed.api.objects import Json
from trainshed.api.shapes import Shape, shape_of

DEEPEST = 64


@dataclass
class Findings[M: Model]:
    value: M | None = None
    """None if some part has the wrong type."""
    document: Json = field(default_factory=dict)
    """A copy with its defaults, and without nulls or unknown fields."""
    faults: list[Cause] = field(default_factory=list)
    advice: list[Cause] = field(default_factory=list)
    unknown: list[Cause] = field(default_factory=list)


def validate[M: Model](model: type[M], doc: Json) -> Findings[M]:
    found: Findings[M] = Findings()
    shape = shape_of(model)
    try:
        found.value = msgspec.convert(doc, model)
    except msgspec.ValidationError:
        doc = _diagnose(shape, doc, "", None, found)
        if found.faults:
            _check_sound_parts(shape, doc, "", found)
            return found
        found.value = msgspec.convert(doc, model)
    found.document = _finish(shape, found.value, doc, "", found)
    return found


def _finish(shape: Shape, value: Any, raw: Any, path: str, found: Findings[Any]) -> Any:
    """Run the rules over a well-typed value, and build its stored form from what was submitted."""
    for check in shape.checks:
        for cause in check(value):
            _report(cause, path, found)
    if shape.model:
        doc = {}
        for key, part in (_with_defaults(shape, raw) if shape.defaults else raw).items():
            if part is None:
                continue
            if (child := shape.fields.get(key)) is None:
                doc[key] = _free_form(part, _join(path, key), found)
            elif child.plain:
                doc[key] = part
            else:
                doc[key] = _finish(child, getattr(value, shape.attributes[key]), part, _join(path, key), found)
        for cause in value.faults():
            _report(cause, path, found)
        return value.stored(doc)
    item = shape.item
    if item is None:
        return _free_form(raw, path, found)
    if item.plain:
        return raw.copy()
    if isinstance(raw, dict):
        return {k: _finish(item, value[k], v, f"{path}[{k}]", found) for k, v in raw.items() if v is not None}
    return [_finish(item, value[i], part, f"{path}[{i}]", found) for i, part in enumerate(raw)]


def _with_defaults(shape: Shape, raw: Json) -> Json:
    return raw | {k: v for k, v in shape.defaults.items() if raw.get(k) is None}


def _free_form(raw: Any, path: str, found: Findings[Any], depth: int = 0) -> Any:
    if not isinstance(raw, dict | list):
        return raw
    if depth > DEEPEST:
        found.faults.append(Cause(path, f"is nested more than {DEEPEST} levels deep; flatten it"))
        return None
    if isinstance(raw, list):
        return [_free_form(part, path, found, depth + 1) for part in raw]
    return {key: _free_form(part, path, found, depth + 1) for key, part in raw.items() if part is not None}


def _diagnose(shape: Shape, raw: Any, path: str, parent: Shape | None, found: Findings[Any]) -> Any:
    """Record every mismatch, and return the value without what Kubernetes would overlook."""
    if isinstance(raw, float) and raw.is_integer() and any(isinstance(t, inspect.IntType) for t in shape.types):
        raw = int(raw)
    if isinstance(raw, dict) and shape.item:
        raw = {key: part for key, part in raw.items() if part is not None}
    if message := mismatch(shape, raw):
        found.faults.append(Cause(path, message))
    elif shape.model:
        return _diagnose_fields(shape, raw, path, parent, found)
    elif shape.item and isinstance(raw, dict):
        return {key: _diagnose(shape.item, part, f"{path}[{key}]", parent, found) for key, part in raw.items()}
    elif shape.item:
        return [_diagnose(shape.item, part, f"{path}[{i}]", parent, found) for i, part in enumerate(raw)]
    return raw


def _diagnose_fields(shape: Shape, raw: Json, path: str, parent: Shape | None, found: Findings[Any]) -> Json:
    doc: Json = {}
    for key, part in raw.items():
        child = shape.fields.get(key)
        if part is None:
            doc |= {key: None} if child and child.nullable else {}
        elif child:
            doc[key] = _diagnose(child, part, _join(path, key), shape, found)
        elif shape.is_open:
            doc[key] = part
        else:
            found.unknown.append(Cause(_join(path, key), f"unknown field; {unknown_field_fix(key, shape, parent)}"))
    found.faults += [Cause(_join(path, key), "is required; add it") for key in shape.required if key not in doc]
    return doc


def _check_sound_parts(shape: Shape, raw: Any, path: str, found: Findings[Any]) -> None:
    """Run the rules on whatever is well typed, so that one reply lists all that there is to fix."""
    if shape.model and isinstance(raw, dict):
        try:
            value = msgspec.convert(raw, shape.model)
        except msgspec.ValidationError:
            for key, part in raw.items():
                if key in shape.fields:
                    _check_sound_parts(shape.fields[key], part, _join(path, key), found)
        else:
            _finish(shape, value, raw, path, found)
    elif shape.item and isinstance(raw, dict | list):
        for index, part in raw.items() if isinstance(raw, dict) else enumerate(raw):
            _check_sound_parts(shape.item, part, f"{path}[{index}]", found)


def _report(cause: Cause, path: str, found: Findings[Any]) -> None:
    placed = cause._replace(field=_join(path, cause.field))
    (found.advice if isinstance(cause, Advice) else found.faults).append(placed)


def _join(path: str, inner: str) -> str:
    return f"{path}.{inner}" if path and inner and inner[0] != "[" else path + inner
