"""Finding the edits that an update may not make."""

from collections.abc import Collection, Iterator
from typing import Any

from trainshed.api import quantity
from trainshed.api.errors import Cause
from trainshed.api.model import Faults
from trainshed.api.objects import Json, dig

_NOTHING: tuple[Any, ...] = (None, {}, [])
_QUANTITIES = ("requests", "limits", "overhead", "resourceUsage")


def frozen(new: Json, old: Json, field: str, why: str, *, but: Collection[str] = ()) -> Faults:
    """A fault for each edit under a dotted field. Fields whose name is in `but` may change, at any depth."""
    keys = field.split(".")
    for edited in edits(dig(new, *keys), dig(old, *keys), field, but):
        yield Cause(edited, f"is immutable {why}")


def edits(new: Any, old: Any, path: str, but: Collection[str] = ()) -> Iterator[str]:
    """Typed clients add empty fields and respell quantities when they write an object back, and neither is an edit."""
    if new == old or (new in _NOTHING and old in _NOTHING):
        return
    if isinstance(new or old, dict) and isinstance(old or new, dict):
        new, old = new or {}, old or {}
        for key in new | old:
            if key not in but and not (path.endswith(_QUANTITIES) and _same_amount(new.get(key), old.get(key))):
                yield from edits(new.get(key), old.get(key), f"{path}.{key}", but)
    elif isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        for index, (new_entry, old_entry) in enumerate(zip(new, old, strict=True)):
            yield from edits(new_entry, old_entry, f"{path}[{index}]", but)
    else:
        yield path


def _same_amount(new: Any, old: Any) -> bool:
    try:
        return quantity.number(new) == quantity.number(old)
    except ValueError:
        return False
