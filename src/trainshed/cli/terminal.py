"""`run -it`: this terminal, joined to a job's.

The job's terminal is made here and handed to the pod's supervisor, so no keystroke passes through the server, and
the kernel hangs up on the job if this process dies.
"""

import os
import select
import signal
import socket
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

from trainshed.cli.attach import FINAL_STATES, INTERRUPTED, Story, conclude, versions
from trainshed.cli.client import RETRY_INTERVAL, EmbeddedClient, Json, Refusal
from trainshed.cli.printing import note
from trainshed.node import doors

STDIN, STDOUT = 0, 1


def interact(client: EmbeddedClient, name: str) -> NoReturn:
    """The job is of no use without this process, so whatever ends the one cancels the other."""
    for signum in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(signum, signal.default_int_handler)
    story, joined = Story(client, None), set()
    try:
        for job in versions(client, name):
            story.tell(job)
            if job["state"] not in FINAL_STATES and (pod := _pod(job)) and pod not in joined:
                joined.add(pod)
                _join(client, name, pod)
    except KeyboardInterrupt:
        # A terminal that closes may send more than one signal.
        for signum in (signal.SIGHUP, signal.SIGTERM):
            signal.signal(signum, signal.SIG_IGN)
        with suppress(Refusal, OSError):
            note(f"\n{client.order('cancel', name)['name']} is cancelled.")
        sys.exit(INTERRUPTED)
    conclude(client, job)


def _pod(job: Json) -> str | None:
    """The uid of the first rank's pod, while it waits for a terminal."""
    pods = job["attempts"][-1]["pods"] if job["attempts"] else ()
    return next((pod["uid"] for pod in pods if pod["rank"] == 0 and pod["phase"] == "Pending"), None)


def _join(client: EmbeddedClient, name: str, pod: str) -> None:
    while (supervisor := doors.knock(os.path.join(client.home, "pods", pod, doors.TERMINAL))) is None:
        if _pod(client.job(name)) != pod:
            return
        time.sleep(RETRY_INTERVAL)
    with supervisor, ExitStack() as stack:
        ours, theirs = os.openpty()
        stack.callback(os.close, ours)
        termios.tcsetattr(theirs, termios.TCSANOW, termios.tcgetattr(STDIN))
        stack.enter_context(_following_size(ours))
        with suppress(ConnectionError):  # The job was stopped meanwhile.
            socket.send_fds(supervisor, [b"!"], [theirs])
        os.close(theirs)
        stack.enter_context(_raw())
        with suppress(ConnectionError):
            _relay(ours, supervisor)


@contextmanager
def _following_size(terminal: int) -> Iterator[None]:
    def resize(*_: object) -> None:
        termios.tcsetwinsize(terminal, termios.tcgetwinsize(STDIN))

    before = signal.signal(signal.SIGWINCH, resize)
    resize()
    try:
        yield
    finally:
        signal.signal(signal.SIGWINCH, before)


@contextmanager
def _raw() -> Iterator[None]:
    """Every key goes to the job, Ctrl-C too, and so does what was typed ahead."""
    before = termios.tcgetattr(STDIN)
    tty.setraw(STDIN, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal is gone.
            termios.tcsetattr(STDIN, termios.TCSADRAIN, before)


def _relay(terminal: int, supervisor: socket.socket) -> None:
    """Until the pod ends. A long paste must not block us while the job is blocked on its echo."""
    os.set_blocking(terminal, False)
    typed = b""
    while True:
        sources = [terminal, supervisor.fileno(), *([] if typed else [STDIN])]
        readable, writable, _ = select.select(sources, [terminal] if typed else [], [])
        if terminal in readable:
            try:
                shown = os.read(terminal, 1 << 16)
            except OSError:  # No process has it open any more.
                while supervisor.recv(64):
                    pass
                return
            with _while_connected():
                while shown:
                    shown = shown[os.write(STDOUT, shown) :]
        elif supervisor.fileno() in readable:
            if not (grace := supervisor.recv(64)):
                return
            with _while_connected():
                os.write(STDOUT, b"\r\ntrainshed: this job is being stopped, and will be killed in %bs\r\n" % grace)
        if STDIN in readable:
            with _while_connected():
                if not (typed := os.read(STDIN, 1 << 16)):
                    raise EOFError
        if writable:
            with suppress(OSError):
                typed = typed[os.write(terminal, typed) :]


@contextmanager
def _while_connected() -> Iterator[None]:
    try:
        yield
    except OSError, EOFError:
        raise KeyboardInterrupt from None
