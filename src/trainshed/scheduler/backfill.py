"""Evicting the workloads that started ahead of a reservation."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec import structs

from trainshed.scheduler.classic import ClassicPass
from trainshed.scheduler.effects import Rule
from trainshed.scheduler.nodes import Node, Nodes, Overlay
from trainshed.scheduler.placement import Ask
from trainshed.scheduler.preemptor import Pass, Preemptor, reach
from trainshed.scheduler.reservations import Reservation
from trainshed.scheduler.specs import Cell, Preempt
from trainshed.scheduler.workloads import Workload


def worth_evicting(reservation: Reservation, nodes: Nodes, now: int) -> Collection[Workload]:
    """A reservation asks whenever any job ends, and mostly in vain. So this rules out what a quick bound can."""
    queue, evictable = reservation.queue, reservation.evictable(now)
    own = [victim for victim in evictable if victim.queue is queue]
    if all(queue.unused(cell) + _freed(own, cell) >= amount for cell, amount in reservation.usage.items()):
        return evictable
    policy, priority = queue.spec.preemption, reservation.workload.spec.priority
    own_victims = queue.running and queue.running[0].spec.priority < reach(policy.within_queue, priority)
    if own_victims or policy.while_borrowing is not Preempt.NEVER:
        return evictable
    asks = [structs.replace(ask, selection=nodes.selection(ask.selection.constraints)) for ask in reservation.asks]
    return evictable if not reservation.awaited or could_clear(evictable, asks, nodes.planned) else ()


def could_clear(backfill: Iterable[Workload], asks: Sequence[Ask], planned: Overlay) -> bool:
    """A bound, by GPUs alone."""
    freed: dict[Node, int] = {}
    for victim in backfill:
        for node in victim.nodes:
            freed[node] = freed.get(node, 0) + node.tenants[victim].amounts.get(node.gpu, 0)
    for ask in asks:
        if each := dict(ask.request).get(ask.selection.gpu):
            pods = sum(n for node, n in ask.selection.with_room(ask.request, planned) if node not in freed)
            pods += sum(max(0, node.planned.get(node.gpu, 0) + gpus) // each for node, gpus in freed.items())
            if pods < ask.count:
                return False
    return True


def _freed(victims: Iterable[Workload], cell: Cell) -> int:
    return sum(victim.usage.get(cell, 0) for victim in victims)


def passes(preemptor: Preemptor) -> Iterator[Pass]:
    queue, usage = preemptor.queue, preemptor.usage
    own = [victim for victim in preemptor.backfill if victim.queue is queue]

    def freed(victims: Iterable[Workload], cell: Cell) -> int:
        return _freed(victims, cell) + preemptor.own_victims(cell)

    # Without its own queue's backfill it may be within its guarantee, and so have the right to reclaim.
    if all(queue.unused(cell) + freed(own, cell) >= amount for cell, amount in usage.items()):
        yield BackfillPass(preemptor, may_borrow=False)
    # That comes first, because a gang that borrows may well be evicted in its turn.
    if all(queue.available(cell) + freed(preemptor.backfill, cell) >= usage[cell] for cell in preemptor.short):
        yield BackfillPass(preemptor, may_borrow=True)


class BackfillPass(ClassicPass):
    def candidates(self) -> Iterator[Workload]:
        preemptor = self.preemptor
        borrowing = (v for v in preemptor.backfill if v.queue is self.queue or v.queue in self.queue.tree.shares)
        backfill = dict.fromkeys(sorted(filter(preemptor.needs, borrowing), key=self._turn))
        yield from backfill
        yield from (victim for victim in super().candidates() if victim not in backfill)

    def could_clear(self, asks: Sequence[Ask], planned: Overlay) -> bool:
        return bool(next(super().candidates(), None)) or could_clear(self.preemptor.backfill, asks, planned)

    def _turn(self, victim: Workload) -> tuple[bool, tuple[int, int, str]]:
        return not self.may_borrow and victim.queue is not self.queue, victim.victim_rank()

    def rule(self, victim: Workload) -> Rule | None:
        if victim not in self.preemptor.backfill:
            return super().rule(victim)
        # Once its queue has stopped borrowing, it runs on its own guarantee.
        cells = self.preemptor.contested(victim)
        return Rule.BACKFILL if all(account.over(cells) for account in self._side(victim.queue)) else None
