"""The forms in which a client can ask to see objects: whole, as their metadata alone, or as a table."""

import re

from aiohttp import hdrs
from msgspec import Struct

from trainshed.api import documents
from trainshed.api.kinds import Kind
from trainshed.api.objects import Json
from trainshed.cluster.interface import Cluster
from trainshed.server.rest import sdk, tables
from trainshed.server.rest.calls import Call, group_version

_META = "meta.k8s.io/v1"
_TABLE, _METADATA = "Table", "PartialObjectMetadata"
_FORM = re.compile(rf"application/json[^,]*;\s*as=({_TABLE}|{_METADATA})")


class View(Struct, frozen=True):
    cluster: Cluster
    kind: Kind
    version: str
    form: str = ""
    in_rows: str = ""
    """How much of its object each row of a table carries."""
    for_sdk: bool = False
    by_name: bool = False

    @classmethod
    def of(cls, call: Call, cluster: Cluster) -> View:
        asked = _FORM.search(call.request.headers.get(hdrs.ACCEPT, ""))
        in_rows = call.choice("includeObject", "Metadata", "Object", "None")
        form = asked[1] if asked else ""
        return cls(cluster, call.kind, call.version, form, in_rows, call.may_be_sdk, bool(call.name))

    def one(self, obj: Json) -> Json:
        if self.form == _TABLE:
            return self.many([obj], int(obj["metadata"]["resourceVersion"]))
        if self.for_sdk:
            obj = sdk.readable(self.kind, obj, by_name=self.by_name)
        return _metadata(obj) if self.form else documents.served(self.kind, obj, self.version)

    def many(self, objects: list[Json], version: int) -> Json:
        head = self.empty({"resourceVersion": str(version)})
        if self.form == _TABLE:
            return head | {"columnDefinitions": tables.definitions(self.kind), "rows": list(map(self._row, objects))}
        return head | {"kind": f"{head['kind']}List", "items": list(map(self.one, objects))}

    def empty(self, metadata: Json) -> Json:
        api_version = _META if self.form else group_version(self.kind.group, self.version)
        return {"apiVersion": api_version, "kind": self.form or self.kind.name, "metadata": metadata}

    def _row(self, obj: Json) -> Json:
        row: Json = {"cells": tables.cells(self.kind, obj, self.cluster)}
        if self.in_rows != "None":
            row["object"] = (
                documents.served(self.kind, obj, self.version) if self.in_rows == "Object" else _metadata(obj)
            )
        return row


def _metadata(obj: Json) -> Json:
    return {"apiVersion": _META, "kind": _METADATA, "metadata": obj["metadata"]}
