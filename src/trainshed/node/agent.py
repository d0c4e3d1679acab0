"""The embedded kubelet: gives each Pod a supervisor, or adopts the one that it has, and reports its status."""

import asyncio
import logging
import math
import os
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from trainshed.api import keys
from trainshed.api.errors import StorageFailed
from trainshed.api.kinds import POD, VOLUME_CLAIM, WORKLOAD
from trainshed.api.objects import (
    Json,
    annotations_of,
    dig,
    is_deleting,
    labels_of,
    name_of,
    seconds_of,
    uid_of,
)
from trainshed.api.pods import devices_of, grace_of, has_ended
from trainshed.cluster.interface import Change
from trainshed.cluster.store import Store
from trainshed.files import replace_file, socket_address
from trainshed.node import cgroups, doors, gpus
from trainshed.node.claims import Unclaimed
from trainshed.node.folders import Folders
from trainshed.node.gpuwatch import TAKEN, GpuWatch
from trainshed.node.launcher import Launcher
from trainshed.node.logfile import log_folder
from trainshed.node.logs import Log
from trainshed.node.plan import KILL_PATIENCE, CannotStart, Plan, Report
from trainshed.node.planner import Planner
from trainshed.node.processes import survivors
from trainshed.node.status import pod_status
from trainshed.node.trash import Trash

log = logging.getLogger(__name__)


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
        self._trash, self._watch = Trash(store), GpuWatch(store, self._held_gpus)
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        self._launcher = Launcher()
        try:
            async with self._tasks:
                self._folders.passage(self._folders.pods)
                known = self._store.uids(POD)
                for folder in self._folders.pods.iterdir():
                    if folder.name not in known:
                        self._trash.add(folder)
                self._store.subscribe(POD, self._on_pod)
                self._store.subscribe(VOLUME_CLAIM, self._on_claim)
                self._store.subscribe(WORKLOAD, self._on_workload)
                self._discard_unclaimed()
                self._tasks.create_task(self._trash.run())
                self._watch.publish()
                await self._watch.run()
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
            self._trash.add(self._folders.pod(pod))
        elif not has_ended(pod) and dig(pod, "spec", "nodeName"):
            live = self._live[uid_of(pod)] = _Live(pod)
            self._tasks.create_task(self._see_through(live))

    def _on_claim(self, change: Change) -> None:
        if change.deleted:
            self._unclaimed.add(change.obj)
            self._discard_unclaimed()

    def _discard_unclaimed(self) -> None:
        for folder in self._unclaimed.take(live.pod for live in self._live.values()):
            self._trash.add(folder)

    def _on_workload(self, change: Change) -> None:
        if change.deleted and keys.JOB_UID in labels_of(change.obj):
            with suppress(OSError):  # A checkpoint folder with anything in it stays.
                self._folders.checkpoints_of(change.obj).rmdir()

    async def _see_through(self, live: _Live) -> None:
        try:
            report = await self._outcome(live)
        except StorageFailed:
            return  # The server is ending through no fault of the pod's, and the next one adopts it.
        except Exception as error:
            log.exception("could not run pod %s", name_of(live.pod))
            report = await self._clear_up(live.pod, Report(reason="StartError", message=str(error)))
        if report.survivors:
            await self._watch.fence(live.pod, report)
        del self._live[uid_of(live.pod)]
        if report.survivors:
            self._watch.publish()
        elif not live.refusal:
            self._watch.release(devices_of(live.pod))
        if (scratch := self._folders.scratch(live.pod)).exists():
            self._folders.host(live.pod, live.pod["spec"].get("hostname", "")).unlink(missing_ok=True)
            self._trash.add(scratch)
            self._discard_unclaimed()
        await self._write_status(live.pod, report)

    async def _outcome(self, live: _Live) -> Report:
        folder = self._folders.pod(live.pod)
        connection = _connect(folder)
        # A pod from before this boot may have run, and its report not have reached the disk.
        fresh = Report.load(folder) is None and _created(live.pod) >= psutil.boot_time() - 1
        if connection is None and fresh and dig(live.pod, "status", "phase") == "Pending":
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
                claims = [stack.enter_context(self._watch.claim(d)) for d in devices_of(live.pod) if gpus.is_real(d)]
            except OSError:
                self._refuse_gang(live.pod, TAKEN)
            if obstacle := await self._watch.obstacle(devices_of(live.pod)):
                self._refuse_gang(live.pod, obstacle)
            # The rest of the gang makes its checks meanwhile, so that it starts whole or not at all.
            await asyncio.sleep(0)
            await self._store.durable()
            if live.refusal:
                self._watch.publish()
                raise _NotStarted("UnexpectedAdmissionError", live.refusal)
            if _stop_grace(live.pod) is not None:
                raise _NotStarted("Stopped", "stopped before it started")
            try:
                plan = await self._planner.plan(live.pod)
            except CannotStart as error:
                raise _NotStarted("StartError", str(error)) from error
            self._provide(live.pod, plan)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            (plan.folder / "socket").unlink(missing_ok=True)
            with socket_address(plan.folder) as address:
                listener.bind(address)
                listener.listen()
                connection = socket.socket(socket.AF_UNIX)
                connection.connect(address)
            self._launcher.launch(plan, listener, claims)
            return connection

    def _refuse_gang(self, pod: Json, obstacle: str) -> None:
        for other in self._live.values():
            if labels_of(other.pod).get(keys.JOB_UID) == labels_of(pod).get(keys.JOB_UID):
                other.refusal = f"one of its GPUs is {obstacle}"

    def _provide(self, pod: Json, plan: Plan) -> None:
        """Make what lies in the server's own folders."""
        folders = self._folders
        needs_scratch = plan.entries or any(container.mounts for container in plan.containers)
        for folder in (
            folders.work(pod),
            folders.checkpoints_of(pod),
            *plan.claims,
            *[plan.scratch] * bool(needs_scratch),
        ):
            folders.give(folder, plan.account)
        links = {folders.claimed(pod) / claim.name: claim for claim in plan.claims}
        if any(container.serves_rsh for container in plan.containers):
            links[folders.host(pod, pod["spec"]["hostname"])] = plan.folder / doors.RSH
        for link, target in links.items():
            folders.passage(link.parent)
            link.unlink(missing_ok=True)
            link.symlink_to(target)
        folders.passage(folders.control(pod))
        self._tell(pod, self._credentials(pod))

    def _tell(self, pod: Json, files: dict[str, bytes]) -> None:
        """Write to the pod's control folder, which stays the server's. The files are the job's user's."""
        user = self._folders.work(pod).stat()
        for name, content in files.items():
            replace_file(path := self._folders.control(pod) / name, content, sync=False)
            os.chown(path, user.st_uid, -1)

    async def _follow(self, live: _Live, connection: socket.socket) -> None:
        """Pass orders to the supervisor and its news to the store, until it ends."""
        folder, loop = self._folders.pod(live.pod), asyncio.get_running_loop()
        if Report.load(folder):
            with suppress(OSError):  # The server's port may have changed since.
                self._tell(live.pod, self._credentials(live.pod))
        connection.setblocking(False)
        loop.add_reader(connection, live.wake.set)
        given: tuple[str | None, float | None] = (None, None)
        overdue = math.inf
        try:
            while _is_open(connection) and not (report := Report.load(folder) or Report()).done:
                live.wake.clear()
                if report.runs:
                    await self._write_status(live.pod, report)
                orders = notice, grace = annotations_of(live.pod).get(keys.NOTICE), _stop_grace(live.pod)
                if orders != given:
                    await self._store.durable()
                    given = orders
                    # A supervisor can hang, as on a dead file server. What it has started is then ended from here.
                    overdue = min(overdue, math.inf if grace is None else loop.time() + grace + 3 * KILL_PATIENCE)
                    with suppress(OSError):
                        if grace is not None:
                            connection.send(b"%f\n" % grace)
                        if notice is not None:
                            self._tell(live.pod, {"notice": notice.encode()})
                async with asyncio.timeout_at(overdue if overdue < math.inf else None):
                    await live.wake.wait()
        except TimeoutError:
            log.warning("the supervisor of pod %s does not answer", name_of(live.pod))
        finally:
            loop.remove_reader(connection)

    async def _clear_up(self, pod: Json, report: Report) -> Report:
        """Kill what an unsupervised pod left, so that its GPUs are not offered while it still runs."""
        identities = {run.identity for run in report.runs.values()}
        give_up = time.monotonic() + KILL_PATIENCE
        while left := await asyncio.to_thread(survivors, uid_of(pod), identities, report.cgroups):
            if time.monotonic() > give_up:
                report.survivors = [process.identity for process in left]
                break
            identities |= {process.identity for process in left}
            for process in left:
                process.send(signal.SIGKILL)
            await asyncio.sleep(0.05)
        cgroups.remove(report.cgroups)
        report.done = True
        return report

    async def _write_status(self, pod: Json, report: Report) -> None:
        await self._store.modify(POD, pod, lambda latest: latest | {"status": pod_status(latest, report)}, status=True)

    def _held_gpus(self) -> set[str]:
        return {device for live in self._live.values() if not live.refusal for device in devices_of(live.pod)}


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
    except FileNotFoundError, ConnectionRefusedError:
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
