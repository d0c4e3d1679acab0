"""Server-side apply, and the record in `managedFields` of who set which field.

An object has no such record until it is first applied to, so other writes pay nothing for it. Trainshed's own
controllers keep none: a field of the status that has no manager is theirs.
"""

import time
from typing import Any, NamedTuple

from trainshed.api.errors import Conflict
from trainshed.api.kinds import WORKLOAD
from trainshed.api.objects import Json, annotations_of, dig, timestamp, with_metadata
from trainshed.server.registry import LAST_APPLIED, last_applied, with_last_applied
from trainshed.server.rest import fields
from trainshed.server.rest.calls import Call
from trainshed.server.rest.fields import Path, Tree

_MANAGED_METADATA = ("f:labels", "f:annotations", "f:finalizers", "f:ownerReferences")
_LAST_APPLIED = ("f:metadata", "f:annotations", f"f:{LAST_APPLIED}")


class _Manager(NamedTuple):
    name: str
    operation: str


_BEFORE_FIRST_APPLY = _Manager("before-first-apply", "Update")
_CONTROLLERS = _Manager("trainshed", "Update")
_Owned = dict[_Manager, set[Path]]


class FieldConflict(Conflict):
    def __init__(self, conflicts: list[tuple[str, str]]) -> None:
        """Each conflict is a manager's name and a field."""
        self._causes = [
            {"reason": "FieldManagerConflict", "message": f'conflict with "{name}"', "field": field}
            for name, field in conflicts
        ]
        listed = "; ".join(f"{cause['message']}: {cause['field']}" for cause in self._causes)
        super().__init__(f"Apply failed with {len(conflicts)} conflict{'s' * (len(conflicts) > 1)}: {listed}")

    def status(self) -> Json:
        return super().status() | {"details": {"causes": self._causes}}


def apply(call: Call, live: Json, applied: Json) -> Json:
    """The object as the apply leaves it. `live` is empty if there is none yet."""
    me = _Manager(call.manager, "Apply")
    tree, wanted_tree = (fields.to_tree(_part(call, version)) for version in (live, applied))
    current, wanted = _managed(tree), _managed(wanted_tree)
    owned = _owned(call, live) or ({} if call.subresource else {_BEFORE_FIRST_APPLY: set(current)})
    mine = owned.pop(me, set())

    follows_client_side = me.name == "kubectl" and not call.subresource and LAST_APPLIED in annotations_of(live)
    if follows_client_side:
        before = _managed(fields.to_tree(_part(call, last_applied(live))))
        inherited = {path for path, value in before.items() if current.get(path) == value}
        mine |= inherited
        owned = {who: paths - inherited if who.operation == "Update" else paths for who, paths in owned.items()}
    if (call.kind, call.subresource, me.name) == (WORKLOAD, "status", "kueue-admission"):
        # Kueue admits under this name, so a job's controller ends an eviction by applying under it with no admission.
        fields.remove(tree, ("f:status", "f:admission"))

    if not call.flag("force"):
        untracked = {_CONTROLLERS: set(current).difference(mine, *owned.values())} if call.subresource else {}
        _check_conflicts(owned | untracked, _altered(current, wanted))
    _remove_dropped(tree, mine, set(wanted).union(*owned.values()))
    tree = fields.merge(tree, wanted_tree)

    doc: Json = (live if call.subresource else {}) | fields.from_tree(tree)
    if follows_client_side and isinstance(annotations_of(applied), dict):
        doc = with_last_applied(doc, applied)  # So that going back to client-side apply works too.
        # Or kubectl claims it in a second request, whose answer it prints: in a dry run, the unchanged object.
        owned[_Manager("kubectl-last-applied", "Apply")] = {_LAST_APPLIED}
    lost = _lost(current, _managed(tree))
    return _recorded(call, live, doc, {who: paths - lost for who, paths in owned.items()} | {me: set(wanted)})


def update(call: Call, live: Json, doc: Json) -> Json:
    """The document of any other write, with the fields that it changes made its manager's."""
    owned = _owned(call, live)
    if owned:
        before, after = (_managed(fields.to_tree(_part(call, version))) for version in (live, doc))
        lost, me = _lost(before, after), _Manager(call.manager, "Update")
        owned = {who: paths - lost for who, paths in owned.items()}
        owned[me] = owned.get(me, set()) | _lost(after, before)
    return _recorded(call, live, doc, owned)


def _part(call: Call, doc: Json) -> Json:
    """What a write to this URL has a say in."""
    if not call.subresource:
        return {field: value for field, value in doc.items() if field != "status" or not call.kind.has_status}
    identity = {field: doc["metadata"].get(field) for field in ("name", "namespace", "uid", "resourceVersion")}
    return {"metadata": identity, "status": doc.get("status")}


def _managed(tree: Tree) -> dict[Path, Any]:
    body = {step: item for step, item in tree.items() if step not in ("f:apiVersion", "f:kind")}
    metadata = body.pop("f:metadata", None)
    if isinstance(metadata, dict):
        body["f:metadata"] = {step: metadata[step] for step in _MANAGED_METADATA if step in metadata}
    return {path: value for path, value in fields.values(body).items() if path != _LAST_APPLIED}


def _altered(current: dict[Path, Any], wanted: dict[Path, Any]) -> set[Path]:
    return {path for path, value in wanted.items() if current.get(path, value) != value}


def _lost(before: dict[Path, Any], after: dict[Path, Any]) -> set[Path]:
    """The paths whose values are gone or different."""
    return {path for path, value in before.items() if after.get(path) != value}


def _check_conflicts(owned: _Owned, altered: set[Path]) -> None:
    conflicts = sorted((who.name, fields.spell(path)) for who, paths in owned.items() for path in paths & altered)
    if conflicts:
        raise FieldConflict(conflicts)


def _remove_dropped(tree: Tree, previous: set[Path], kept: set[Path]) -> None:
    needed = {path[:length] for path in kept for length in range(1, len(path) + 1)}
    for path in previous - kept:
        if path in needed and not fields.is_entry(path):
            continue
        # A part of the spec that nobody wants goes whole, with the defaults that were filled into it.
        above = (path[:length] for length in range(2, len(path))) if path[0] == "f:spec" else ()
        fields.remove(tree, next((part for part in above if part not in needed), path))


def _entries(obj: Json) -> list[Json]:
    return list(dig(obj, "metadata", "managedFields", default=()))


def _owned(call: Call, live: Json) -> _Owned:
    return {
        _Manager(entry["manager"], entry["operation"]): fields.from_fields_v1(entry["fieldsV1"])
        for entry in _entries(live)
        if entry.get("subresource", "") == call.subresource
    }


def _recorded(call: Call, live: Json, doc: Json, owned: _Owned) -> Json:
    """An entry is touched only if its fields change, so that applying the same again changes nothing."""
    entries = {(e["manager"], e["operation"], e.get("subresource", "")): e for e in _entries(live)}
    for who, paths in owned.items():
        key, fields_v1 = (*who, call.subresource), fields.to_fields_v1(paths)
        if not paths:
            entries.pop(key, None)
        elif entries.get(key, {}).get("fieldsV1") != fields_v1:
            entry = {"manager": who.name, "operation": who.operation, "apiVersion": call.api_version}
            entry |= {"subresource": call.subresource} if call.subresource else {}
            entries[key] = entry | {"time": timestamp(time.time()), "fieldsType": "FieldsV1", "fieldsV1": fields_v1}
    return with_metadata(doc, managedFields=list(entries.values()))
