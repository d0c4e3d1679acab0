"""`trainshed-rsh HOST COMMAND...`: what mpirun uses in place of ssh to run a command in another pod of its attempt.

The pod's supervisor listens on a socket of its own for this. It is sent the command with the caller's three
streams, and answers with one byte, the exit code.
"""

import getopt
import os
import socket
import sys
import time
from typing import NoReturn

from trainshed.node.doors import knock

PATIENCE = 60
"""Seconds to wait for a pod that has yet to start, where the launcher does not depend on the workers."""

_LONGEST_COMMAND = 1 << 17
_SSH_OPTIONS = "46AaCnqTtvXxYc:F:i:l:o:p:"
_FAILED = 255


def receive(caller: socket.socket) -> tuple[list[str], list[int]]:
    """The command and its streams, which are the receiver's to close. A caller that has gone sends none."""
    command, descriptors, _, _ = socket.recv_fds(caller, _LONGEST_COMMAND, 3)
    return ["/bin/sh", "-c", os.fsdecode(command)], descriptors


def main() -> NoReturn:
    """The first two arguments come from the script on PATH: how the attempt's doors are named, and the job."""
    doors, job, *words = sys.argv[1:]
    try:
        # Manifests pass options that were meant for ssh.
        destination, *command = getopt.getopt(words, _SSH_OPTIONS)[1]
    except getopt.GetoptError, ValueError:
        command = []
    if not command:
        _fail("usage: trainshed-rsh HOST COMMAND...")
    host = destination.rpartition("@")[2].partition(".")[0]
    if not host.startswith(f"{job}-") or "/" in host:
        _fail(f"{destination} is not a pod of job {job}; /etc/mpi/hostfile lists them")
    connection = _connect(doors + host, host)
    socket.send_fds(connection, [os.fsencode(" ".join(command))], [0, 1, 2])
    if not (code := connection.recv(1)):
        _fail(f"pod {host} has ended")
    sys.exit(code[0])


def _connect(door: str, host: str) -> socket.socket:
    deadline = time.monotonic() + PATIENCE
    while (connection := knock(door)) is None:
        if time.monotonic() > deadline:
            _fail(f"no pod named {host} is running; /etc/mpi/hostfile lists the job's")
        time.sleep(0.05)
    return connection


def _fail(message: str) -> NoReturn:
    print(f"trainshed-rsh: {message}", file=sys.stderr)
    sys.exit(_FAILED)
