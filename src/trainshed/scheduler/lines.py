"""The workloads that wait in one ClusterQueue, grouped so that one failure speaks for all that are alike."""

from bisect import bisect_left, insort
from collections.abc import Hashable
from operator import attrgetter
from typing import Any

from trainshed.scheduler.reasons import Wait
from trainshed.scheduler.specs import Cell, UsageDecay, WorkloadSpec
from trainshed.scheduler.workloads import Rank, Workload
lazy from trainshed.scheduler.flavors import Demand, Resume
lazy from trainshed.scheduler.queues import ClusterQueue

Order = tuple[tuple[Any, ...], Rank]
"""Whatever the line puts before rank, which begins with a number; and rank."""

_RANK = attrgetter("rank")


class Shape:
    """Workloads of one LocalQueue and priority with the same pod sets. If the first cannot start, none can."""

    __slots__ = (
        "behind",
        "demand",
        "key",
        "lacks",
        "listed",
        "members",
        "parked",
        "queue",
        "rank",
        "resume",
        "searched",
        "short",
        "standing",
        "tries",
        "wait",
    )

    rank: Rank
    """That of its first member."""

    def __init__(self, key: Hashable, queue: ClusterQueue, demand: Demand) -> None:
        self.key = key
        self.queue = queue
        self.demand = demand
        self.members: list[Workload] = []
        self.parked = False
        """Set aside until something changes."""
        self.listed = False
        self.standing = False
        """The head of a StrictFIFO queue that takes part in its tree's cycles although it is parked."""
        self.wait: Wait | None = None
        self.lacks: set[Wait] = set()
        """All that stopped it in one flavor or at one count, where `wait` is only what it is told."""
        self.short: set[Cell] = set()
        self.searched = False
        """Whether it was allowed to look for victims."""
        self.behind: Workload | None = None
        """Who keeps it from quota that is free."""
        self.resume: Resume | None = None
        self.tries = 0
        """Failed scans of the flavors in a row; negative after a scan that began in the middle."""


class Line:
    """In Kueue's order. The lines of pools, in `policies`, have others."""

    rebalances = False
    """Whether who may preempt whom depends on who else waits, and not on rank."""

    def __init__(self) -> None:
        self.changes = 0
        """Rises whenever a workload joins or leaves the line, or the queue's holders."""
        self.shapes: dict[Hashable, Shape] = {}
        self.demands: dict[bytes, Demand] = {}
        """Recent ones, by their pod sets. In a short line, a shape is gone before the next of its kind comes."""
        self.strict = False
        self.decay: UsageDecay | None = None
        """Set if past usage orders the line."""
        self.largest: dict[Cell, int] = {}
        """The most that any shape has asked of a cell in one slot."""
        self.scarce: set[Cell] = set()
        """The cells that any shape has been short of."""
        self._contenders: list[Shape] = []

    def add(self, shape: Shape, workload: Workload) -> None:
        self.changes += 1
        self._unlist(shape)
        if not shape.members:
            for cell, amount in (item for usages in shape.demand.usable for usage in usages for item in usage.items()):
                self.largest[cell] = max(amount, self.largest.get(cell, 0))
        self.shapes[shape.key] = workload.shape = shape
        insort(shape.members, workload, key=_RANK)
        self.refresh(shape)

    def remove(self, shape: Shape, workload: Workload) -> None:
        self.changes += 1
        self._unlist(shape)
        workload.shape = None
        del shape.members[bisect_left(shape.members, workload.rank, key=_RANK)]
        if shape.members:
            self.refresh(shape)
        else:
            del self.shapes[shape.key]

    def refresh(self, shape: Shape) -> None:
        """Call after parking or waking a shape. In a strict line it stays in the way, unless a cap stopped it."""
        if shape.parked and not (self.strict and shape.wait is not Wait.CAP):
            self._unlist(shape)
            shape.rank = shape.members[0].rank
        elif not shape.listed:
            shape.listed, shape.rank = True, shape.members[0].rank
            insort(self._contenders, shape, key=_RANK)

    def _unlist(self, shape: Shape) -> None:
        if shape.listed:
            shape.listed = False
            del self._contenders[bisect_left(self._contenders, shape.rank, key=_RANK)]

    def first(self) -> Shape | None:
        if not self._contenders:
            return None
        if self.decay:
            return min(self._contenders, key=lambda shape: self.order(shape.members[0]))
        return self._contenders[0]

    def likeness(self, spec: WorkloadSpec) -> Hashable:
        """What else must be equal for workloads to be of one shape."""
        return None

    def blocker(self, workload: Workload) -> Workload | None:
        """One that is set aside, and keeps this one from being tried."""
        return None

    def may_hold_up(self, shape: Shape) -> bool:
        """Whether the shape's members could keep others from being tried, for as long as they cannot start."""
        return self.strict

    def holds_up(self, stuck: Workload, other: Workload) -> bool:
        """Whether one such member keeps this workload, which is behind it, from being tried."""
        return True

    def may_displace(self, preemptor: WorkloadSpec, victim: Workload) -> bool:
        """Of two workloads of this queue, if its preemption policy allows it."""
        return True

    def over_cap(self, spec: WorkloadSpec, gpus: int) -> tuple[int, int] | None:
        """The cap of the workload's group and what the group holds, if that many GPUs more would pass it."""
        return None

    def past_usage(self, workload: Workload) -> float:
        local = workload.local
        return local.history.weighed(local.spec.weight, self.decay) if self.decay else 0

    def order(self, workload: Workload) -> Order:
        return (self.past_usage(workload),), workload.rank

    def count_ahead(self, workload: Workload) -> int:
        mine = self.past_usage(workload)
        count = 0
        for shape in self.shapes.values():
            theirs = self.past_usage(shape.members[0])
            if theirs <= mine:
                count += len(shape.members) if theirs < mine else bisect_left(shape.members, workload.rank, key=_RANK)
        return count
