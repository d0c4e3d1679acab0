"""The verbs on objects and their collections."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web

from trainshed.api import documents
from trainshed.api.errors import BadRequest
from trainshed.api.objects import Json, is_deleting, name_of, uid_of, with_metadata
from trainshed.cluster.interface import Key
from trainshed.cluster.store import Store
from trainshed.server.registry import Registry, Written
from trainshed.server.rest import bodies, writes
from trainshed.server.rest.calls import Call
from trainshed.server.rest.logs import Logs, serve_log
from trainshed.server.rest.replies import MethodNotAllowed, reply
from trainshed.server.rest.selection import Selection, find
from trainshed.server.rest.views import View
from trainshed.server.rest.watches import Watches


class _DeleteOptions(msgspec.Struct, rename="camel"):
    dry_run: list[Literal["All"]] | None = None
    grace_period_seconds: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None = None
    preconditions: dict[str, str | None] | None = None
    propagation_policy: Literal["Background", "Foreground", "Orphan"] | None = None
    orphan_dependents: bool | None = None


class Resources:
    def __init__(self, store: Store, registry: Registry, logs: Logs) -> None:
        self._store, self._registry, self._policy, self._logs = store, registry, registry.policy, logs
        self._watches = Watches(store)

    async def handle(self, request: web.Request) -> web.StreamResponse:
        call = Call.of(request)
        if request.method == "GET" and call.subresource == "log":
            pod = self._registry.get(call.user, call.key, "log")
            await self._store.durable()
            return await serve_log(call, pod, self._logs)
        if request.method == "GET" and call.flag("watch"):
            if call.name:
                raise BadRequest(f"watch the collection instead, with fieldSelector=metadata.name={call.name}")
            return await self._watches.serve(self._select(call, "watch"), View.of(call, self._store))
        data = await bodies.read(request)
        try:
            return self._answer(call, data)
        finally:
            # A refusal also tells of what is stored.
            await self._store.durable()

    def _answer(self, call: Call, data: bytes) -> web.Response:
        match call.request.method, bool(call.name), call.subresource:
            case "GET", True, _:
                return reply(View.of(call, self._store).one(self._registry.get(call.user, call.key, call.subresource)))
            case "GET", False, _:
                objects = find(self._store, self._select(call, "list"))
                return reply(View.of(call, self._store).many(objects, self._store.version))
            case "POST", False, _ if call.namespace or not call.kind.namespaced:
                return self._write(writes.create, call, data)
            case "PUT", True, "" | "status":
                return self._write(writes.update, call, data)
            case "PATCH", True, "" | "status":
                return self._write(writes.patch, call, data)
            case "DELETE", _, "" if call.namespace or not call.kind.namespaced:
                return self._delete(call, data)
        raise MethodNotAllowed(f"{call.request.method} is not allowed on {call.request.path}")

    def _select(self, call: Call, verb: str) -> Selection:
        self._policy.authorize(call.user, verb, call.kind, None)
        return Selection(call, self._policy)

    def _write(self, write: Callable[[Registry, Call, Any], Written], call: Call, data: bytes) -> web.Response:
        body, warnings = bodies.decode(data, call.request.content_type, call.validation)
        dry_run = call.dry_run
        try:
            with self._store.transaction(dry_run=True) if dry_run else nullcontext():
                written = write(self._registry, call, body)
        except documents.UnknownFields as error:
            return reply(error.status() | BadRequest(str(error)).status(), code=BadRequest.code)
        obj = self._as_not_stored(call, written.obj) if dry_run else written.obj
        warnings += [w for w in written.warnings if call.validation != "Ignore" or "unknown field" not in w]
        return reply(self._shown(call, obj), code=201 if written.action == "created" else 200, warnings=warnings)

    def _delete(self, call: Call, data: bytes) -> web.Response:
        options = _delete_options(call, data)
        if options.propagation_policy == "Orphan" or options.orphan_dependents:
            raise BadRequest("propagationPolicy Orphan is refused: a job's pods must end with it. Use Background")
        warnings = ["propagationPolicy Foreground is taken as Background"] * (
            options.propagation_policy == "Foreground"
        )

        def delete(key: Key) -> Json:
            grace = options.grace_period_seconds
            return self._registry.delete(call.user, key, grace=grace, preconditions=options.preconditions)

        with self._store.transaction(dry_run=call.dry_run or bool(options.dry_run)):
            if not call.name:
                chosen = find(self._store, self._select(call, "list"))
                for key in (Key.of(call.kind, obj) for obj in chosen):
                    if self._store.get(key.kind, key.name, key.namespace):  # Or it went with an owner among them.
                        delete(key)
                return reply(View(self._store, call.kind, call.version).many(chosen, self._store.version))
            obj = delete(call.key)
        if is_deleting(obj):
            return reply(self._shown(call, obj), warnings=warnings)
        details = {"name": call.name, "group": call.kind.group, "kind": call.kind.plural, "uid": uid_of(obj)}
        success = {"apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Success", "details": details}
        return reply(success, warnings=warnings)

    def _as_not_stored(self, call: Call, obj: Json) -> Json:
        """A dry run takes no version, and `kubectl diff` would show one as a change."""
        stored = self._store.get(call.kind, name_of(obj), call.namespace)
        return with_metadata(obj, resourceVersion=stored["metadata"]["resourceVersion"] if stored else "")

    def _shown(self, call: Call, obj: Json) -> Json:
        view = View(self._store, call.kind, call.version)
        seen = self._policy.visible(call.user, call.kind, obj)
        return view.one(seen) if seen else view.empty({"name": name_of(obj)})


def _delete_options(call: Call, data: bytes) -> _DeleteOptions:
    """Go's clients put these in the body, and Python's in the query."""
    query = {
        "gracePeriodSeconds": call.number("gracePeriodSeconds"),
        "propagationPolicy": call.option("propagationPolicy") or None,
        "orphanDependents": call.flag("orphanDependents"),
    }
    body = bodies.decode(data, call.request.content_type)[0] if data else {}
    try:
        return msgspec.convert(query | body if isinstance(body, dict) else body, _DeleteOptions)
    except msgspec.ValidationError as error:
        raise BadRequest(f"the options for deleting are wrong: {error}") from error
