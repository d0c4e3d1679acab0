"""The one place where a process of a pod is started: a container's own, a probe's, or one that mpirun asks for."""

import fcntl
import os
import subprocess
import termios
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple, NoReturn

from trainshed.node import mounts, rights
from trainshed.node.plan import CannotStart, Container, Plan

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
    is_plain = not (plan.account or container.mounts or container.cgroup.settings or container.has_terminal)
    return subprocess.Popen(
        argv,
        cwd=container.folder if is_plain else None,
        env=container.environment,
        umask=plan.umask,
        stdin=streams.stdin,
        stdout=streams.stdout,
        stderr=streams.stderr,
        start_new_session=True,
        preexec_fn=None if is_plain else partial(_prepare, plan, container, beside),
    )


def _prepare(plan: Plan, container: Container, beside: int | None) -> None:
    """Runs between fork and exec. Popen would keep nothing of an exception, so a failure goes to the log from here."""
    try:
        container.cgroup.enter()
        if container.mounts:
            _enter_mounts(plan, container, beside)
        elif plan.account:
            plan.account.become()
        if container.has_terminal and beside is None:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        if container.makes_folder:
            os.makedirs(container.folder, exist_ok=True)
    except OSError as error:
        _give_up(os.fsencode(f"trainshed: cannot set up the container: {error}\n"), CANNOT_RUN)
    try:
        os.chdir(container.folder)
    except OSError as error:
        _give_up(*explain(container, container.argv[0], error))


def _enter_mounts(plan: Plan, container: Container, beside: int | None) -> None:
    if beside is None:
        mounts.isolate(may_map_user=plan.account is None)
        with rights.mounting_as(plan.account) if plan.account else nullcontext():
            mounts.build(container.mounts, plan.scratch / "stand-ins" / container.name)
    elif plan.account:
        rights.confine()
        mounts.join(beside, "mnt")
        plan.account.become()
    else:
        mounts.join(beside, "user", "mnt")


def _give_up(message: bytes, code: int) -> NoReturn:
    os.write(2, message)
    os._exit(code)


def lay_out(plan: Plan) -> str:
    """Make the plan's entries, as the job's user. Returns what went wrong, if anything did."""
    if plan.account is None or not plan.entries:
        return _make_entries(plan)
    readable, writable = os.pipe()
    if (child := os.fork()) == 0:
        try:
            plan.containers[0].cgroup.enter()
            plan.account.become()
            os.write(writable, os.fsencode(_make_entries(plan)))
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writable)
    with open(readable, errors="replace") as pipe:
        fault = pipe.read()
    return f"cannot make its files as {plan.account.name}" if os.waitpid(child, 0)[1] else fault


def _make_entries(plan: Plan) -> str:
    umask = os.umask(plan.umask)
    try:
        for path, entry in plan.entries.items():
            entry.make(path)
    except CannotStart as error:
        return str(error)
    except OSError as error:
        return f"cannot make {error.filename}: {error.strerror}"
    finally:
        os.umask(umask)
    return ""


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
