"""Preemption under fair sharing: the highest share gives way first."""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Container, Iterator, Sequence
from itertools import chain, filterfalse

from trainshed.scheduler.effects import Rule
from trainshed.scheduler.preemptor import Pass, Preemptor, allows, reach
from trainshed.scheduler.queues import ClusterQueue
from trainshed.scheduler.quota import NO_SHARE, Account, Share, Usage
from trainshed.scheduler.specs import FairStrategy, Preempt
from trainshed.scheduler.workloads import Phase, Rank, Workload

Turn = tuple[bool, bool, Rank]
Field = dict[Account | None, list[tuple[bool, float, Turn, Workload]]]
"""The next candidate of each queue. Those of one cohort are in a heap, the highest share first."""


def passes(preemptor: Preemptor, strategies: Sequence[FairStrategy]) -> Iterator[Pass]:
    if preemptor.could_free_enough(reach(preemptor.queue.spec.preemption.reclaim, preemptor.spec.priority)):
        yield FairPass(preemptor, strategies)


def share_with(account: Account, queue: ClusterQueue, usage: Usage, sign: int = 1) -> Share:
    """An account's share if a queue under it used that much more, or with `sign` -1 less."""
    queue.charge(usage, sign)
    share = account.share()
    queue.charge(usage, -sign)
    return share


def least_share(queue: ClusterQueue, usage: Usage, freed: Usage) -> Share:
    """A preemptor's queue's, if all of its victims in that queue went."""
    return share_with(queue, queue, {cell: usage.get(cell, 0) - freed.get(cell, 0) for cell in {**freed, **usage}})


def _passes(strategy: FairStrategy, preemptor: Share, before: Share, after: Share) -> bool:
    return preemptor <= after if strategy is FairStrategy.FINAL_SHARE else preemptor < before


class FairPass:
    def __init__(self, preemptor: Preemptor, strategies: Sequence[FairStrategy]) -> None:
        self.preemptor = preemptor
        self.queue = queue = preemptor.queue
        self.strategies = strategies
        self.reclaims = preemptor.cover({cell: preemptor.usage[cell] for cell in preemptor.cells}) is queue
        """Within its own quota, it takes from borrowers whatever the shares."""
        self.flat = queue.tree.root.height == 1
        """If so, a victim in another queue lowers no share but that queue's."""
        self.targets = [queue]
        if queue.spec.preemption.reclaim is not Preempt.NEVER:
            self.targets += [q for q in self._borrowers() if q is not queue and q.over(preemptor.cells)]
        self._shares: dict[Account, Share] = {}

    def fits(self) -> bool:
        return self.queue.fits(self.preemptor.usage)

    def _share(self, account: Account) -> Share:
        """With the preemptor counted in."""
        return share_with(account, self.queue, self.preemptor.usage) if account in self.queue.path else account.share()

    def _remembered_share(self, account: Account) -> Share:
        if account not in self._shares:
            self._shares[account] = self._share(account)
        return self._shares[account]

    def _of(self, queue: ClusterQueue) -> Iterator[Workload]:
        if queue.promised:
            yield from self.preemptor.promised(queue)
        yield from self.preemptor.running_in(queue)

    def candidates(self) -> Iterator[Workload]:
        def from_the_top(queue: ClusterQueue) -> tuple[list[Share], bool]:
            return [self._remembered_share(account) for account in reversed(queue.path)], queue is not self.queue

        self._shares.clear()
        legal = (queue for queue in self.targets if not self._outshares(queue))
        for queue in sorted(legal, key=from_the_top, reverse=True):
            yield from self._of(queue)

    def rule(self, victim: Workload) -> Rule | None:
        if victim.queue is not self.queue and not (
            victim.queue.over(self.preemptor.contested(victim))
            and all(account.borrowing for account in victim.queue.below(self.queue))
        ):
            return None
        return self._rule(victim, self.strategies, self._share)

    def _outshares(self, other: ClusterQueue) -> bool:
        """Whether the preemptor's share is too high for it to take anything from that queue."""
        if self.reclaims or other is self.queue:
            return False
        share = self._remembered_share
        return share(self.queue.below(other)[-1]) > share(other.below(self.queue)[-1])

    def _rule(
        self, victim: Workload, strategies: Sequence[FairStrategy], share: Callable[[Account], Share]
    ) -> Rule | None:
        if victim.queue is self.queue:
            return Rule.IN_QUEUE
        if self.reclaims:
            return Rule.RECLAIM
        ours, theirs = share(self.queue.below(victim.queue)[-1]), victim.queue.below(self.queue)[-1]
        before = share(theirs)
        if ours > before:
            return None
        # Losing a victim cannot raise a share, so the final one matters only if the initial one does not settle it.
        settled = ours < before and FairStrategy.INITIAL_SHARE in strategies
        after = before if settled else share_with(theirs, victim.queue, victim.usage, -1)
        return Rule.FAIR_SHARING if any(_passes(s, ours, before, after) for s in strategies) else None

    def victims(self, gone: Container[Workload]) -> Iterator[tuple[Workload, Rule]]:
        self._shares.clear()
        rest = {queue: filterfalse(gone.__contains__, self._of(queue)) for queue in self.targets}
        firsts: Field = {}
        for others in rest.values():
            self._enter(firsts, next(others, None))
        refused: dict[ClusterQueue, Workload] = {}
        while first := self._take(firsts):
            target = first.queue
            if self.flat and self._outshares(target):
                break
            spared: list[Usage] = []
            for victim in chain([first], rest[target]):
                if victim.usage in spared:  # Nothing else about a victim bears on the shares.
                    continue
                if rule := self._rule(victim, self.strategies[:1], self._remembered_share):
                    yield victim, rule
                    self._forget(target)
                    self._enter(firsts, next(rest[target], None))
                    break
                refused.setdefault(target, victim)
                spared.append(victim.usage)
        # Kueue's second round tests the initial share, whichever strategy is listed second.
        seconds: Field = {}
        for victim in refused.values() if len(self.strategies) > 1 else ():
            self._enter(seconds, victim)
        while second := self._take(seconds):
            if rule := self._rule(second, [FairStrategy.INITIAL_SHARE], self._remembered_share):
                yield second, rule
                self._forget(second.queue)

    def _borrowers(self) -> list[ClusterQueue]:
        """Leave out the queues whose share is too low already, whichever of its own victims the preemptor takes."""
        queue, tree, lowest = self.queue, self.queue.tree, NO_SHARE
        if self.flat and not self.reclaims:
            lowest = least_share(queue, self.preemptor.usage, {c: self.preemptor.own_victims(c) for c in queue.used})
        return [other for _, _, other in tree.by_share[bisect_left(tree.by_share, (lowest,)) :]]

    def _forget(self, queue: ClusterQueue) -> None:
        for account in queue.path:
            self._shares.pop(account, None)

    def _enter(self, field: Field, victim: Workload | None) -> None:
        if victim and self._in_play(victim.queue):
            unbounded, share = self._remembered_share(victim.queue)
            entrants = field.setdefault(victim.queue.parent, [])
            heapq.heappush(entrants, (not unbounded, -share, self._turn(victim), victim))

    def _in_play(self, account: Account) -> bool:
        return account in self.queue.path or bool(self._remembered_share(account)[1]) or account.borrowing

    def _take(self, field: Field) -> Workload | None:
        """Descend by the highest share. On a tie a cohort goes first, and then the queue with the first victim."""
        firsts = (entrants[0][-1] for entrants in field.values() if entrants)
        queues = [victim.queue for victim in firsts if all(map(self._in_play, victim.queue.path[1:]))]
        depth = 1
        while len(queues) > 1:
            depth += 1
            highest = max(self._remembered_share(queue.path[-depth]) for queue in queues)
            queues = [queue for queue in queues if self._remembered_share(queue.path[-depth]) == highest]
            if cohort := next((queue.path[-depth] for queue in queues if len(queue.path) > depth), None):
                queues = [queue for queue in queues if cohort in queue.path]
        return heapq.heappop(field[queues[0].parent])[-1] if queues else None

    def _turn(self, victim: Workload) -> Turn:
        return victim.phase is not Phase.PROMISED, victim.queue is self.queue, victim.victim_rank()

    def objection(self, victims: Sequence[Workload]) -> Workload | None:
        """One that could then preempt the preemptor in turn. Kueue checks shares only along the way, and so loops."""
        return None if self.reclaims else next(filter(self._could_strike_back, reversed(victims)), None)

    def _could_strike_back(self, victim: Workload) -> bool:
        theirs = victim.queue
        if theirs is self.queue or not allows(theirs.spec.preemption.reclaim, victim.spec, self.preemptor.spec):
            return False
        ours = self.queue.below(theirs)[-1]
        returning = share_with(theirs.below(self.queue)[-1], theirs, victim.usage)
        before = self._share(ours)
        return before[1] > 0 and any(_passes(s, returning, before, ours.share()) for s in self.strategies)
