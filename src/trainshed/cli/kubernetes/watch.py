"""One job, followed as it changes, and the output of its containers."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Self

from trainshed.api import keys, pods
from trainshed.api.errors import ApiError, NotFound, Unavailable
from trainshed.api.kinds import BY_NAME, POD, WORKLOAD
from trainshed.api.objects import Json, name_of, namespace_of, uid_of
from trainshed.api.pods import container_statuses
from trainshed.api.record import record_of
from trainshed.cluster.kubernetes.cluster import KubernetesCluster, Scope
from trainshed.cluster.kubernetes.connection import Connection
from trainshed.server import views

LAG = 3.0
"""Seconds by which a pod's status may trail its log, or the end of its log trail the pod."""
BACKLOG = 4096
"""Lines of one container that may wait to be printed."""

_Line = bytes | ApiError | None
"""A line of a log, or how the log ended."""


class JobWatch:
    _task: asyncio.Task[None]

    def __init__(self, connection: Connection, job: Json) -> None:
        kind, self._namespace = BY_NAME[job["kind"]], namespace_of(job)
        self._name = f"{kind.name}/{name_of(job)}"
        its_own = f"{keys.JOB_UID}={uid_of(job)}"
        scopes = [Scope(kind, self._namespace), *(Scope(k, self._namespace, its_own) for k in (WORKLOAD, POD))]
        self._cluster = KubernetesCluster(connection, scopes)
        self._changed = asyncio.Event()
        for scope in scopes:
            self._cluster.subscribe(scope.kind, lambda _: self._on_change())

    @classmethod
    async def start(cls, connection: Connection, job: Json) -> Self:
        watch = cls(connection, job)
        await watch._cluster.sync()
        watch._task = asyncio.create_task(watch._cluster.run())
        return watch

    async def until_operator_sees(self, *, suspend: bool, limit: float) -> bool:
        def seen() -> bool:
            return all(record_of(w).suspend == suspend for w in self._cluster.all(WORKLOAD))

        return await self._until(seen, limit)

    async def detail(self, after: str | None = None) -> Json:
        while (detail := self._look())["version"] == after:
            await self._changed.wait()
        return detail

    async def log(self, pod: str, container: str, *, follow: bool, tail: int | None) -> AsyncIterator[bytes]:
        """Many lines at a time. Raises Unavailable if a followed log ends before its container does."""
        if follow:
            await self._until(lambda: self._state(pod, container) != "waiting")
        if (state := self._state(pod, container)) == "gone":
            raise NotFound(f"pod {pod} has been deleted, and its log with it")
        if state in ("waiting", "skipped"):
            return
        params = {"container": container, "follow": str(follow).lower()}
        params |= {} if tail is None else {"tailLines": str(tail)}
        lines = asyncio.Queue[_Line](BACKLOG)
        reader = asyncio.create_task(self._read(f"{POD.path(self._namespace, pod)}/log", params, lines))
        try:
            while True:
                try:
                    batch = [await asyncio.wait_for(lines.get(), LAG)]
                except TimeoutError:
                    if self._state(pod, container) == "gone":  # A lost node never ends the stream.
                        return
                    continue
                batch += [lines.get_nowait() for _ in range(lines.qsize())]
                yield b"".join(line + b"\n" for line in batch if isinstance(line, bytes))
                if isinstance(end := batch[-1], ApiError):
                    raise end
                if end is None:
                    break
        finally:
            reader.cancel()
        if follow and not await self._until(lambda: self._state(pod, container) != "running", LAG):
            raise Unavailable(f"the log of {pod} was cut short")

    async def _read(self, path: str, params: dict[str, str], lines: asyncio.Queue[_Line]) -> None:
        try:
            async for line in self._cluster.connection.lines(path, params):
                await lines.put(line)
        except ApiError as error:
            await lines.put(error)
        else:
            await lines.put(None)

    def _state(self, name: str, container: str) -> str:
        """Kubernetes' waiting, running or terminated; skipped if the pod ended without it; or gone."""
        if (pod := self._cluster.get(POD, name, self._namespace)) is None:
            return "gone"
        state: Json = next((status["state"] for status in container_statuses(pod) if status["name"] == container), {})
        unstarted = "skipped" if pods.has_ended(pod) else "waiting"
        return next((word for word in ("terminated", "running") if word in state), unstarted)

    def _look(self) -> Json:
        return views.job_detail(self._cluster, views.find_job(self._cluster, self._namespace, self._name), time.time())

    def _on_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, holds: Callable[[], bool], limit: float | None = None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(limit):
                while not holds():
                    await self._changed.wait()
        return holds()
