"""The embedded kubelet: gives each Pod a supervisor, or adopts the one that it has, and reports its status."""

import asyncio
import json
import logging
import shutil
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from trainshed.api import keys
from trainshed.api.kinds import NODE, POD, VOLUME_CLAIM
from trainshed.api.objects import (
    Json,
    annotations_of,
    dig,
    is_deleting,
    labels_of,
    name_of,
    seconds_of,
    uid_of,
    with_annotations,
)
from trainshed.api.pods import devices_of, grace_of, has_ended
from trainshed.cluster.interface import Change
from trainshed.cluster.store import Store
from trainshed.files import replace_file, socket_address
from trainshed.node import gpus
from trainshed.node.claims import Unclaimed
from trainshed.node.environment import CannotStart
from trainshed.node.folders import Folders
from trainshed.node.launcher import Launcher
from trainshed.node.logfile import log_folder
from trainshed.node.logs import Log
from trainshed.node.plan import Report
from trainshed.node.planner import Planner
from trainshed.node.processes import survivors
from trainshed.node.status import pod_status

log = logging.getLogger(__name__)

CLAIM_POLL = 1.0
TAKEN = "in use by another Trainshed server"


@dataclass
class _Live:
    """A pod that has not ended."""

    pod: Json
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    refusal: str = ""


class Agent:
    def __init__(
        self, store: Store, folders: Folders, planner: Planner, credentials: Callable[[Json], dict[str, bytes]]
    ) -> None:
        """`credentials` gives the files with which a pod's job reports to the server."""
        self._store, self._folders, self._planner, self._credentials = store, folders, planner, credentials
        self._live: dict[str, _Live] = {}
        self._unclaimed = Unclaimed(store, folders)
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        self._launcher = Launcher()
        try:
            async with self._tasks:
                self._folders.pods.mkdir(exist_ok=True)
                known = {uid_of(pod) for pod in self._store.all(POD)}
                for folder in self._folders.pods.iterdir():
                    if folder.name not in known:
                        self._tasks.create_task(self._discard(folder))
                self._store.subscribe(POD, self._on_pod)
                self._store.subscribe(VOLUME_CLAIM, self._on_claim)
                self._discard_unclaimed()
                while self._publish_claims():
                    await asyncio.sleep(CLAIM_POLL)
                await asyncio.Future()
        finally:
            self._launcher.close()

    async def logs(
        self,
        pod: Json,
        container: str,
        *,
        follow: bool,
        tail_lines: int | None,
        since: float | None,
        timestamps: bool,
        limit_bytes: int | None,
    ) -> AsyncIterator[bytes]:
        def growing() -> bool:
            return follow and uid_of(pod) in self._live

        source = Log(log_folder(self._folders.pod(pod), container))
        async for data in source.read(growing=growing, tail_lines=tail_lines, since=since, timestamps=timestamps):
            yield data[:limit_bytes]
            if limit_bytes is not None and (limit_bytes := limit_bytes - len(data)) <= 0:
                return

    def _on_pod(self, change: Change) -> None:
        pod = change.obj
        if live := self._live.get(uid_of(pod)):
            live.pod = pod
            live.wake.set()
        elif change.deleted:
            self._tasks.create_task(self._discard(self._folders.pod(pod)))
        elif not has_ended(pod) and dig(pod, "spec", "nodeName"):
            live = self._live[uid_of(pod)] = _Live(pod)
            self._tasks.create_task(self._see_through(live))

    def _on_claim(self, change: Change) -> None:
        if change.deleted:
            self._unclaimed.add(change.obj)
            self._discard_unclaimed()

    def _discard_unclaimed(self) -> None:
        for folder in self._unclaimed.take(live.pod for live in self._live.values()):
            self._tasks.create_task(self._discard(folder))

    async def _discard(self, folder: Path) -> None:
        await self._store.durable()
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    async def _see_through(self, live: _Live) -> None:
        try:
            report = await self._outcome(live)
        except Exception as error:
            log.exception("could not run pod %s", name_of(live.pod))
            report = await self._clear_up(live.pod, Report(reason="StartError", message=str(error)))
        del self._live[uid_of(live.pod)]
        if (scratch := self._folders.scratch(live.pod)).exists():
            self._folders.host(live.pod, live.pod["spec"].get("hostname", "")).unlink(missing_ok=True)
            self._tasks.create_task(self._discard(scratch))
            self._discard_unclaimed()
        await self._write_status(live.pod, report)

    async def _outcome(self, live: _Live) -> Report:
        folder = self._folders.pod(live.pod)
        connection = _connect(folder)
        # A pod from before this boot may have run, and its report not have reached the disk.
        fresh = Report.load(folder) is None and _created(live.pod) >= psutil.boot_time() - 1
        if connection is None and fresh:
            try:
                connection = await self._launch(live)
            except _NotStarted as refusal:
                return refusal.report
        if connection is not None:
            with connection:
                await self._follow(live, connection)
        report = Report.load(folder) or Report()
        if not report.done:
            report.reason, report.message = "Lost", "its supervisor was killed, or the machine restarted"
            await self._clear_up(live.pod, report)
        return report

    async def _launch(self, live: _Live) -> socket.socket:
        with ExitStack() as stack:
            try:
                claims = [stack.enter_context(gpus.claim(d)) for d in devices_of(live.pod) if gpus.is_real(d)]
            except OSError:
                self._refuse_gang(live.pod)
            # The rest of the gang makes its claims meanwhile, so that it starts whole or not at all.
            await asyncio.sleep(0)
            await self._store.durable()
            if live.refusal:
                self._publish_claims()
                raise _NotStarted("UnexpectedAdmissionError", live.refusal)
            if _stop_grace(live.pod) is not None:
                raise _NotStarted("Stopped", "stopped before it started")
            try:
                plan = await self._planner.plan(live.pod)
            except CannotStart as error:
                raise _NotStarted("StartError", str(error)) from error
            self._folders.work(live.pod).mkdir(parents=True, exist_ok=True)
            self._folders.checkpoints_of(live.pod).mkdir(parents=True, exist_ok=True)
            self._write_credentials(live.pod)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            (plan.folder / "socket").unlink(missing_ok=True)
            with socket_address(plan.folder) as address:
                listener.bind(address)
                listener.listen()
                connection = socket.socket(socket.AF_UNIX)
                connection.connect(address)
            self._launcher.launch(plan, listener, claims)
            return connection

    def _refuse_gang(self, pod: Json) -> None:
        for other in self._live.values():
            if labels_of(other.pod).get(keys.JOB_UID) == labels_of(pod).get(keys.JOB_UID):
                other.refusal = f"one of its GPUs is {TAKEN}"

    def _write_credentials(self, pod: Json) -> None:
        control = self._folders.control(pod)
        control.mkdir(exist_ok=True)
        for name, content in self._credentials(pod).items():
            replace_file(control / name, content, sync=False)

    async def _follow(self, live: _Live, connection: socket.socket) -> None:
        """Pass orders to the supervisor and its news to the store, until it ends."""
        folder, loop = self._folders.pod(live.pod), asyncio.get_running_loop()
        if Report.load(folder):
            self._write_credentials(live.pod)  # The server's port may have changed since.
        connection.setblocking(False)
        loop.add_reader(connection, live.wake.set)
        given: tuple[str | None, float | None] = (None, None)
        try:
            while _is_open(connection) and not (report := Report.load(folder) or Report()).done:
                live.wake.clear()
                if report.runs:
                    await self._write_status(live.pod, report)
                orders = notice, grace = annotations_of(live.pod).get(keys.NOTICE), _stop_grace(live.pod)
                if orders != given:
                    await self._store.durable()
                    given = orders
                    with suppress(OSError):
                        if grace is not None:
                            connection.send(b"%f\n" % grace)
                        if notice is not None:
                            replace_file(self._folders.control(live.pod) / "notice", notice.encode(), sync=False)
                await live.wake.wait()
        finally:
            loop.remove_reader(connection)

    async def _clear_up(self, pod: Json, report: Report) -> Report:
        """Kill what an unsupervised pod left, so that its GPUs are not offered while it still runs."""
        identities = {run.identity for run in report.runs.values()}
        while left := await asyncio.to_thread(survivors, uid_of(pod), identities):
            identities |= {process.identity for process in left}
            for process in left:
                process.send(signal.SIGKILL)
            await asyncio.sleep(0.05)
        report.done = True
        return report

    async def _write_status(self, pod: Json, report: Report) -> None:
        await self._store.modify(POD, pod, lambda latest: latest | {"status": pod_status(latest, report)}, status=True)

    def _publish_claims(self) -> bool:
        """Tell the scheduler which GPUs other servers hold. Returns whether there are real GPUs to watch."""
        (node,) = self._store.all(NODE)
        real = set(filter(gpus.is_real, devices_of(node)))
        ours = {device for live in self._live.values() if not live.refusal for device in devices_of(live.pod)}
        taken = dict.fromkeys(sorted(real & gpus.claimed() - ours), TAKEN) if real else {}
        self._store.replace(NODE, with_annotations(node, {keys.UNAVAILABLE_DEVICES: json.dumps(taken)}))
        return bool(real)


class _NotStarted(Exception):
    def __init__(self, reason: str, message: str) -> None:
        self.report = Report(reason=reason, message=message, done=True)


def _created(pod: Json) -> float:
    return seconds_of(pod["metadata"]["creationTimestamp"])


def _stop_grace(pod: Json) -> float | None:
    graces = []
    if ordered := annotations_of(pod).get(keys.STOP):
        graces.append(float(ordered))
    if is_deleting(pod):
        graces.append(pod["metadata"].get("deletionGracePeriodSeconds", grace_of(pod)))
    return min(graces, default=None)


def _connect(folder: Path) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with socket_address(folder) as address:
            connection.connect(address)
    except (FileNotFoundError, ConnectionRefusedError):
        connection.close()
        return None
    return connection


def _is_open(connection: socket.socket) -> bool:
    """Reads away the supervisor's bytes, which mean only that its report has changed."""
    try:
        while connection.recv(1024):
            pass
    except BlockingIOError:
        return True
    except ConnectionError:
        pass
    return False
