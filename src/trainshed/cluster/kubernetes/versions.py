"""Our code speaks one version of each kind. A cluster may serve only another, or none."""

from collections.abc import Iterable

from trainshed.api import documents
from trainshed.api.catalogue import model_of
from trainshed.api.errors import NotFound
from trainshed.api.kinds import BY_NAME, WORKLOAD, Kind
from trainshed.api.objects import Json, condition, with_metadata
from trainshed.api.validation import validate
from trainshed.cluster.kubernetes.connection import Connection


class Versions:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._served: dict[Kind, str] = {}

    async def discover(self, kinds: Iterable[Kind]) -> set[Kind]:
        """Learn in which version to ask for each of these kinds. Returns those that the cluster has."""
        found: set[Kind] = set()
        plurals: dict[str, set[str]] = {}
        for kind in kinds:
            for version in kind.versions:
                root = f"/apis/{kind.group}/{version}" if kind.group else f"/api/{version}"
                if root not in plurals:
                    plurals[root] = await self._plurals(root)
                if kind.plural in plurals[root]:
                    self._served[kind] = version
                    found.add(kind)
                    break
        return found

    def path(self, kind: Kind, namespace: str = "", name: str = "") -> str:
        return kind.path(namespace, name).replace(f"/{kind.api_version}/", f"/{self._api_version(kind)}/", 1)

    def inbound(self, kind: Kind, obj: Json) -> Json:
        """In our version. One too faulty to convert keeps its own, so that checking it names the user's fields."""
        obj = {"apiVersion": self._api_version(kind), "kind": kind.name} | obj
        obj["metadata"].pop("managedFields", None)  # Half of an object's size; a write without it leaves it as it is.
        if kind is WORKLOAD and (condition(obj, "QuotaReserved") or {}).get("status") == "False":
            # Kueue's clients give an admission back by applying a status without it, which removes only a field that
            # Kueue applied. As in Kueue, the condition decides; our next write takes the leftover away.
            obj["status"].pop("admission", None)
        if obj["apiVersion"] == kind.api_version:
            return obj
        found = validate(model_of(kind, self._served[kind]), obj)
        return obj if found.faults else found.document | {"apiVersion": kind.api_version}

    def outbound(self, kind: Kind, obj: Json) -> Json:
        obj = {"apiVersion": kind.api_version, "kind": kind.name} | obj
        if references := obj["metadata"].get("ownerReferences"):
            obj = with_metadata(obj, ownerReferences=[self._followable(reference) for reference in references])
        return documents.served(kind, obj, self._served.get(kind, kind.versions[0]))

    def _followable(self, reference: Json) -> Json:
        """The garbage collector finds an owner only in a version that is served."""
        kind = BY_NAME.get(reference["kind"])
        if kind is None or reference["apiVersion"] != kind.api_version:
            return reference
        return reference | {"apiVersion": self._api_version(kind)}

    def _api_version(self, kind: Kind) -> str:
        return f"{kind.group}/{self._served.get(kind, kind.versions[0])}".lstrip("/")

    async def _plurals(self, root: str) -> set[str]:
        try:
            return {resource["name"] for resource in (await self._connection.request("GET", root))["resources"]}
        except NotFound:
            return set()
