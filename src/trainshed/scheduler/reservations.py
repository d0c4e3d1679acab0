"""Room that is kept for a gang that has waited long, and who may use it in the meantime.

A reservation charges nothing and evicts nobody who was there first. It only stands in the way of the workloads behind
its gang. One of those may still start, as *backfill*, if it leaves the gang's room alone, if its time limit ends
before the gang could start, or if it is preemptible. The gang is promised its start for when the workloads that it
*awaits* have ended, and then evicts whatever backfill is in its way. It may start sooner, but not at any price.
"""

from collections.abc import Collection, Iterable, Sequence
from math import inf

from trainshed.scheduler.lines import Shape
from trainshed.scheduler.nodes import Node, Overlay, add
from trainshed.scheduler.placement import Ask, Seats
from trainshed.scheduler.preemptor import allows
from trainshed.scheduler.queues import ClusterQueue
from trainshed.scheduler.quota import Usage
from trainshed.scheduler.specs import WorkloadSpec
from trainshed.scheduler.workloads import Workload

NARROW = 16
"""Up to this many GPUs, a job is never too wide to be backfill."""
LONG_WAIT = 12 * 3600
TRIFLE, PER_SECOND_WAITED = 600, 0.07
"""The seconds of unsaved work that a gang may cost any one victim in order to start sooner than it was promised. That
grows with its wait only for victims that do not save, because the others will soon be cheap again."""


class Reservation:
    def __init__(
        self, workload: Workload, gpus: int, queue: ClusterQueue, usage: Usage, peers: Iterable[ClusterQueue]
    ) -> None:
        self.workload, self.queue, self.usage = workload, queue, usage
        self.asks: Sequence[Ask] = ()
        self.nodes: dict[Node, dict[str, int]] = {}
        """What its pods will take of each."""
        self.awaited: dict[Workload, float] = {}
        """Running workloads that it waits for, and when their time limits run out: at infinity, if they have none."""
        self.backfill: dict[Workload, None] = {}
        """Running workloads that started ahead of it because it can evict them."""
        self.held: dict[Shape, None] = {}
        """Those that it has kept from starting."""
        self._gpus = gpus
        self._lenders = [peer for peer in peers if any(peer.quota.get(cell) for cell in usage)]

    @property
    def starts_by(self) -> float:
        return max(self.awaited.values(), default=0)

    def is_ahead_of(self, workload: Workload, queue: ClusterQueue) -> bool:
        """A strict line keeps its own order."""
        if queue is self.queue:
            return not queue.line.strict and queue.line.order(self.workload) < queue.line.order(workload)
        return self.workload.rank < workload.rank

    def yields_to(self, queue: ClusterQueue, usage: Usage) -> bool:
        """Whether another queue is only taking up its own guarantee, which a borrower may not keep it from."""
        return queue is not self.queue and not self._borrows(queue, usage)

    def loses_quota_to(self, queue: ClusterQueue, usage: Usage) -> bool:
        before = {cell: self.queue.available(cell) for cell in usage if cell in self.usage}
        queue.charge(usage, 1)
        loses = any(self.queue.available(cell) < min(had, self.usage[cell]) for cell, had in before.items())
        queue.charge(usage, -1)
        return loses

    def loses_nodes_to(self, asks: Sequence[Ask], seats: Seats) -> bool:
        if all(self.nodes.keys().isdisjoint(nodes) for nodes in seats.values()):
            return False
        shared = ((node, amounts) for node, amounts in taken(asks, seats).items() if node in self.nodes)
        return any(
            node.free.get(resource, 0) - amount < self.nodes[node][resource]
            for node, amounts in shared
            for resource, amount in amounts.items()
            if resource in self.nodes[node]
        )

    def outlasts(self, workload: Workload, now: int) -> bool:
        left = workload.time_left()
        return left is not None and now + left <= self.starts_by < inf

    def evictable(self, now: int) -> Collection[Workload]:
        """The backfill that it may evict now."""
        if not self.awaited:
            return self.backfill
        saved = now - TRIFLE
        started = saved - PER_SECOND_WAITED * (now - self.workload.waiting_since)
        return {w: None for w in self.backfill if (w.saved_at >= saved if w.saved_at else w.admission.at >= started)}

    def is_too_wide(self, gpus: int, now: int) -> bool:
        """To be let in as preemptible. A wide job loses much, and a gang that has waited long will let it age."""
        return gpus > NARROW and (4 * gpus > self._gpus or now > self.workload.waiting_since + LONG_WAIT)

    def could_evict(self, spec: WorkloadSpec, queue: ClusterQueue, usage: Usage) -> bool:
        """Whether a workload is preemptible already, as it would be with `usage` more charged to its queue."""
        return self._outranks(spec, queue) or (self._could_reclaim(spec, queue) and self._borrows(queue, usage))

    def _outranks(self, spec: WorkloadSpec, queue: ClusterQueue) -> bool:
        policy, protected = queue.spec.preemption, queue.spec.limits.min_run_time
        return queue is self.queue and not protected and allows(policy.within_queue, self.workload.spec, spec)

    def _could_reclaim(self, spec: WorkloadSpec, queue: ClusterQueue) -> bool:
        """Whenever that queue borrows."""
        gang = self.workload.spec
        return (
            queue.tree is self.queue.tree
            and not queue.spec.limits.min_run_time
            and allows(self.queue.spec.preemption.reclaim, gang, spec)
            and any(queue.ceiling(cell) > queue.quota.get(cell, 0) for cell in self.usage)
            and any(q is not queue and allows(q.spec.preemption.reclaim, gang, spec) for q in self._lenders)
        )

    def note_start(self, workload: Workload) -> None:
        queue = workload.queue
        narrow = not self.is_too_wide(workload.gpus, workload.admission.at)
        if narrow and self.is_ahead_of(workload, queue) and self.could_evict(workload.spec, queue, {}):
            self.backfill[workload] = None

    def note_edits(self) -> None:
        """Queues have changed, and may now protect what they did not."""
        self.backfill = {
            w: None for w in self.backfill if self._outranks(w.spec, w.queue) or self._could_reclaim(w.spec, w.queue)
        }

    def note_stop(self, workload: Workload) -> None:
        self.backfill.pop(workload, None)
        if self.awaited.pop(workload, None) and not self.awaited:
            # Should it not start now, others have taken its room, and it has to look for more.
            self.workload.reserve_at = self.workload.waiting_since

    def _borrows(self, queue: ClusterQueue, usage: Usage) -> bool:
        """What the gang is short of. In its own queue, the guarantee goes to the gang first."""
        if queue.tree is not self.queue.tree:
            return False
        if queue is self.queue:
            return any(need + usage.get(cell, 0) > queue.unused(cell) for cell, need in self.usage.items())
        queue.charge(usage, 1)
        borrows = all(account.over(self.usage) for account in queue.below(self.queue))
        queue.charge(usage, -1)
        return borrows


def taken(asks: Iterable[Ask], seats: Seats) -> dict[Node, dict[str, int]]:
    """What a gang's pods would take of each node."""
    amounts: dict[Node, dict[str, int]] = {}
    for ask in asks:
        for node in seats[ask.index]:
            add(amounts.setdefault(node, {}), dict(ask.request), 1)
    return amounts


def left_by(reservations: Iterable[Reservation]) -> Overlay:
    """What is free on the reserved nodes beyond what is reserved."""
    left: dict[Node, dict[str, int]] = {}
    for reservation in reservations:
        for node, amounts in reservation.nodes.items():
            add(left.setdefault(node, dict(node.free)), amounts, -1)
    return left
