"""The routes under /trainshed/v1, which the commands and running jobs call."""

import asyncio
import base64
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import cast

import msgspec
from aiohttp import web

from trainshed.api.errors import BadRequest
from trainshed.api.objects import Json
from trainshed.cluster.interface import Change
from trainshed.cluster.store import Store
from trainshed.server import access, pools, usage, views
from trainshed.server.credentials import Credentials
from trainshed.server.dashboard import passes
from trainshed.server.desk import Batch, Desk, Move
from trainshed.server.identity import USER, Identities, bearer_token
from trainshed.server.orders import Verb
from trainshed.server.reports import receive_report
from trainshed.server.rest import bodies
from trainshed.server.rest.replies import TooLarge
from trainshed.server.retention import Checkpoints

ROOT = "/trainshed/v1"
LONGEST_POLL = 30.0

Answer = Callable[[web.Request], Awaitable[object]]


class _QueueOrder(msgspec.Struct):
    gpus: int | None = None
    namespace: str = "default"
    grants: dict[str, str] = {}


class _NodeOrder(msgspec.Struct):
    gpu: str | None = None


class _Client(msgspec.Struct):
    path: bytes


class _Folder(msgspec.Struct):
    name: str


class _Period(msgspec.Struct):
    since: float
    until: float


class _Revocation(msgspec.Struct):
    user: str | None = None


class Commands:
    def __init__(
        self,
        store: Store,
        desk: Desk,
        checkpoints: Checkpoints,
        identities: Identities,
        credentials: Credentials,
        url: str,
        stop: asyncio.Event,
    ) -> None:
        self._store, self._desk, self._identities, self._credentials = store, desk, identities, credentials
        self._checkpoints, self._url, self._stop = checkpoints, url, stop

    def routes(self) -> list[web.RouteDef]:
        job = "/namespaces/{namespace}/jobs/{name}"
        table: list[tuple[str, str, Answer]] = [
            ("POST", "/{verb:apply|delete}", self._batch),
            ("GET", "/{listing:jobs|queues|pools|nodes|runtimes}", self._list),
            ("GET", job, self._job),
            ("GET", job + "/why", self._why),
            ("POST", job + "/{verb:cancel|hold|release}", self._order),
            ("POST", job + "/move", self._move),
            ("POST", "/nodes/{name}/{verb:drain|disable|enable}", self._node),
            ("POST", "/queues/{name}/{verb:create|set|delete}", self._queue),
            ("GET", "/checkpoints", self._list_checkpoints),
            ("POST", "/checkpoints/delete", self._delete_checkpoints),
            ("POST", "/kubeconfig", self._kubeconfig),
            ("POST", "/sign-in", self._sign_in),
            ("POST", "/usage", self._usage),
            ("POST", "/revoke", self._revoke),
            ("POST", "/report", self._report),
            ("POST", "/stop", self._shut_down),
        ]
        return [web.route(method, ROOT + path, self._replying(answer)) for method, path, answer in table]

    def _replying(self, answer: Answer) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def handle(request: web.Request) -> web.Response:
            body = msgspec.json.encode(await answer(request))
            await self._store.durable()
            return web.Response(body=body, content_type="application/json")

        return handle

    async def _batch(self, request: web.Request) -> object:
        act = self._desk.apply if request.match_info["verb"] == "apply" else self._desk.delete
        if (request.content_length or 0) > request.client_max_size:
            raise TooLarge(f"one command takes at most {request.client_max_size >> 20} MiB of manifests; split them up")
        return act(request[USER], _decoded(await request.read(), Batch))

    async def _list(self, request: web.Request) -> object:
        listing = request.match_info["listing"]
        if listing == "jobs":
            namespace, active = request.query.get("namespace", ""), "active" in request.query
            estimates = await self._desk.estimates()
            rows = await views.jobs(self._store, namespace, time.time(), estimates, active=active)
            return [access.shown_job(request[USER], row) for row in rows]
        others = {"queues": views.queues, "pools": pools.listing, "nodes": views.nodes, "runtimes": views.runtimes}
        return others[listing](self._store)

    def _named_job(self, request: web.Request) -> Json:
        return views.find_job(self._store, request.match_info["namespace"], request.match_info["name"])

    async def _job(self, request: web.Request) -> object:
        """With `?after=VERSION`, the answer waits until the job has changed from that version."""
        committed = asyncio.Event()

        def on_commit(_: list[Change]) -> None:
            committed.set()

        self._store.commit_listeners.append(on_commit)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(LONGEST_POLL):
                    while views.job_version(self._store, self._named_job(request)) == request.query.get("after"):
                        await committed.wait()
                        committed.clear()
        finally:
            self._store.commit_listeners.remove(on_commit)
        return access.shown_job(request[USER], views.job_detail(self._store, self._named_job(request), time.time()))

    async def _why(self, request: web.Request) -> object:
        return access.shown_job(request[USER], await self._desk.why(self._named_job(request)))

    async def _order(self, request: web.Request) -> object:
        job = self._named_job(request)
        self._desk.order(request[USER], job, cast(Verb, request.match_info["verb"]))
        await self._store.durable()
        return views.job_detail(self._store, job, time.time())

    async def _move(self, request: web.Request) -> object:
        move = await _body(request, Move)
        return self._desk.move(request[USER], self._named_job(request), move)

    async def _node(self, request: web.Request) -> object:
        gpu = (await _body(request, _NodeOrder)).gpu
        self._desk.set_node(request[USER], request.match_info["name"], request.match_info["verb"], gpu)
        return {}

    async def _queue(self, request: web.Request) -> object:
        user, name, verb = request[USER], request.match_info["name"], request.match_info["verb"]
        if verb == "delete":
            self._desk.delete_queue(user, name)
            return {}
        order = await _body(request, _QueueOrder)
        if verb == "set":
            self._desk.set_queue(user, name, order.gpus, order.grants)
        else:
            self._desk.create_queue(user, name, order.namespace, order.gpus or 0, order.grants)
        return {}

    async def _list_checkpoints(self, request: web.Request) -> object:
        return self._checkpoints.of(request[USER])

    async def _delete_checkpoints(self, request: web.Request) -> object:
        await self._checkpoints.delete(request[USER], (await _body(request, _Folder)).name)
        return {}

    async def _kubeconfig(self, request: web.Request) -> object:
        user = request[USER]
        token = self._identities.issue_token(user, (await _body(request, _Client)).path)
        authority = base64.b64encode(self._credentials.certificate).decode()
        context = {"cluster": "trainshed", "user": user.name, "namespace": "default"}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {"name": "trainshed", "cluster": {"server": self._url, "certificate-authority-data": authority}}
            ],
            "users": [{"name": user.name, "user": {"token": token}}],
            "contexts": [{"name": "trainshed", "context": context}],
            "current-context": "trainshed",
        }

    async def _sign_in(self, request: web.Request) -> object:
        user = request[USER]
        return passes.link(self._url, user.name, self._identities.issue_token(user).encode(), time.time())

    async def _usage(self, request: web.Request) -> object:
        period = await _body(request, _Period)
        return usage.totals(await usage.spans(self._store, period.since, period.until, time.time()))

    async def _revoke(self, request: web.Request) -> object:
        user = request[USER]
        if (name := (await _body(request, _Revocation)).user or user.name) != user.name:
            access.require_admin(user, "revoke another user's token")
        return {"user": name, "revoked": self._identities.revoke_token(name)}

    async def _report(self, request: web.Request) -> object:
        await receive_report(self._store, self._credentials.holder(bearer_token(request)), request)
        return {}

    async def _shut_down(self, request: web.Request) -> object:
        access.require_admin(request[USER], "stop the server")
        self._stop.set()
        return {"pid": os.getpid()}


async def _body[T](request: web.Request, shape: type[T]) -> T:
    return _decoded(await bodies.read(request), shape)


def _decoded[T](data: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadRequest(f"the request cannot be read: {error}") from error
