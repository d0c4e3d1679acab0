"""The process that stands for one pod: it starts the containers, keeps their output and sees every descendant out.

It outlives the server. All that a later server needs is in the pod's folder: the report, and a socket that accepts
connections for exactly as long as the supervisor lives. So the server never has to trust a process id.

Over that socket the server sends a line with a grace period to stop the pod, and gets a byte when the report changes.
"""

import math
import os
import select
import selectors
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from trainshed.node import cgroups, doors, rsh
from trainshed.node.health import Health
from trainshed.node.logfile import LogWriter, log_folder
from trainshed.node.plan import KILL_PATIENCE, Container, Plan, Report, Run
from trainshed.node.processes import Process, Tree, adopt_orphans
from trainshed.node.spawn import Streams, explain, lay_out, spawn

LEFTOVER_GRACE = 2.0
"""Seconds between SIGTERM and SIGKILL for what a pod leaves behind when it ends by itself."""
TERMINAL_PATIENCE = 30.0
"""Seconds for which an interactive job holds its GPUs while it waits for its terminal."""
SWEEP_INTERVAL = 0.05
SHELLS = frozenset({"sh", "ash", "dash", "bash", "ksh", "zsh"})


class _Running(NamedTuple):
    container: Container
    pid: int
    health: Health

    @property
    def holds_back(self) -> bool:
        """Whether the next container has to wait."""
        return self.container.stage == "init" or (self.container.stage == "sidecar" and not self.health.started)


class Supervisor:
    def __init__(self, plan: Plan, listener: socket.socket, claims: list[int]) -> None:
        self._plan, self._listener, self._claims = plan, listener, claims
        self._report = Report(cgroups=[str(folder) for c in plan.containers for folder in c.cgroup.settings])
        self._waiting = deque(plan.containers)
        self._running: list[_Running] = []
        self._children: dict[int, tuple[subprocess.Popen[bytes], Callable[[int], None]]] = {}
        self._selector = selectors.DefaultSelector()
        self._outputs: dict[int, LogWriter] = {}
        self._servers: list[socket.socket] = []
        self._deadline = time.monotonic() + (plan.deadline or math.inf)
        self._kill_at = self._terminal_by = math.inf
        self._terminal: int | None = None
        self._typist: socket.socket | None = None
        self._warned: set[str] = set()
        self._changed = self._shutting_down = False

    def run(self) -> None:
        adopt_orphans()
        self._listen()
        # The report must exist before any process does: its absence tells a later server that nothing ever ran.
        self._report.save(self._plan.folder)
        self._set_up()
        while True:
            self._reap()
            if time.monotonic() >= self._deadline:
                self._stop("DeadlineExceeded", self._plan.grace)
            if time.monotonic() >= self._terminal_by:
                self._stop("TerminalClosed", 0, "the `trainshed run -it` that asked for it is gone")
            self._start_next()
            for running in () if self._ending else self._running:
                self._probe(running)
            if self._ending:
                if not self._reap() or self._report.survivors:
                    break
                self._sweep()
            if self._changed:
                self._publish()
            probes = (running.health.due for running in self._running if running.health.probe)
            due = min([self._deadline, self._terminal_by, *probes])
            timeout = SWEEP_INTERVAL if self._ending else min(due - time.monotonic(), 3600)
            for key, _ in self._selector.select(timeout):
                key.data()
        self._finish()

    @property
    def _ending(self) -> bool:
        return self._kill_at < math.inf

    def _listen(self) -> None:
        readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_shutting_down", True))
        self._watch(readable, partial(self._on_signal, readable))
        self._watch(self._listener, self._on_connection)

    def _watch(self, source: int | socket.socket, handler: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, handler)

    def _on_signal(self, pipe: int) -> None:
        self._shutting_down |= signal.SIGTERM in os.read(pipe, 1024)
        self._heed_shutdown()

    def _heed_shutdown(self) -> None:
        """A job that is killed now has not failed, and one that saves and exits 0 has not finished."""
        if self._shutting_down:
            self._stop("Terminated", self._plan.grace)

    def _on_connection(self) -> None:
        server, _ = self._listener.accept()
        server.setblocking(False)
        self._servers.append(server)
        self._watch(server, partial(self._on_order, server))
        # The report may have changed between the server's look at it and this moment.
        self._changed = True

    def _on_order(self, server: socket.socket) -> None:
        orders = b""
        with suppress(OSError):
            orders = server.recv(1024)
        for grace in orders.split():
            self._stop("Stopped", float(grace))
        if not orders:
            self._selector.unregister(server)
            self._servers.remove(server)
            server.close()

    def _on_output(self, pipe: int) -> bool:
        """Returns whether there may be more to read right now."""
        try:
            data = os.read(pipe, 1 << 16)
        except BlockingIOError:
            return False
        if data:
            self._outputs[pipe].write(data)
        else:
            self._selector.unregister(pipe)
            del self._outputs[pipe]
            os.close(pipe)
        return bool(data)

    def _set_up(self) -> None:
        try:
            for container in self._plan.containers:
                container.cgroup.create()
        except OSError as error:
            self._stop("StartError", 0, f"cannot set the container's limits: {error}")
            return
        if fault := lay_out(self._plan):
            self._stop("StartError", 0, fault)
        elif any(container.has_terminal for container in self._plan.containers):
            self._terminal_by = time.monotonic() + TERMINAL_PATIENCE
            self._open_door(doors.TERMINAL, self._on_terminal)

    def _open_door(self, name: str, on_message: Callable[[socket.socket], None]) -> None:
        door = doors.listen(self._plan.folder / name, self._plan.account)

        def on_caller() -> None:
            caller, _ = door.accept()
            self._watch(caller, partial(on_message, caller))

        self._watch(door, on_caller)

    def _on_terminal(self, caller: socket.socket) -> None:
        """The caller sends its terminal, and then stays connected for as long as it is there."""
        descriptors: list[int] = []
        with suppress(ConnectionError):
            descriptors = socket.recv_fds(caller, 1, 1)[1]
        if descriptors and self._terminal_by < math.inf:
            self._terminal, self._terminal_by, self._typist = descriptors[0], math.inf, caller
            return
        self._selector.unregister(caller)
        caller.close()
        for descriptor in descriptors:
            os.close(descriptor)
        self._stop("TerminalClosed", self._plan.grace)

    def _start_next(self) -> None:
        while self._waiting and not self._ending and not any(running.holds_back for running in self._running):
            if self._waiting[0].has_terminal and self._terminal_by < math.inf:
                return
            self._start(self._waiting.popleft())

    def _start(self, container: Container) -> None:
        health = Health(container)
        run = self._report.runs[container.name] = Run(started=time.time())
        self._changed = True
        streams = self._streams(container)
        pid = self._spawn(container, container.argv, streams, partial(self._exited, container))
        os.close(streams.stdout)
        if pid is None:
            return
        run.identity, run.ready = process.identity if (process := Process.of(pid)) else "", health.ready
        self._running.append(running := _Running(container, pid, health))
        if container.serves_rsh:
            self._open_door(doors.RSH, partial(self._on_command, running))

    def _streams(self, container: Container) -> Streams:
        if container.has_terminal and self._terminal is not None:
            terminal, self._terminal = self._terminal, None
            return Streams(terminal, terminal, terminal)
        readable, writable = os.pipe()
        os.set_blocking(readable, False)
        if account := self._plan.account:  # Or the job could not open /dev/stdout.
            os.fchown(writable, account.uid, account.gid)
        self._outputs[readable] = LogWriter(log_folder(self._plan.folder, container.name))
        self._watch(readable, partial(self._on_output, readable))
        return Streams(stdout=writable, stderr=writable)

    def _spawn(
        self,
        container: Container,
        argv: list[str],
        streams: Streams,
        on_exit: Callable[[int], None],
        beside: int | None = None,
    ) -> int | None:
        """The process's id. If it cannot be started, its error stream is told why and it counts as having exited."""
        try:
            child = spawn(self._plan, container, argv, streams, beside)
        except (OSError, ValueError) as error:
            message, code = explain(container, argv[0], error)
            with suppress(OSError):
                os.write(streams.stderr, message[: select.PIPE_BUF])
            on_exit(code)
            return None
        self._children[child.pid] = child, on_exit
        return child.pid

    def _on_command(self, running: _Running, caller: socket.socket) -> None:
        def answer(code: int) -> None:
            with caller, suppress(OSError):
                caller.send(bytes([code]))

        self._selector.unregister(caller)
        argv, streams = rsh.receive(caller)
        if len(streams) == len(Streams()) and running in self._running and not self._ending:
            self._spawn(running.container, argv, Streams(*streams), answer, running.pid)
        else:
            caller.close()
        for descriptor in streams:
            os.close(descriptor)

    def _probe(self, running: _Running) -> None:
        health, probe = running.health, running.health.probe
        if probe is None or time.monotonic() < health.due:
            return
        if health.pid is not None:
            # The id is still the probe's: it is our child, and has not been reaped.
            with suppress(OSError):
                os.killpg(health.pid, signal.SIGKILL)
            health.due = math.inf
            return
        container = running.container if probe.in_container else replace(running.container, mounts=[], folder="/")
        health.due = time.monotonic() + probe.timeout
        health.pid = self._spawn(container, probe.argv, Streams(), partial(self._probed, running), running.pid)

    def _probed(self, running: _Running, code: int) -> None:
        if self._ending or running not in self._running:
            return
        name, health = running.container.name, running.health
        health.record(passed=code == 0)
        if health.ready != self._report.runs[name].ready:
            self._report.runs[name].ready, self._changed = health.ready, True
        if health.has_failed_to_start:
            self._stop("StartupProbeFailed", self._plan.grace, f"container {name} did not pass its startupProbe")

    def _reap(self) -> bool:
        """Collect the children that have ended. Returns whether any are left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid in self._children:
                child, on_exit = self._children.pop(pid)
                code = child.returncode = os.waitstatus_to_exitcode(status)
                on_exit(code if code >= 0 else 128 - code)

    def _exited(self, container: Container, code: int) -> None:
        self._heed_shutdown()  # A shutdown signals every process at once, so the job may be quicker than we are.
        run = self._report.runs[container.name]
        run.finished, run.exit_code = time.time(), code
        run.out_of_memory = code != 0 and container.cgroup.ran_out_of_memory()
        # A sidecar is not started again. Its pod goes on without it, unless it was needed for the others to start.
        if container.stage == "sidecar" and any(r.container is container and r.holds_back for r in self._running):
            self._stop("StartupProbeFailed", self._plan.grace, f"sidecar {container.name} exited before it was up")
        run.ready |= code == 0 or container.stage == "sidecar"
        self._running = [running for running in self._running if running.container is not container]
        self._changed = True
        failed = code != 0 and container.stage != "sidecar"
        has_work = self._waiting or any(running.container.stage == "main" for running in self._running)
        if not self._ending and (failed or not has_work):
            grace = self._plan.grace if self._running else min(self._plan.grace, LEFTOVER_GRACE)
            self._kill_at = time.monotonic() + grace

    def _stop(self, reason: str, grace: float, message: str = "") -> None:
        self._reap()
        if not self._ending:
            self._report.reason, self._report.message, self._changed = reason, message, True
            if self._typist:  # A shell ignores SIGTERM, so nothing else would warn whoever is at it.
                with suppress(OSError):
                    self._typist.send(b"%d" % grace)
        self._deadline = self._terminal_by = math.inf
        self._kill_at = min(self._kill_at, time.monotonic() + grace)

    def _sweep(self) -> None:
        """SIGTERM for each process that nobody else will pass it on to; SIGKILL for all once the grace is over.

        A launcher tells its own workers, and a data loader's workers must live until the checkpoint is saved. A
        shell passes nothing on, so its children are told with it. Orphans become ours, and are told when they do.
        """
        tree = Tree()
        ours = tree.children[os.getpid()]
        unwarned = [process for process in ours if process.identity not in self._warned]
        for process in tree.walk(unwarned, through=lambda process: process.name in SHELLS):
            self._warned.add(process.identity)
            process.send(signal.SIGTERM)
        if time.monotonic() >= self._kill_at:
            for process in tree.walk(ours):
                process.send(signal.SIGKILL)
        if time.monotonic() >= self._kill_at + KILL_PATIENCE:
            self._report.survivors = [process.identity for process in tree.walk(ours)]

    def _publish(self) -> None:
        with suppress(OSError):  # A full disk. The report is still marked as changed, and so is tried again.
            self._report.save(self._plan.folder)
            self._changed = False
        for server in self._servers:
            with suppress(OSError):
                server.send(b"!")

    def _finish(self) -> None:
        for pipe in list(self._outputs):
            while self._on_output(pipe):
                pass
        for claim in self._claims:
            os.close(claim)
        cgroups.remove(self._report.cgroups)
        self._report.done = self._changed = True
        self._publish()
        while self._changed:
            time.sleep(1)
            self._publish()
