"""The objects that both importers write, and their names."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from trainshed.api import keys, quantity
from trainshed.api.kinds import LOCAL_QUEUE, NAMESPACE, SECRET, Kind
from trainshed.api.objects import Json

DEFAULT = "default"
"""The namespace that always exists, and the queue of jobs that name none."""
USUAL_RESOURCES = (keys.GPU, "cpu", "memory", "ephemeral-storage")
"""A job cannot ask for a resource that its queue does not list, so every queue lists these."""

_LONGEST = 63
"""Jobs name queues and pools in labels."""
_DIGEST = 6


def kubernetes_names(originals: Iterable[str], taken: Collection[str] = (), dot: str = ".") -> dict[str, str]:
    """A distinct name for each. One that had to change, and would then clash or be too long, ends in a digest."""
    plain = {original: _plain(original).replace(".", dot) for original in originals}
    uses = Counter(plain.values())
    names = {}
    for original, name in plain.items():
        if len(name) > _LONGEST or name in taken or (name != original and uses[name] > 1):
            digest = hashlib.sha256(original.encode()).hexdigest()[:_DIGEST]
            name = f"{name[: _LONGEST - _DIGEST - 1].rstrip('.-')}-{digest}"
        names[original] = name
    return names


def _plain(original: str) -> str:
    return ".".join(re.sub("[^-a-z0-9]", "-", part).strip("-") or "x" for part in original.lower().split("."))


def unrationed(resource: str) -> int:
    """A quota beyond any cluster, so that what fits on the nodes decides."""
    return quantity.parse("1Pi" if quantity.is_bytes(resource) else "1M", resource)


def document(kind: Kind, name: str, metadata: Json | None = None, **fields: object) -> Json:
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": {"name": name, **(metadata or {})}, **fields}


def resource_groups(flavor: str, nominal: Mapping[str, int], borrowing: Mapping[str, int]) -> list[Json]:
    quotas = [
        {"name": resource, "nominalQuota": quantity.render(amount, resource)}
        | ({"borrowingLimit": quantity.render(borrowing[resource], resource)} if resource in borrowing else {})
        for resource, amount in nominal.items()
    ]
    return [{"coveredResources": list(nominal), "flavors": [{"name": flavor, "resources": quotas}]}]


def local_queue(name: str, namespace: str, cluster_queue: str) -> Json:
    return document(LOCAL_QUEUE, name, {"namespace": namespace}, spec={"clusterQueue": cluster_queue})


def secret(name: str, namespace: str, entries: Mapping[str, str], kind: str = "Opaque") -> Json:
    return document(SECRET, name, {"namespace": namespace}, type=kind, stringData=dict(entries))


def given(**fields: object) -> Json:
    """Those that say something."""
    return {key: value for key, value in fields.items() if value not in (None, "", [], {})}


def with_namespaces(objects: Sequence[Json]) -> list[Json]:
    """The objects, after the namespaces that they need."""
    needed = dict.fromkeys(obj["metadata"].get("namespace", DEFAULT) for obj in objects)
    return [*(document(NAMESPACE, name) for name in needed if name != DEFAULT), *objects]
