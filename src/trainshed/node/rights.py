"""How a process of a root server takes on a user's rights, between fork and exec."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from trainshed.accounts import Account
from trainshed.node.libc import check, libc

_PR_SET_KEEPCAPS, _PR_SET_NO_NEW_PRIVS = 8, 38
_CAP_SYS_ADMIN = 1 << 21
_CAPABILITIES_V3 = 0x20080522


@contextmanager
def mounting_as(account: Account) -> Iterator[None]:
    """Become the user, but keep the right to mount until the block ends. Paths are looked up with the user's rights."""
    confine()
    _check(libc.prctl(_PR_SET_KEEPCAPS, 1, 0, 0, 0))
    account.become()
    _hold(_CAP_SYS_ADMIN)
    try:
        yield
    finally:
        _hold(0)


def confine() -> None:
    """For a process that is about to see files which its user has put in place.

    A volume over /etc/passwd would make `su` their tool, and one over Python's library would be imported here.
    """
    _check(libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    sys.meta_path.clear()


def _hold(capabilities: int) -> None:
    header = (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0)
    effective_and_permitted = (ctypes.c_uint32 * 6)(capabilities, capabilities)
    _check(libc.capset(header, effective_and_permitted))


def _check(result: int) -> None:
    check(result, "changing the process's rights")
