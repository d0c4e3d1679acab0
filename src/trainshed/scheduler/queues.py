"""ClusterQueues, LocalQueues and the trees that they form.

A queue that is named but has no object is kept all the same, with `exists` false, so that events can come in any
order and running workloads outlive their queue.
"""

import heapq
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from trainshed.scheduler.history import History
from trainshed.scheduler.lines import Line, Shape
from trainshed.scheduler.quota import NO_SHARE, Account, Share
from trainshed.scheduler.reasons import QueueInactive
from trainshed.scheduler.specs import Cell, ClusterQueueSpec, LocalQueueSpec, WorkloadSpec
from trainshed.scheduler.workloads import Phase, Rank, Workload

NOBODY, ANYBODY = -(2**63), 2**63
"""Bounds for a *reach*: the priority that a workload's victims must be below."""

Exposure = tuple[bool, float, bool, bool, Rank]


def exposure(share: Share, victim: Workload, *, own: bool = False) -> Exposure:
    """The order of victims in one cohort under fair sharing. `own` is for those in the preemptor's queue."""
    return not share[0], -share[1], victim.phase is not Phase.PROMISED, own, victim.victim_rank()


class ByPriority:
    """Usage, split by the priority of the workloads that hold it."""

    def __init__(self) -> None:
        self.cells: dict[Cell, dict[int, int]] = {}

    def add(self, cell: Cell, priority: int, amount: int) -> None:
        amounts = self.cells.setdefault(cell, {})
        if total := amounts.get(priority, 0) + amount:
            amounts[priority] = total
        else:
            amounts.pop(priority, None)

    def below(self, cell: Cell, reach: int) -> int:
        if reach == NOBODY or cell not in self.cells:
            return 0
        return sum(amount for priority, amount in self.cells[cell].items() if priority < reach)

    def entries(self) -> list[tuple[Cell, int, int]]:
        return [(cell, *entry) for cell, amounts in self.cells.items() for entry in amounts.items()]


class LocalQueue:
    def __init__(self, namespace: str, name: str) -> None:
        self.key = (namespace, name)
        self.spec = LocalQueueSpec(namespace, name, cluster_queue="")
        self.queue: ClusterQueue | None = None
        """None if the LocalQueue does not exist."""
        self.workloads: dict[Workload, None] = {}
        self.pending = 0
        self.admitted = 0
        self.usage: Counter[Cell] = Counter()
        self.history = History()


class ClusterQueue(Account):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.spec = ClusterQueueSpec(name)
        self.exists = False
        self.inactive: QueueInactive | None = None
        self.tree = Tree(self)
        self.locals: dict[LocalQueue, None] = {}
        self.line = Line()
        self.holders: dict[Workload, None] = {}
        """Promised, running and evicting."""
        self.promised: dict[Workload, None] = {}
        self.evicting: dict[Workload, None] = {}
        self.running: list[Workload] = []
        """In the order in which they would be preempted."""
        self.by_priority = ByPriority()
        """Of the planned book."""
        self.jobs_by_user: Counter[str] = Counter()
        self.gpus_by_user: Counter[str] = Counter()
        self.all_topology = False
        """Every flavor has a topology, so a pod set need not ask for one."""
        self.pooled = False
        """It lists a pool's flavor."""

    def preempts_from(self, spec: WorkloadSpec) -> int:
        delay = self.spec.limits.preemption_delay
        return spec.created + delay if delay else 0

    def holds_below(self, reach: int) -> bool:
        """Whether a workload that runs or is promised here has a priority below this."""
        return any(holder.spec.priority < reach for holder in (*self.running[:1], *self.promised))

    def first_say(self) -> Rank | None:
        """A gang that is stopping will be in line again, and those behind it may not preempt meanwhile."""
        return min(w.rank for w in self.evicting) if self.evicting and not self.line.rebalances else None

    def blocking_promise(self, workload: Workload) -> Workload | None:
        """A preemptor that keeps its place at the head, as in Kueue. Placed gangs in a best-effort queue do not."""
        ahead = (w for w in self.promised if w.rank < workload.rank and (self.line.strict or not w.spec.placed))
        return next(ahead, None) if self.promised else None


class _Borrower(NamedTuple):
    """A queue as it was when its tree indexed it."""

    cohort: Account
    place: Exposure
    first_running: Rank | None
    usage: list[tuple[Cell, int, int]]
    over: list[Cell]


class Tree:
    """The queues that lend to each other."""

    def __init__(self, root: Account) -> None:
        self.root = root
        self.ready: dict[ClusterQueue, None] = {}
        """Queues that may have a head to try."""
        self.parked: dict[Shape, None] = {}
        self.promised: dict[Workload, None] = {}
        self.evicting: dict[Workload, None] = {}
        self.idle_cycles = 0
        self.stale: dict[ClusterQueue, None] = {}
        """Queues whose usage has changed since `index_borrowers`."""
        self.borrowed = ByPriority()
        """All the usage of the queues that borrow: no preemption across queues can free more."""
        self.lowest_priority = ANYBODY
        """In that usage."""
        self.shares: dict[ClusterQueue, Share] = {}
        """Of the queues that borrow."""
        self.by_share: dict[Account, list[tuple[Exposure, ClusterQueue]]] = {}
        """Those queues by cohort, each with the earliest place that a victim of it could have."""
        self.highest_share = NO_SHARE
        self._borrowers: list[tuple[Rank, ClusterQueue]] = []
        self._borrowers_of: Counter[Cell] = Counter()
        self._indexed: dict[ClusterQueue, _Borrower] = {}

    def index_borrowers(self) -> None:
        """Catch up with the planned book, which must hold no what-if."""
        if not self.stale:
            return
        # A workload that has moved from one to another would otherwise be in the index twice.
        for queue in filter(self._indexed.__contains__, self.stale):
            self._unindex(queue)
        for queue in self.stale:
            if queue.parent and not queue.inactive and queue.borrowing:
                self._index(queue, queue.parent)
        self.stale.clear()
        self.lowest_priority = min((min(held) for held in self.borrowed.cells.values() if held), default=ANYBODY)
        self.highest_share = max((self.shares[each[0][1]] for each in self.by_share.values() if each), default=NO_SHARE)

    def _index(self, queue: ClusterQueue, cohort: Account) -> None:
        self.shares[queue] = share = queue.share()
        first = min(queue.promised, key=Workload.victim_rank) if queue.promised else queue.running[0]
        self._indexed[queue] = entry = _Borrower(
            cohort,
            exposure(share, first),
            queue.running[0].victim_rank() if queue.running else None,
            queue.by_priority.entries(),
            [cell for cell in queue.used if queue.unused(cell) < 0],
        )
        insort(self.by_share.setdefault(cohort, []), (entry.place, queue))
        if entry.first_running:
            insort(self._borrowers, (entry.first_running, queue))
        self._count(entry, 1)

    def _unindex(self, queue: ClusterQueue) -> None:
        del self.shares[queue]
        entry = self._indexed.pop(queue)
        siblings = self.by_share[entry.cohort]
        del siblings[bisect_left(siblings, (entry.place,))]
        if entry.first_running:
            del self._borrowers[bisect_left(self._borrowers, (entry.first_running,))]
        self._count(entry, -1)

    def _count(self, entry: _Borrower, sign: int) -> None:
        for cell, priority, amount in entry.usage:
            self.borrowed.add(cell, priority, sign * amount)
        for cell in entry.over:
            self._borrowers_of[cell] += sign

    @property
    def lends_one_cell(self) -> bool:
        """If so, that cell alone decides every share."""
        return len(+self._borrowers_of) == 1

    def borrowing_workloads(self, reach: int, wanted: Callable[[ClusterQueue], bool]) -> Iterator[Workload]:
        """The running workloads of borrowing queues in victim order, each queue's for as long as it is `wanted`.

        A queue joins the merge only when its turn comes, so a search that ends early never sees the others.
        """
        merge: list[tuple[Rank, int, ClusterQueue]] = []
        borrowers = iter(self._borrowers)
        joining = next(borrowers, None)
        while joining or merge:
            if joining and (not merge or joining[0] < merge[0][0]):
                (rank, queue), position = joining, 0
                joining = next(borrowers, None)
            else:
                rank, position, queue = heapq.heappop(merge)
            if rank[0] >= reach:
                return
            if wanted(queue):
                yield queue.running[position]
                if position + 1 < len(queue.running):
                    heapq.heappush(merge, (queue.running[position + 1].victim_rank(), position + 1, queue))
