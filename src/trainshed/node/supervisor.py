"""The process that stands for one pod: it starts the containers, keeps their output and sees every descendant out.

It outlives the server. All that a later server needs is in the pod's folder: the report, and a socket that accepts
connections for exactly as long as the supervisor lives. So the server never has to trust a process id.

Over that socket the server sends a line with a grace period to stop the pod, and gets a byte when the report changes.
"""

import math
import os
import selectors
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from trainshed.node.logfile import LogWriter, log_folder
from trainshed.node.plan import Container, Plan, Report, Run
from trainshed.node.processes import Process, Tree, adopt_orphans

LEFTOVER_GRACE = 2.0
"""Seconds between SIGTERM and SIGKILL for what a pod leaves behind when it ends by itself."""
SWEEP_INTERVAL = 0.05
SHELLS = frozenset({"sh", "ash", "dash", "bash", "ksh", "zsh"})


class Supervisor:
    def __init__(self, plan: Plan, listener: socket.socket, claims: list[int]) -> None:
        self._plan, self._listener, self._claims = plan, listener, claims
        self._report = Report()
        self._waiting = deque(plan.containers)
        self._running: dict[int, tuple[Container, subprocess.Popen[bytes]]] = {}
        self._selector = selectors.DefaultSelector()
        self._outputs: dict[int, LogWriter] = {}
        self._servers: list[socket.socket] = []
        self._deadline = time.monotonic() + (plan.deadline or math.inf)
        self._kill_at = math.inf
        self._warned: set[str] = set()
        self._changed = False

    def run(self) -> None:
        adopt_orphans()
        self._listen()
        # The report must exist before any process does: its absence tells a later server that nothing ever ran.
        self._report.save(self._plan.folder)
        while True:
            self._reap()
            if time.monotonic() >= self._deadline:
                self._stop("DeadlineExceeded", self._plan.grace)
            self._start_next()
            if self._ending:
                if not self._reap():
                    break
                self._sweep()
            if self._changed:
                self._publish()
            timeout = SWEEP_INTERVAL if self._ending else min(self._deadline - time.monotonic(), 3600)
            for key, _ in self._selector.select(timeout):
                key.data()
        self._finish()

    @property
    def _ending(self) -> bool:
        return self._kill_at < math.inf

    def _listen(self) -> None:
        readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
        for signum in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(signum, lambda *_: None)
        self._watch(readable, partial(self._on_signal, readable))
        self._watch(self._listener, self._on_connection)

    def _watch(self, source: int | socket.socket, handler: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, handler)

    def _on_signal(self, pipe: int) -> None:
        # The machine is shutting down. A job that saves and exits 0 now has not finished.
        if signal.SIGTERM in os.read(pipe, 1024):
            self._stop("Terminated", self._plan.grace)

    def _on_connection(self) -> None:
        server, _ = self._listener.accept()
        server.setblocking(False)
        self._servers.append(server)
        self._watch(server, partial(self._on_order, server))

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

    def _start_next(self) -> None:
        while self._waiting and not self._ending and not self._runs("init"):
            self._start(self._waiting.popleft())

    def _runs(self, stage: str) -> bool:
        return any(container.stage == stage for container, _ in self._running.values())

    def _start(self, container: Container) -> None:
        run = self._report.runs[container.name] = Run(started=time.time())
        self._changed = True
        log = LogWriter(log_folder(self._plan.folder, container.name))
        readable, writable = os.pipe()
        os.set_blocking(readable, False)
        self._outputs[readable] = log
        self._watch(readable, partial(self._on_output, readable))
        try:
            child = subprocess.Popen(
                container.argv,
                cwd=container.folder,
                env=container.environment,
                umask=self._plan.umask,
                stdin=subprocess.DEVNULL,
                stdout=writable,
                stderr=writable,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            log.write(os.fsencode(f"trainshed: {_start_failure(container, error)}\n"))
            self._exited(container, 127 if isinstance(error, FileNotFoundError) else 126)
        else:
            self._running[child.pid] = container, child
            run.identity = process.identity if (process := Process.of(child.pid)) else ""
        finally:
            os.close(writable)

    def _reap(self) -> bool:
        """Collect the children that have ended. Returns whether any are left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid in self._running:
                container, child = self._running.pop(pid)
                code = child.returncode = os.waitstatus_to_exitcode(status)
                self._exited(container, code if code >= 0 else 128 - code)

    def _exited(self, container: Container, code: int) -> None:
        run = self._report.runs[container.name]
        run.finished, run.exit_code = time.time(), code
        self._changed = True
        failed = code != 0 and container.stage != "sidecar"
        if not self._ending and (failed or not (self._waiting or self._runs("main"))):
            grace = self._plan.grace if self._running else min(self._plan.grace, LEFTOVER_GRACE)
            self._kill_at = time.monotonic() + grace

    def _stop(self, reason: str, grace: float) -> None:
        self._reap()
        if not self._ending:
            self._report.reason, self._changed = reason, True
        self._deadline = math.inf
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
        self._report.done = self._changed = True
        self._publish()
        while self._changed:
            time.sleep(1)
            self._publish()


def _start_failure(container: Container, error: OSError | ValueError) -> str:
    program = container.argv[0]
    if not isinstance(error, OSError):
        return f"cannot run {program}: {error}"
    if error.filename == container.folder:
        return f"cannot enter the working folder {container.folder}: {error.strerror}"
    if isinstance(error, FileNotFoundError) and "/" not in program:
        return f"{program}: command not found on the job's PATH ({container.environment.get('PATH', '')})"
    return f"cannot run {program}: {error.strerror}"
