"""`trainshed serve`, forked from a process that has done its imports, which are most of what a start costs."""

import multiprocessing
import os

from trainshed.cli import trainshed
from trainshed.server import shelving

KEPT_AT_HAND = 10
"""So few that jobs are being shelved all the time."""

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["pytest", "trainshed.server.embedded", "trainshed.cli.serve"])


def serve(shed, *options):
    """Returns the process, once it is ready."""
    ours, theirs = _forks.Pipe(duplex=False)
    server = _forks.Process(target=_serve, args=(shed.env, shed.server_log, theirs, options), daemon=True)
    with ours:
        with theirs:
            server.start()
        with open(ours.fileno(), closefd=False) as output:
            assert "ready" in output.readline(), shed.logged()
    return server


def _serve(environment, log, output, options):
    os.environ.update(environment)
    os.dup2(output.fileno(), 1)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    shelving.KEPT_AT_HAND = KEPT_AT_HAND
    trainshed(["serve", *map(str, options)])
