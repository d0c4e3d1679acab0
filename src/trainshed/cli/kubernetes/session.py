"""Reading a cluster into a rehearsal, as far as the user may, and sending it the rehearsal's steps."""

import asyncio
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from trainshed.api import kinds
from trainshed.api.errors import ApiError, Forbidden, NotFound
from trainshed.api.kinds import Kind
from trainshed.api.models.meta import NAME
from trainshed.api.objects import Json, uid_of, with_metadata
from trainshed.cli.kubernetes.rehearsal import Rehearsal, Step
from trainshed.cluster.interface import Key
from trainshed.cluster.kubernetes.cluster import KubernetesCluster, Scope
from trainshed.cluster.kubernetes.connection import MERGE_PATCH, Connection
from trainshed.cluster.kubernetes.credentials import Credentials
from trainshed.cluster.kubernetes.versions import Versions

PATIENCE = 3.0
"""Seconds for which a failing request is tried again. Somebody is waiting for it."""
INSTALL = "`trainshed manifests | kubectl apply -f -`"

_STAMPS = ("uid", "resourceVersion", "creationTimestamp", "generation")


class Session:
    def __init__(self, credentials: Credentials, namespace: str) -> None:
        self.connection, self.namespace = Connection(credentials, patience=PATIENCE), namespace
        self._versions = Versions(self.connection)
        self._served: set[Kind] = set()

    @classmethod
    async def open(cls, credentials: Credentials, namespace: str) -> Self:
        session = cls(credentials, namespace)
        try:
            session._served = await session._versions.discover(kinds.KINDS)
            if kinds.WORKLOAD not in session._served:
                raise NotFound(f"Trainshed is not installed at {credentials.server}; install it with {INSTALL}")
        except ApiError:
            await session.close()
            raise
        return session

    async def close(self) -> None:
        """Ends all else that the loop runs too: watches, logs, and requests whose command was interrupted."""
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self.connection.__aexit__()

    async def user_name(self) -> str:
        review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
        reply = await self.connection.request("POST", f"/apis/{review['apiVersion']}/selfsubjectreviews", review)
        return str(reply["status"]["userInfo"]["username"])

    async def read(
        self, everywhere: Iterable[Kind] = (), here: Iterable[Kind] = (), named: Iterable[Key] = ()
    ) -> Rehearsal:
        rehearsal = Rehearsal()
        scopes = dict.fromkeys(here, self.namespace) | dict.fromkeys(everywhere, "")
        await asyncio.gather(*(self._list(rehearsal, Scope(kind, namespace)) for kind, namespace in scopes.items()))
        await asyncio.gather(*(self._fetch(rehearsal, key) for key in named))
        return rehearsal

    async def send(self, step: Step, *, dry_run: bool = False) -> None:
        """An edit goes as a patch, so it keeps the fields that we do not know and never meets a newer version."""
        key, old, new = step
        if key.kind not in self._served:
            raise NotFound(f"this cluster has no {key.kind.name} kind; add it with {INSTALL}")
        request, params = self.connection.request, {"dryRun": "All"} if dry_run else {}
        if old and new:
            changes = _difference(self._outbound(key.kind, old), self._outbound(key.kind, new))
            await request("PATCH", self.path(key), with_metadata(changes, uid=uid_of(old)), params, MERGE_PATCH)
        elif new:
            await request("POST", self.path(key._replace(name="")), self._outbound(key.kind, new), params)
        elif old:
            # A deletion that has a body takes its options from there alone.
            options: Json = {"preconditions": {"uid": uid_of(old)}, "propagationPolicy": "Background"}
            with suppress(NotFound):
                await request("DELETE", self.path(key), options | ({"dryRun": ["All"]} if dry_run else {}))

    def path(self, key: Key) -> str:
        return self._versions.path(*key)

    def _outbound(self, kind: Kind, obj: Json) -> Json:
        metadata = {field: value for field, value in obj["metadata"].items() if field not in _STAMPS}
        fields = {field: value for field, value in obj.items() if field != "status"}
        return self._versions.outbound(kind, fields | {"metadata": metadata})

    async def _list(self, rehearsal: Rehearsal, scope: Scope) -> None:
        kind, cluster = scope.kind, KubernetesCluster(self.connection, [scope])
        try:
            await cluster.sync()
        except Forbidden:
            if scope.namespace or not kind.namespaced:
                rehearsal.hidden.add(kind)
                rehearsal.partial.discard(kind)
            else:
                rehearsal.partial.add(kind)
                await self._list(rehearsal, Scope(kind, self.namespace))
        rehearsal.load(kind, cluster.all(kind))

    async def _fetch(self, rehearsal: Rehearsal, key: Key) -> None:
        # Text that is no name can name no object, and must not become part of a path.
        if key.kind not in self._served or not is_name(key.name) or not is_name(key.namespace or "none"):
            return
        try:
            reply = await self.connection.request("GET", self.path(key))
        except NotFound:
            return
        except Forbidden as error:
            rehearsal.refused[key] = error
        else:
            rehearsal.load(key.kind, [self._versions.inbound(key.kind, reply)])


def is_name(text: str) -> bool:
    return re.fullmatch(NAME, text) is not None


def _difference(old: Json, new: Json) -> Json:
    """The merge patch that leads from one to the other."""
    patch: Json = dict.fromkeys(old.keys() - new.keys())
    for field, value in new.items():
        was = old.get(field)
        if value != was:
            patch[field] = _difference(was, value) if isinstance(was, dict) and isinstance(value, dict) else value
    return patch
