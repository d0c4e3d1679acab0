"""Starts supervisors. It is a small process of its own, because forking it takes a millisecond and starting Python
takes thirty. It ends with the server.
"""

import gc
import os
import pickle
import signal
import socket
import subprocess
import traceback

from trainshed.node.libc import memfd_create
from trainshed.node.plan import Plan, bare_environment, bare_program
from trainshed.node.supervisor import Supervisor

MOST_DESCRIPTORS = 253
"""What Linux passes in one message."""


class Launcher:
    """The server's end."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                bare_program("launcher"),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=bare_environment(),
                start_new_session=True,
            )

    def launch(self, plan: Plan, listener: socket.socket, claims: list[socket.socket]) -> None:
        """Hand over the pod's socket and its claims on GPUs. From here on, they stay open until the pod ends."""
        if self._process.poll() is not None:
            self._channel.close()
            self._start()
        with open(memfd_create("plan"), "w+b") as file:
            pickle.dump(plan, file)
            file.seek(0)
            socket.send_fds(self._channel, [b"!"], [file.fileno(), *(held.fileno() for held in (listener, *claims))])

    def close(self) -> None:
        self._channel.close()
        self._process.wait()


def main() -> None:
    # Jobs would inherit what the server's own starter ignored, such as SIGINT under a shell's `&`.
    for signum in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(signum, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    channel = socket.socket(fileno=0)
    gc.freeze()  # A collection would make a supervisor copy the pages that it shares with us.
    while descriptors := socket.recv_fds(channel, 1, MOST_DESCRIPTORS)[1]:
        if os.fork() == 0:
            _supervise(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _supervise(plan_file: int, listener: int, *claims: int) -> None:
    try:
        os.setsid()
        with open(plan_file, "rb") as file:
            plan: Plan = pickle.load(file)
        # Let go of the server's channel and terminal: whoever waits for those to close must not wait for a job.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(plan.folder / "supervisor.err", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
        Supervisor(plan, socket.socket(fileno=listener), list(claims)).run()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
