"""What classic preemption and fair sharing have in common: who may be a victim at all."""

from collections.abc import Collection, Container, Iterator, Sequence
from itertools import takewhile
from typing import Protocol

from msgspec import Struct

from trainshed.scheduler.effects import Rule
from trainshed.scheduler.queues import ANYBODY, NOBODY, ClusterQueue
from trainshed.scheduler.quota import PRESENT, Account, Usage
from trainshed.scheduler.specs import Cell, Preempt, PreemptionPolicy, WorkloadSpec
from trainshed.scheduler.workloads import Phase, Workload


def reach(policy: Preempt, priority: int) -> int:
    """The priority that victims must be below."""
    match policy:
        case Preempt.NEVER:
            return NOBODY
        case Preempt.LOWER_PRIORITY:
            return priority
        case Preempt.LOWER_OR_NEWER_EQUAL_PRIORITY:
            return priority + 1
        case Preempt.ANY:
            return ANYBODY


def borrowing_reach(policy: PreemptionPolicy, priority: int) -> int:
    """The reach into other queues of a workload that will itself borrow, without fair sharing."""
    threshold = ANYBODY if policy.max_priority_threshold is None else policy.max_priority_threshold + 1
    return min(reach(policy.reclaim, priority), reach(policy.while_borrowing, priority), threshold)


def allows(policy: Preempt, preemptor: WorkloadSpec, victim: WorkloadSpec) -> bool:
    if policy is Preempt.LOWER_OR_NEWER_EQUAL_PRIORITY and victim.priority == preemptor.priority:
        return victim.created > preemptor.created
    return victim.priority < reach(policy, preemptor.priority)


class Preemptor(Struct):
    """A workload in search of victims."""

    spec: WorkloadSpec
    queue: ClusterQueue
    usage: Usage
    short: Sequence[Cell]
    now: int
    spared: Container[str]
    backfill: Collection[Workload] = ()
    """Those that started in room that is reserved for it."""
    for_nodes: bool = False
    """It lacks nodes as well, so holding a short cell is not the only way to be in its way."""

    def may_evict(self, victim: Workload) -> bool:
        policy = self.queue.spec.preemption
        return (
            allows(policy.within_queue if victim.queue is self.queue else policy.reclaim, self.spec, victim.spec)
            and (victim.phase is Phase.PROMISED or victim.protected_until() <= self.now)
            and self.needs(victim)
            and (
                not self.queue.pooled
                or victim.queue is not self.queue
                or self.queue.line.may_displace(self.spec, victim)
            )
        )

    def needs(self, victim: Workload) -> bool:
        """Whether it may be in the way, and has not just been evicted for this preemptor once already."""
        return victim.uid not in self.spared and (self.for_nodes or not victim.usage.keys().isdisjoint(self.short))

    @property
    def cells(self) -> Collection[Cell]:
        """Where another queue must be borrowing for any of its workloads to be a candidate."""
        return self.usage if self.for_nodes else self.short

    def contested(self, victim: Workload) -> Collection[Cell]:
        """Where the victim's queue must be borrowing. A CPU-only job does not answer for its queue's borrowed GPUs."""
        if not self.for_nodes:
            return self.short
        shared = [cell for cell in self.usage if cell in victim.usage]
        return shared if victim.usage.keys().isdisjoint(self.short) else [*shared, *self.short]

    def cover(self, usage: Usage) -> Account | None:
        """Gangs that are stopping still count against its rights, as in Kueue: they may come back ahead of it."""
        planned = self.queue.cover(usage)
        if planned is None or not self.queue.tree.evicting:
            return planned
        present = self.queue.cover(usage, PRESENT)
        return present and max(planned, present, key=self.queue.path.index)

    def running_in(self, queue: ClusterQueue) -> Iterator[Workload]:
        """A queue's candidates, in victim order."""
        policy = self.queue.spec.preemption
        bound = reach(policy.within_queue if queue is self.queue else policy.reclaim, self.spec.priority)
        found = filter(self.may_evict, takewhile(lambda victim: victim.spec.priority < bound, queue.running))
        return iter(sorted(found, key=lambda victim: -queue.line.past_usage(victim))) if queue.line.decay else found

    def promised(self, queue: ClusterQueue | None = None) -> list[Workload]:
        """Candidates that have not started. They lose no work, so they go first."""
        return sorted(filter(self.may_evict, (queue or self.queue.tree).promised), key=Workload.victim_rank)

    def own_victims(self, cell: Cell) -> int:
        """The most that victims in its own queue could free."""
        return self.queue.by_priority.below(cell, reach(self.queue.spec.preemption.within_queue, self.spec.priority))

    def could_free_enough(self, others: int) -> bool:
        """A quick bound, given its reach into other queues."""
        queue = self.queue
        return all(
            queue.available(cell) + self.own_victims(cell) + queue.tree.borrowed.below(cell, others) >= self.usage[cell]
            for cell in self.short
        )


class Pass(Protocol):
    """One way of taking victims. Its methods read the planned book, from which the search removes them."""

    preemptor: Preemptor

    def fits(self) -> bool:
        """Whether enough quota has been freed."""

    def candidates(self) -> Iterator[Workload]:
        """All that might be victims, the first choice first."""

    def rule(self, victim: Workload) -> Rule | None:
        """What allows this candidate to be taken next, if anything."""

    def victims(self, gone: Container[Workload]) -> Iterator[tuple[Workload, Rule]]:
        """The next victim, again and again. The caller removes each before it asks for another."""

    def objection(self, victims: Sequence[Workload]) -> Workload | None:
        """With the final victims removed: one that may not be among them after all."""
