"""Reading and editing Kubernetes-style documents.

A document that has been stored is shared, so it is never changed in place: the `with_` functions return copies.
"""

import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

from trainshed.api import keys

Json = dict[str, Any]


def dig(document: Any, *path: str, default: Any = None) -> Any:
    """The value at a path of keys, or the default if any step is missing or null."""
    for key in path:
        document = document.get(key)
        if document is None:
            return default
    return document


def name_of(obj: Json) -> str:
    name: str = obj["metadata"]["name"]
    return name


def namespace_of(obj: Json) -> str:
    namespace: str = obj["metadata"].get("namespace", "")
    return namespace


def uid_of(obj: Json) -> str:
    uid: str = obj["metadata"]["uid"]
    return uid


def labels_of(obj: Json) -> Mapping[str, str]:
    return obj.get("metadata", {}).get("labels") or {}


def annotations_of(obj: Json) -> Mapping[str, str]:
    return obj.get("metadata", {}).get("annotations") or {}


def owner_of(obj: Json) -> str:
    """The user whose object it is."""
    return annotations_of(obj).get(keys.OWNER, "")


def is_deleting(obj: Json) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def with_metadata(obj: Json, **fields: Any) -> Json:
    return obj | {"metadata": obj.get("metadata", {}) | fields}


def with_annotations(obj: Json, annotations: Mapping[str, str]) -> Json:
    return with_metadata(obj, annotations={**annotations_of(obj), **annotations})


def with_status(obj: Json, **fields: Any) -> Json:
    """Set fields of the status; None removes one."""
    status = obj.get("status", {}) | fields
    return obj | {"status": {k: v for k, v in status.items() if v is not None} if None in status.values() else status}


def reference_to(owner: Json) -> Json:
    """An entry for `ownerReferences`: deleting the owner deletes the object that carries it."""
    identity = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name_of(owner), "uid": uid_of(owner)}
    return identity | {"controller": True}


def timestamp(seconds: float) -> str:
    return _timestamp(seconds // 1)


@lru_cache(maxsize=256)
def _timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


@lru_cache(maxsize=1024)
def seconds_of(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def condition(obj: Json, kind: str) -> Json | None:
    conditions: Sequence[Json] = (obj.get("status") or {}).get("conditions") or ()
    for found in conditions:
        if found["type"] == kind:
            return found
    return None


def true_condition(obj: Json, kind: str) -> Json | None:
    found = condition(obj, kind)
    return found if found and found["status"] == "True" else None


def without_condition(obj: Json, kind: str) -> Json:
    others = [c for c in dig(obj, "status", "conditions", default=()) if c["type"] != kind]
    return with_status(obj, conditions=others or None)


def with_condition(obj: Json, kind: str, holds: bool, reason: str, message: str, now: float) -> Json:
    """Set a condition in its place. Its transition time moves only when its truth does."""
    old = condition(obj, kind)
    status = str(holds)
    since = old.get("lastTransitionTime") if old and old["status"] == status else None
    new = {"type": kind, "status": status, "reason": reason, "message": message}
    new["lastTransitionTime"] = since or timestamp(now)
    conditions = dig(obj, "status", "conditions", default=[])
    return with_status(obj, conditions=[new if c is old else c for c in conditions] if old else [*conditions, new])
