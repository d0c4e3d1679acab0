"""The one place where a process of a pod is started: a container's own, a probe's, or one that mpirun asks for."""

import os
import subprocess
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from trainshed.node import mounts
from trainshed.node.plan import Container, Plan

CANNOT_RUN, NOT_FOUND = 126, 127


class Streams(NamedTuple):
    stdin: int = subprocess.DEVNULL
    stdout: int = subprocess.DEVNULL
    stderr: int = subprocess.DEVNULL


def spawn(
    plan: Plan, container: Container, argv: Sequence[str], streams: Streams, beside: int | None = None
) -> subprocess.Popen[bytes]:
    """`beside` is the container's own process, if the new one is to join it."""
    # With nothing to prepare, Popen has a faster way to start a process.
    prepare = partial(_prepare, plan, container, beside) if container.mounts else None
    return subprocess.Popen(
        argv,
        cwd=None if prepare else container.folder,
        env=container.environment,
        umask=plan.umask,
        stdin=streams.stdin,
        stdout=streams.stdout,
        stderr=streams.stderr,
        start_new_session=True,
        preexec_fn=prepare,
    )


def _prepare(plan: Plan, container: Container, beside: int | None) -> None:
    """Runs between fork and exec. Popen would keep nothing of an exception, so a failure goes to the log from here."""
    try:
        if beside is None:
            mounts.isolate()
            mounts.build(container.mounts, plan.scratch / "stand-ins" / container.name)
        else:
            mounts.join(beside)
        if container.makes_folder:
            os.makedirs(container.folder, exist_ok=True)
        os.chdir(container.folder)
    except OSError as error:
        os.write(2, os.fsencode(f"trainshed: cannot set up the container's folders: {error}\n"))
        os._exit(CANNOT_RUN)


def explain(container: Container, program: str, error: OSError | ValueError) -> tuple[bytes, int]:
    """Why `spawn` failed: a line for the log, and the code that a shell would exit with."""
    if not isinstance(error, OSError):
        text = f"cannot run {program}: {error}"
    elif error.filename == container.folder:
        text = f"cannot enter the working folder {container.folder}: {error.strerror}"
    elif isinstance(error, FileNotFoundError) and "/" not in program:
        text = f"{program}: command not found on the job's PATH ({container.environment.get('PATH', '')})"
    else:
        text = f"cannot run {program}: {error.strerror}"
    return os.fsencode(f"trainshed: {text}\n"), NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN
