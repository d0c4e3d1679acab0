"""Linux's calls that Python lacks. Some are in `os`, but not in conda's builds, which aim at an old C library."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)

# The same on every architecture that has GPUs. The C library itself has named them only since 2022.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_MFD_CLOEXEC = 1


def check(result: int, action: str) -> int:
    if result < 0:
        raise OSError(code := ctypes.get_errno(), f"{action}: {os.strerror(code)}")
    return result


def memfd_create(name: str) -> int:
    return check(libc.memfd_create(name.encode(), _MFD_CLOEXEC), "making a file in memory")


def pidfd_open(pid: int) -> int:
    return check(libc.syscall(_PIDFD_OPEN, pid, 0), f"finding process {pid}")


def pidfd_send_signal(pidfd: int, signum: int) -> None:
    check(libc.syscall(_PIDFD_SEND_SIGNAL, pidfd, signum, None, 0), "signalling a process")
