"""The patch formats that need nothing but the object and the patch."""

from collections.abc import Callable
from typing import Any

import jsonpatch
import jsonpointer
import msgspec

from trainshed.api import patches
from trainshed.api.errors import BadRequest, Cause, Invalid
from trainshed.api.objects import Json, name_of
from trainshed.server.rest import bodies

_MOST_OPERATIONS = 10_000


def _json_patch(obj: Json, operations: Any) -> Any:
    if not isinstance(operations, list) or len(operations) > _MOST_OPERATIONS:
        raise BadRequest(f"a JSON patch is a list of at most {_MOST_OPERATIONS} operations")
    patched, copied = msgspec.json.decode(msgspec.json.encode(obj)), 0
    for index, operation in enumerate(operations):
        try:
            if operation["op"] == "copy":  # Each copy can double the document.
                copied += len(msgspec.json.encode(jsonpointer.resolve_pointer(patched, operation["from"])))
                bodies.check_size(copied)
            patched = jsonpatch.JsonPatch([operation]).apply(patched, in_place=True)
        except (jsonpatch.JsonPatchException, jsonpointer.JsonPointerException) as error:
            raise _unusable(obj, index, str(error)[:200]) from error
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            # The library lets these through.
            raise _unusable(obj, index, "it needs an op, and a path that fits the object") from error
    bodies.check_depth(patched)
    return patched


def _unusable(obj: Json, index: int, reason: str) -> Invalid:
    return Invalid(obj["kind"], name_of(obj), [Cause(f"patch[{index}]", f"cannot be applied: {reason}")])


def _of_mappings(merge: Callable[[Json, Json], Any]) -> Callable[[Json, Any], Any]:
    def checked(obj: Json, patch: Any) -> Any:
        if not isinstance(patch, dict):
            raise BadRequest('a merge patch is a mapping, such as {"spec": {"suspend": true}}')
        return merge(obj, patch)

    return checked


PATCHERS: dict[str, Callable[[Json, Any], Any]] = {
    "application/json-patch+json": _json_patch,
    "application/merge-patch+json": _of_mappings(patches.merge),
    "application/strategic-merge-patch+json": _of_mappings(patches.strategic),
}
