"""Keeps the scheduler told of the GPUs that may not be handed out, and why not."""

import asyncio
import json
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import msgspec

from trainshed.api import keys
from trainshed.api.kinds import NODE
from trainshed.api.objects import Json, annotations_of, labels_of, name_of, with_annotations
from trainshed.api.pods import devices_of
from trainshed.cluster.store import Store
from trainshed.node import cgroups, gpus
from trainshed.node.plan import Report
from trainshed.node.processes import Process

POLL = 1.0
TAKEN = "in use by another Trainshed server"


class _Fence(msgspec.Struct):
    """Around the GPUs of a pod that has ended, for as long as a process of it lives on."""

    job: str
    devices: list[str]
    survivors: list[str]
    cgroups: list[str]


class GpuWatch:
    def __init__(self, store: Store, held: Callable[[], set[str]]) -> None:
        """`held` gives the GPUs of our running pods. Those are theirs, whether or not they have touched them yet."""
        self._store, self._held = store, held
        self._real = set(filter(gpus.is_real, devices_of(self._node())))
        self._fences = msgspec.json.decode(annotations_of(self._node()).get(keys.FENCES, "[]"), type=list[_Fence])
        self._findings: dict[str, gpus.Finding] = {}
        self._claiming: set[str] = set()
        self._looking: asyncio.Task[dict[str, gpus.Finding]] | None = None

    async def run(self) -> NoReturn:
        while True:
            if self._real or self._fences:
                await self._look()
                self._lift_fences()
                self.publish()
            await asyncio.sleep(POLL)

    @contextmanager
    def claim(self, device: str) -> Iterator[socket.socket]:
        """For a pod that may yet be refused. Raises OSError if another server has the GPU."""
        with gpus.claim(device) as holder:
            self._claiming.add(device)
            try:
                yield holder
            finally:
                self._claiming.remove(device)

    async def obstacle(self, devices: list[str]) -> str:
        """Why a pod cannot start on these GPUs at this moment. Much can happen between two polls."""
        if self._real.intersection(devices):
            await self._look()
        return next(filter(None, (self._findings[d].obstacle for d in devices if d in self._findings)), "")

    async def fence(self, pod: Json, report: Report) -> None:
        """Keep back the pod's GPUs: those on which the driver lists a survivor or, if it lists none, all of them."""
        await self._look()
        pids = {process.pid for process in map(Process.identified, report.survivors) if process}
        listed = [d for d in devices_of(pod) if d in self._findings and pids.intersection(self._findings[d].pids)]
        job = labels_of(pod).get(keys.JOB_NAME, name_of(pod))
        self._fences.append(_Fence(job, listed or devices_of(pod), report.survivors, report.cgroups))

    def publish(self) -> None:
        held = self._held()
        reasons = {device: finding.obstacle for device, finding in self._findings.items() if finding.obstacle}
        reasons |= dict.fromkeys(self._real and (self._real - self._claiming) & gpus.claimed(), TAKEN)
        for fence in self._fences:
            reason = f"fenced off until a process of job {fence.job}, which survived SIGKILL, is gone"
            reasons |= dict.fromkeys(fence.devices, reason)
        unavailable = {device: reasons[device] for device in sorted(reasons.keys() - held)}
        told = {
            keys.UNAVAILABLE_DEVICES: json.dumps(unavailable),
            keys.FENCES: msgspec.json.encode(self._fences).decode(),
        }
        self._store.replace(NODE, with_annotations(self._node(), told))

    def release(self, devices: list[str]) -> None:
        """A pod has ended, so the processes last seen on its GPUs are no outsiders."""
        for device in self._findings.keys() & devices:
            self._findings[device] = self._findings[device]._replace(pids=())

    async def _look(self) -> None:
        """Callers that come together share one look, so the pods of a gang all go on in the same turn of the loop."""
        if self._looking is None or self._looking.done():
            self._looking = asyncio.create_task(asyncio.to_thread(gpus.inspect, self._real))
        self._findings = await asyncio.shield(self._looking)

    def _lift_fences(self) -> None:
        for fence in [fence for fence in self._fences if not any(map(Process.identified, fence.survivors))]:
            self._fences.remove(fence)
            cgroups.remove(fence.cgroups)

    def _node(self) -> Json:
        (node,) = self._store.all(NODE)
        return node
