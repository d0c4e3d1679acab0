"""Finding and signalling a pod's processes through /proc."""

import os
import signal
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trainshed.node import cgroups
from trainshed.node.libc import check, libc, pidfd_open, pidfd_send_signal
from trainshed.node.plan import POD_MARK

BOOT_ID = Path("/proc/sys/kernel/random/boot_id").read_text().strip()

_PR_SET_CHILD_SUBREAPER = 36


class Process(NamedTuple):
    pid: int
    parent: int
    name: str
    identity: str

    @classmethod
    def of(cls, pid: int) -> Process | None:
        """None if it has ended."""
        try:
            head, _, tail = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")
        except OSError:
            return None
        fields = tail.split()
        # The first thread shows as a zombie once it has ended, even while others run on.
        if fields[0] == b"Z" and fields[17] == b"1":
            return None
        return cls(pid, int(fields[1]), os.fsdecode(head.partition(b"(")[2]), f"{BOOT_ID}/{pid}/{int(fields[19])}")

    @classmethod
    def identified(cls, identity: str) -> Process | None:
        process = cls.of(int(identity.split("/")[1]))
        return process if process and process.identity == identity else None

    def send(self, signum: signal.Signals) -> None:
        """Signal this process, and never one that has since been given its id."""
        with suppress(ProcessLookupError, PermissionError):
            handle = pidfd_open(self.pid)
            try:
                if Process.identified(self.identity):
                    pidfd_send_signal(handle, signum)
            finally:
                os.close(handle)


class Tree:
    """The machine's processes at one moment."""

    def __init__(self) -> None:
        self.all = [p for entry in os.listdir("/proc") if entry.isdigit() and (p := Process.of(int(entry)))]
        self.children: defaultdict[int, list[Process]] = defaultdict(list)
        for process in self.all:
            self.children[process.parent].append(process)

    def walk(self, roots: Iterable[Process], through: Callable[[Process], bool] = lambda _: True) -> Iterator[Process]:
        """The roots and their descendants, parents first."""
        for process in roots:
            yield process
            if through(process):
                yield from self.walk(self.children[process.pid], through)


def adopt_orphans() -> None:
    """From now on, a descendant whose parent ends becomes this process's child, however it has detached itself."""
    check(libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0), "becoming a subreaper")


def survivors(pod_uid: str, identities: set[str], its_cgroups: list[str]) -> list[Process]:
    """What is left of a pod whose supervisor is gone. With no cgroup, one that has cleared its variables can hide."""
    mark, members = f"{POD_MARK}={pod_uid}".encode(), cgroups.members(its_cgroups)

    def belongs(process: Process) -> bool:
        if process.pid in members or process.identity in identities:
            return True
        try:
            return mark in Path(f"/proc/{process.pid}/environ").read_bytes()
        except OSError:
            return False

    tree = Tree()
    return list(set(tree.walk(filter(belongs, tree.all))))
