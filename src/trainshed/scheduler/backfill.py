"""Evicting the workloads that started ahead of a reservation."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from trainshed.scheduler.classic import ClassicPass
from trainshed.scheduler.effects import Rule
from trainshed.scheduler.nodes import Node, Overlay
from trainshed.scheduler.placement import Ask
from trainshed.scheduler.preemptor import Pass, Preemptor
from trainshed.scheduler.specs import Cell
from trainshed.scheduler.workloads import Workload


def passes(preemptor: Preemptor) -> Iterator[Pass]:
    queue, usage = preemptor.queue, preemptor.usage
    own = [victim for victim in preemptor.backfill if victim.queue is queue]

    def freed(victims: Iterable[Workload], cell: Cell) -> int:
        return sum(victim.usage.get(cell, 0) for victim in victims) + preemptor.own_victims(cell)

    if all(queue.available(cell) + freed(preemptor.backfill, cell) >= usage[cell] for cell in preemptor.short):
        yield BackfillPass(preemptor, may_borrow=True)
    # Without its own queue's backfill it may be within its guarantee, and so have the right to reclaim.
    if all(queue.unused(cell) + freed(own, cell) >= amount for cell, amount in usage.items()):
        yield BackfillPass(preemptor, may_borrow=False)


class BackfillPass(ClassicPass):
    def candidates(self) -> Iterator[Workload]:
        preemptor = self.preemptor
        borrowing = (v for v in preemptor.backfill if v.queue is self.queue or v.queue in self.queue.tree.shares)
        backfill = dict.fromkeys(sorted(filter(preemptor.needs, borrowing), key=self._turn))
        yield from backfill
        yield from (victim for victim in super().candidates() if victim not in backfill)

    def could_clear(self, asks: Sequence[Ask], planned: Overlay) -> bool:
        """A quick bound, by GPUs alone. A reservation asks whenever any job ends, and mostly in vain."""
        if next(super().candidates(), None):
            return True
        freed: Counter[Node] = Counter()
        for victim in self.preemptor.backfill:
            for node in victim.nodes:
                freed[node] += node.tenants[victim].amounts.get(node.gpu, 0)
        for ask in asks:
            if each := dict(ask.request).get(ask.selection.gpu):
                pods = sum(n for node, n in ask.selection.with_room(ask.request, planned) if node not in freed)
                pods += sum(max(0, node.planned.get(node.gpu, 0) + gpus) // each for node, gpus in freed.items())
                if pods < ask.count:
                    return False
        return True

    def _turn(self, victim: Workload) -> tuple[bool, tuple[int, int, str]]:
        return not self.may_borrow and victim.queue is not self.queue, victim.victim_rank()

    def rule(self, victim: Workload) -> Rule | None:
        if victim not in self.preemptor.backfill:
            return super().rule(victim)
        # Once its queue has stopped borrowing, it runs on its own guarantee.
        cells = self.preemptor.contested(victim)
        return Rule.BACKFILL if all(account.over(cells) for account in self._side(victim.queue)) else None
