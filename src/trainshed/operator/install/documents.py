"""What every installed object has in common."""

from collections.abc import Iterable

from trainshed.api.kinds import Kind
from trainshed.api.objects import Json

NAME = "trainshed"
LABELS = {"app.kubernetes.io/name": NAME}


def document(
    api_version: str, kind: str, name: str, namespace: str = "", labels: Json | None = None, **fields: object
) -> Json:
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": metadata | {"labels": LABELS | (labels or {})},
    } | fields


def by_group(some: Iterable[Kind], subresource: str = "") -> list[Json]:
    groups: dict[str, list[str]] = {}
    for kind in some:
        groups.setdefault(kind.group, []).append(f"{kind.plural}/{subresource}".rstrip("/"))
    return [{"apiGroups": [group], "resources": resources} for group, resources in groups.items()]
