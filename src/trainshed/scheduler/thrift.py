"""Other orders in which to try victims, in search of a set that loses less work than Kueue's."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence

from trainshed.scheduler.backfill import BackfillPass
from trainshed.scheduler.effects import Rule
from trainshed.scheduler.fair import FairPass
from trainshed.scheduler.nodes import Node
from trainshed.scheduler.preemptor import Pass
from trainshed.scheduler.workloads import Phase, Workload

RESTART = 60
"""Seconds that any restart is taken to cost, so that a large gang is dear even just after it has saved."""
NOTABLE = 1800
"""Where nobody reports checkpoints, Kueue's choice stands unless it loses more seconds than this on each GPU."""


def _loss(victim: Workload, now: int) -> int:
    """In GPU-seconds. A gang without GPUs counts as having one."""
    if victim.phase is Phase.PROMISED:
        return 0
    return (victim.gpus or 1) * (RESTART + max(0, now - max(victim.admission.at, victim.saved_at or 0)))


class Rearranged:
    """A pass with its candidates in another order. What is legal stays that pass's to say."""

    def __init__(self, original: Pass, order: Sequence[Workload]) -> None:
        self.preemptor, self.fits, self.rule = original.preemptor, original.fits, original.rule
        self.objection = original.objection
        self._order = order
        self._backfill = self.preemptor.backfill if isinstance(original, BackfillPass) else ()

    def candidates(self) -> Iterator[Workload]:
        preemptor = self.preemptor
        return (v for v in self._order if (preemptor.needs(v) if v in self._backfill else preemptor.may_evict(v)))

    def victims(self, gone: Container[Workload]) -> Iterator[tuple[Workload, Rule]]:
        return ((victim, rule) for victim in self.candidates() if victim not in gone and (rule := self.rule(victim)))


class Thrift:
    """The workloads that could stand in for Kueue's victims, and what each would lose."""

    def __init__(self, found_by: Pass, victims: Mapping[Workload, Rule], gpu: str) -> None:
        self._pass, self._gpu = found_by, gpu
        self._own = own = found_by.preemptor.queue
        # Kueue's choice of who pays stands: whether the preemptor's own queue does, and by share which others.
        queues = dict.fromkeys(victim.queue for victim in victims)
        if not isinstance(found_by, FairPass):
            queues |= dict.fromkeys(queue for queue in own.tree.shares if queue is not own)
        highest, now = max(victim.spec.priority for victim in victims), found_by.preemptor.now
        running = [other for queue in queues for other in queue.running if other.spec.priority <= highest]
        self._informed = any(other.saved_at is not None for other in running)
        self._loss = {victim: _loss(victim, now) for victim in victims}
        self._kueues = self._per_gpu(victims)
        if self._informed or self._kueues > NOTABLE:
            promised = {victim: 0 for victim in victims if victim.phase is Phase.PROMISED}
            self._loss = promised | {other: _loss(other, now) for other in running}

    def prefers(self, victims: Collection[Workload], to: Collection[Workload]) -> bool:
        """Where nobody saves, a large gang that is spared only ages. So each GPU must lose less than in Kueue's set."""
        return self._total(victims) < self._total(to) and (self._informed or self._per_gpu(victims) < self._kueues)

    def _total(self, victims: Collection[Workload]) -> int:
        return sum(map(self._loss.__getitem__, victims))

    def _per_gpu(self, victims: Collection[Workload]) -> float:
        return self._total(victims) / (sum(victim.gpus or 1 for victim in victims) or 1)

    def orders(self) -> Iterator[tuple[Pass, bool]]:
        """Covering a need at least cost is a knapsack, so these are greedy orders that fail in different ways.

        With each, whether it is only for a search that begins from the nodes.
        """
        preemptor, loss = self._pass.preemptor, self._loss
        cheapest = min(lost / (victim.gpus or 1) for victim, lost in loss.items())
        if not self._informed and self._kueues <= max(cheapest, NOTABLE):
            return
        short = sum(preemptor.usage[c] - self._own.available(c) for c in preemptor.short if c.resource == self._gpu)
        yield self._by(loss.__getitem__), False
        if short > 1:
            yield self._by(lambda victim: loss[victim] / min(victim.gpus or 1, short)), False
        if sum(amount for cell, amount in preemptor.usage.items() if cell.resource == self._gpu) > 1:
            on_node: defaultdict[Node, int] = defaultdict(int)
            for victim, lost in loss.items():
                for node in victim.nodes:
                    on_node[node] += lost
            yield self._by(lambda victim: min(map(on_node.__getitem__, victim.nodes), default=0)), True

    def _by(self, cost: Callable[[Workload], float]) -> Pass:
        order = sorted(self._loss, key=cost)
        own = [victim for victim in order if victim.queue is self._own]
        return Rearranged(self._pass, [victim for victim in order if victim.queue is not self._own] + own)
