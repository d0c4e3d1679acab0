"""Merge patches, plain (RFC 7386) and strategic. Neither changes its arguments."""

from typing import Any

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
            merged = _obey(key, value, merged)
    return merged


def _merge_list(field: str, entries: list[Any], changes: list[Any]) -> list[Any]:
    if {"$patch": "replace"} in changes:
        return [change for change in changes if change != {"$patch": "replace"}]
    if field == "finalizers":
        return entries + [change for change in changes if change not in entries]
    if field not in _MERGE_KEYS:
        return changes
    merged = list(entries)
    for change in changes:
        identity = _identity(field, change)
        if identity is None or not isinstance(change, dict):
            raise BadRequest(f"each entry of {field} in a strategic merge patch needs its {_MERGE_KEYS[field]}")
        index = next((i for i, entry in enumerate(merged) if _identity(field, entry) == identity), None)
        if change.get("$patch") == "delete":
            merged = [entry for entry in merged if _identity(field, entry) != identity]
        elif index is None:
            merged.append(strategic({}, change))
        else:
            merged[index] = strategic(_mapping(merged[index]), change)
    return merged


def _obey(directive: str, argument: Any, doc: Json) -> Json:
    verb, _, field = directive.partition("/")
    if verb not in ("$retainKeys", "$setElementOrder", "$deleteFromPrimitiveList") or not isinstance(argument, list):
        raise BadRequest(f"{directive} must be $retainKeys, $setElementOrder or $deleteFromPrimitiveList, with a list")
    if verb == "$retainKeys":
        return {key: value for key, value in doc.items() if key in argument}
    if not isinstance(doc.get(field), list):
        return doc
    if verb == "$deleteFromPrimitiveList":
        return doc | {field: [entry for entry in doc[field] if entry not in argument]}
    order = [_identity(field, entry) for entry in argument]

    def position(entry: Any) -> int:
        identity = _identity(field, entry)
        return order.index(identity) if identity in order else len(order)

    return doc | {field: sorted(doc[field], key=position)}


def _identity(field: str, entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    # A Service's ports are told apart by `port`, and a container's by `containerPort`.
    return entry["port"] if field == "ports" and "port" in entry else entry.get(_MERGE_KEYS.get(field))


def _mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
