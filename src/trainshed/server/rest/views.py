"""The forms in which a client can ask to see objects."""

from dataclasses import dataclass

from trainshed.api import documents
from trainshed.api.kinds import Kind
from trainshed.api.objects import Json
from trainshed.cluster.interface import Cluster
from trainshed.server.rest.calls import Call, group_version


@dataclass(frozen=True)
class View:
    cluster: Cluster
    kind: Kind
    version: str

    @classmethod
    def of(cls, call: Call, cluster: Cluster) -> "View":
        return cls(cluster, call.kind, call.version)

    def one(self, obj: Json) -> Json:
        return documents.served(self.kind, obj, self.version)

    def many(self, objects: list[Json], version: int) -> Json:
        head = self.empty({"resourceVersion": str(version)})
        return head | {"kind": f"{head['kind']}List", "items": [self.one(obj) for obj in objects]}

    def empty(self, metadata: Json) -> Json:
        return {
            "apiVersion": group_version(self.kind.group, self.version),
            "kind": self.kind.name,
            "metadata": metadata,
        }
