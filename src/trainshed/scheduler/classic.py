"""Kueue's classic preemption: borrowers first, then the preemptor's own queue."""

from collections.abc import Container, Iterator, Sequence

from trainshed.scheduler.effects import Rule
from trainshed.scheduler.preemptor import Pass, Preemptor, borrowing_reach, reach
from trainshed.scheduler.queues import NOBODY, ClusterQueue
from trainshed.scheduler.quota import Account
from trainshed.scheduler.specs import Preempt
from trainshed.scheduler.workloads import Workload


def passes(preemptor: Preemptor) -> Iterator[Pass]:
    """The passes worth trying, in order."""
    queue = preemptor.queue
    borrowing = ClassicPass(preemptor, may_borrow=True)
    order = [borrowing]
    never_borrows = queue.spec.preemption.while_borrowing is Preempt.NEVER
    # A preemptor within its queue's quota has all of the nominal pass's candidates in the borrowing pass already.
    if (
        borrowing.cover is not queue
        and not (never_borrows and any(queue.unused(cell) <= 0 for cell in preemptor.short))
        and all(queue.unused(cell) + preemptor.own_victims(cell) >= v for cell, v in preemptor.usage.items())
    ):
        nominal = ClassicPass(preemptor, may_borrow=False)
        if next(nominal.first_tier(), None):
            order.append(nominal)
        elif next(nominal.second_tier(), None) or any(v.queue is not queue for v in preemptor.promised()):
            order.insert(0 if never_borrows and preemptor.short else 1, nominal)
    return (each for each in order if preemptor.could_free_enough(max(each.first_reach, each.second_reach)))


class ClassicPass:
    def __init__(self, preemptor: Preemptor, *, may_borrow: bool) -> None:
        self.preemptor = preemptor
        self.queue = queue = preemptor.queue
        self.may_borrow = may_borrow
        self.cover = preemptor.cover(preemptor.usage)
        """The preemptor is within its rights against all queues outside this account."""
        policy, priority = queue.spec.preemption, preemptor.spec.priority
        full = reach(policy.reclaim, priority) if queue.parent else NOBODY
        self.borrowing_reach = min(full, borrowing_reach(policy, priority))
        self.first_reach = full if self.cover and self.cover.parent else NOBODY
        self.second_reach = NOBODY if self.cover is queue else self.borrowing_reach if may_borrow else full
        self._sides: dict[ClusterQueue, tuple[Account, ...]] = {}

    def fits(self) -> bool:
        usage = self.preemptor.usage
        return (self.may_borrow or self.queue.within(usage)) and self.queue.fits(usage)

    def _side(self, other: ClusterQueue) -> tuple[Account, ...]:
        if other not in self._sides:
            self._sides[other] = other.below(self.queue)
        return self._sides[other]

    def _outside(self, other: ClusterQueue) -> bool:
        return self.cover is not None and self.cover not in other.path

    def _tier(self, bound: int, *, outside: bool) -> Iterator[Workload]:
        if bound == NOBODY:
            return iter(())
        cells = self.preemptor.cells

        def wanted(other: ClusterQueue) -> bool:
            return (
                other is not self.queue
                and self._outside(other) == outside
                and all(account.over(cells) for account in self._side(other))
            )

        return filter(self.preemptor.may_evict, self.queue.tree.borrowing_workloads(bound, wanted))

    def first_tier(self) -> Iterator[Workload]:
        return self._tier(self.first_reach, outside=True)

    def second_tier(self) -> Iterator[Workload]:
        return self._tier(self.second_reach, outside=False)

    def candidates(self) -> Iterator[Workload]:
        if self.queue.tree.promised:
            yield from sorted(self.preemptor.promised(), key=lambda victim: victim.queue is self.queue)
        yield from self.first_tier()
        yield from self.second_tier()
        yield from self.preemptor.running_in(self.queue)

    def rule(self, victim: Workload) -> Rule | None:
        if victim.queue is self.queue:
            return Rule.IN_QUEUE
        cells = self.preemptor.contested(victim)
        if not all(account.over(cells) for account in self._side(victim.queue)):
            return None
        if self._outside(victim.queue):
            return Rule.RECLAIM
        if victim.spec.priority < self.borrowing_reach:
            return Rule.RECLAIM_WHILE_BORROWING
        return None if self.may_borrow else Rule.RECLAIM

    def victims(self, gone: Container[Workload]) -> Iterator[tuple[Workload, Rule]]:
        for candidate in self.candidates():
            if candidate not in gone and (rule := self.rule(candidate)):
                yield candidate, rule

    def objection(self, victims: Sequence[Workload]) -> Workload | None:
        """Never any: sparing some of a queue's victims only leaves it borrowing more."""
        return None
