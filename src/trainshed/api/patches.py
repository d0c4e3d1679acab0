"""Merge patches, plain (RFC 7386) and strategic. Neither changes its arguments."""

from collections.abc import Hashable
from typing import Any

import msgspec

from trainshed.api.errors import BadRequest
from trainshed.api.objects import Json

# Lists that merge entry by entry, and the field that identifies an entry. Any other list is replaced whole.
_MERGE_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "ephemeralContainers", "env", "volumes"), "name"),
    **dict.fromkeys(("imagePullSecrets", "schedulingGates", "resourceClaims", "replicatedJobs"), "name"),
    "conditions": "type",
    "hostAliases": "ip",
    "ownerReferences": "uid",
    "ports": "containerPort",
    "topologySpreadConstraints": "topologyKey",
    "volumeDevices": "devicePath",
    "volumeMounts": "mountPath",
}


def merge(doc: Json, patch: Json) -> Json:
    merged = dict(doc)
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge(_mapping(doc.get(key)), value) if isinstance(value, dict) else value
    return merged


def strategic(doc: Json, patch: Json) -> Json:
    """Like `merge`, but lists such as `containers` merge by entry, and kubectl's `$` directives are obeyed."""
    action = patch.get("$patch", "merge")
    if action not in ("merge", "replace", "delete"):
        raise BadRequest(f"$patch must be merge, replace or delete, not {action!r}")
    merged = dict(doc) if action == "merge" else {}
    for key, value in patch.items():
        if key.startswith("$"):
            continue
        if value is None or _mapping(value).get("$patch") == "delete":
            merged.pop(key, None)
        elif isinstance(value, dict):
            merged[key] = strategic(_mapping(merged.get(key)), value)
        elif isinstance(value, list):
            merged[key] = _merge_list(key, _list(merged.get(key)), value)
        else:
            merged[key] = value
    for key, value in patch.items():
        if key.startswith("$") and key != "$patch":
            _obey(key, value, merged)
    return merged


def _merge_list(field: str, entries: list[Any], changes: list[Any]) -> list[Any]:
    if {"$patch": "replace"} in changes:
        return [change for change in changes if change != {"$patch": "replace"}]
    if field == "finalizers":
        return entries + _without(changes, entries)
    if field not in _MERGE_KEYS:
        return changes
    merged = dict(enumerate(entries))
    places: dict[Hashable, list[int]] = {}
    for place, entry in merged.items():
        places.setdefault(_identity(field, entry), []).append(place)
    for end, change in enumerate(changes, len(entries)):
        identity = _identity(field, change)
        if identity is None or not isinstance(change, dict):
            raise BadRequest(f"each entry of {field} in a strategic merge patch needs its {_MERGE_KEYS[field]}")
        if change.get("$patch") == "delete":
            for place in places.pop(identity, ()):
                del merged[place]
        else:
            place = places.setdefault(identity, [end])[0]
            merged[place] = strategic(_mapping(merged.get(place)), change)
    return list(merged.values())


def _obey(directive: str, argument: Any, doc: Json) -> None:
    verb, _, field = directive.partition("/")
    if verb not in ("$retainKeys", "$setElementOrder", "$deleteFromPrimitiveList") or not isinstance(argument, list):
        raise BadRequest(f"{directive} must be $retainKeys, $setElementOrder or $deleteFromPrimitiveList, with a list")
    if verb == "$retainKeys":
        for key in _without(list(doc), argument):
            del doc[key]
    elif isinstance(entries := doc.get(field), list) and verb == "$deleteFromPrimitiveList":
        doc[field] = _without(entries, argument)
    elif isinstance(entries, list):
        order = {_identity(field, entry): place for place, entry in reversed(list(enumerate(argument)))}
        doc[field] = sorted(entries, key=lambda entry: order.get(_identity(field, entry), len(argument)))


def _identity(field: str, entry: Any) -> Hashable:
    if isinstance(entry, dict):
        # A Service's ports are told apart by `port`, and a container's by `containerPort`.
        entry = entry["port"] if field == "ports" and "port" in entry else entry.get(_MERGE_KEYS.get(field))
    return _hashable(entry)


def _without(entries: list[Any], others: list[Any]) -> list[Any]:
    unwanted = set(map(_hashable, others))
    return [entry for entry in entries if _hashable(entry) not in unwanted]


def _hashable(value: Any) -> Hashable:
    return msgspec.json.encode(value, order="sorted") if isinstance(value, dict | list) else value


def _mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
