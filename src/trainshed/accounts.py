"""The machine's Unix accounts. Only the standard library is used, because supervisors import this."""

import grp
import os
import pwd
import time
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

FRESH_FOR = 5
"""Seconds for which an answer is kept. A lookup may go to LDAP, and a list needs one for each object."""


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: dict[int, str]
    home: str
    shell: str

    def become(self) -> None:
        """Give up root's rights for this account's, for good."""
        os.setgroups(list(self.groups))
        os.setresgid(self.gid, self.gid, self.gid)
        os.setresuid(self.uid, self.uid, self.uid)


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # Containers often run under a uid that has no entry.
        return str(uid)


def find(name: str) -> Account | None:
    return _find(name, time.monotonic() // FRESH_FOR)


@lru_cache(maxsize=1024)
def _find(name: str, period: float) -> Account | None:
    try:
        entry = pwd.getpwnam(name)
    except KeyError, ValueError:
        return None
    groups = {gid: str(gid) for gid in os.getgrouplist(name, entry.pw_gid)}
    for gid in groups:
        with suppress(KeyError):
            groups[gid] = grp.getgrgid(gid).gr_name
    return Account(name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir, entry.pw_shell)
