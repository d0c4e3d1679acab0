"""A document as server-side apply sees it: a tree in which each field, and each entry of a keyed list, has a path.

The steps of a path are spelt as in `managedFields`: `f:spec`, `k:{"type":"Ready"}`, `v:"a-finalizer"`.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from trainshed.api.objects import Json

Path = tuple[str, ...]
Tree = dict[str, Any]

# Lists whose entries can have different managers, and the field that identifies an entry. Any other list is one value.
_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "env", "volumes", "replicatedJobs"), "name"),
    **dict.fromkeys(("podSets", "admissionChecks", "reclaimablePods"), "name"),
    "conditions": "type",
    "ownerReferences": "uid",
    "volumeMounts": "mountPath",
}
BRANCH = object()
"""In place of the value of a mapping or a keyed list, whose contents have paths of their own."""


class _Entries(Tree):
    """A keyed list."""


def to_tree(value: Any, field: str = "") -> Any:
    if isinstance(value, dict):
        return {f"f:{key}": to_tree(item, key) for key, item in value.items() if item is not None}
    if isinstance(value, list) and (field in _KEYS or field == "finalizers"):
        entries = _Entries({step: to_tree(entry) for entry in value if (step := _step(field, entry))})
        if len(entries) == len(value):
            return entries
    return value


def from_tree(tree: Any) -> Any:
    if isinstance(tree, _Entries):
        return [from_tree(entry) for entry in tree.values()]
    return {step[2:]: from_tree(item) for step, item in tree.items()} if isinstance(tree, dict) else tree


def values(tree: Tree, above: Path = ()) -> dict[Path, Any]:
    """All that can have a manager: each plain value, each entry, and each empty mapping of the spec (`torch: {}`)."""
    found: dict[Path, Any] = {}
    for step, item in tree.items():
        path = (*above, step)
        if not isinstance(item, dict):
            found[path] = item
            continue
        if is_entry(path) or (not item and path[0] == "f:spec"):
            found[path] = BRANCH
        found |= values(item, path)
    return found


def is_entry(path: Path) -> bool:
    return not path[-1].startswith("f:")


def merge(base: Any, applied: Any) -> Any:
    if not isinstance(applied, dict) or type(base) is not type(applied):
        return applied
    merged = base | {step: merge(base.get(step), item) for step, item in applied.items()}
    if not isinstance(applied, _Entries):
        return merged
    # The applied entries take their new order, and the others keep their places.
    order = iter(applied)
    return _Entries((step, merged[step]) for step in (next(order) if s in applied else s for s in merged))


def remove(tree: Tree, path: Path) -> None:
    """In place. What is left empty by it goes too."""
    step, rest = path[0], path[1:]
    if rest and isinstance(tree.get(step), dict):
        remove(tree[step], rest)
    if not rest or tree.get(step) == {}:
        tree.pop(step, None)


def to_fields_v1(paths: Iterable[Path]) -> Json:
    root: Json = {}
    for path in sorted(paths, reverse=True):  # A path comes after those that it begins.
        node = root
        for step in path:
            node = node.setdefault(step, {})
        if node:
            node["."] = {}
    return root


def from_fields_v1(node: Json, above: Path = ()) -> set[Path]:
    paths = {above} if above and (not node or "." in node) else set()
    return paths.union(*(from_fields_v1(below, (*above, step)) for step, below in node.items() if step != "."))


def spell(path: Path) -> str:
    return "".join(f".{step[2:]}" if step.startswith("f:") else f"[{step[2:]}]" for step in path)


def _step(field: str, entry: Any) -> str | None:
    if field not in _KEYS:
        return f"v:{msgspec.json.encode(entry).decode()}" if isinstance(entry, str) else None
    key = entry.get(_KEYS[field]) if isinstance(entry, dict) else None
    return f"k:{msgspec.json.encode({_KEYS[field]: key}).decode()}" if isinstance(key, str) else None
