"""Preemption under fair sharing: the highest share gives way first."""

import heapq
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from itertools import chain, filterfalse, takewhile
from math import inf, nextafter

from trainshed.scheduler.effects import Rule
from trainshed.scheduler.preemptor import Pass, Preemptor, allows, reach
from trainshed.scheduler.queues import ClusterQueue, Exposure, exposure
from trainshed.scheduler.quota import NO_SHARE, Account, Share, Usage
from trainshed.scheduler.specs import FairStrategy, Preempt
from trainshed.scheduler.workloads import Workload


def passes(preemptor: Preemptor, strategies: Sequence[FairStrategy]) -> Iterator[Pass]:
    if preemptor.could_free_enough(reach(preemptor.queue.spec.preemption.reclaim, preemptor.spec.priority)):
        yield FairPass(preemptor, strategies)


def share_with(account: Account, queue: ClusterQueue, usage: Usage, sign: int = 1) -> Share:
    """An account's share if a queue under it used that much more, or with `sign` -1 less."""
    if account is queue:
        return queue.share(usage, sign)
    queue.charge(usage, sign)
    share = account.share()
    queue.charge(usage, -sign)
    return share


def least_share(queue: ClusterQueue, usage: Usage, freed: Usage) -> Share:
    """A preemptor's queue's, if all of its victims in that queue went."""
    return queue.share({cell: usage.get(cell, 0) - freed.get(cell, 0) for cell in {**freed, **usage}})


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
        self._lowest = self._lowest_exposed_share() if self.flat and not self.reclaims else NO_SHARE
        self._shares: dict[Account, Share] = {}

    def _lowest_exposed_share(self) -> Share:
        """A queue with less is safe, whichever of its own victims the preemptor takes."""
        queue, preemptor = self.queue, self.preemptor
        unbounded, least = least_share(queue, preemptor.usage, {c: preemptor.own_victims(c) for c in queue.used})
        # An equal share gives way only with a victim that does not lower it.
        every_victim_lowers = len(preemptor.short) <= 1 and queue.tree.lends_one_cell
        return unbounded, nextafter(least, inf) if every_victim_lowers else least

    def fits(self) -> bool:
        return self.queue.fits(self.preemptor.usage)

    def _share(self, account: Account) -> Share:
        """With the preemptor counted in."""
        return share_with(account, self.queue, self.preemptor.usage) if account in self.queue.path else account.share()

    def remembered_share(self, account: Account) -> Share:
        if account not in self._shares:
            self._shares[account] = self._share(account)
        return self._shares[account]

    def _of(self, queue: ClusterQueue) -> Iterator[Workload]:
        if queue.promised:
            yield from self.preemptor.promised(queue)
        yield from self.preemptor.running_in(queue)

    def candidates(self) -> Iterator[Workload]:
        def from_the_top(queue: ClusterQueue) -> tuple[list[Share], bool]:
            return [self.remembered_share(account) for account in reversed(queue.path)], queue is not self.queue

        self._shares.clear()
        cohorts = (takewhile(self._could_give, (queue for _, queue in each)) for each in self._rivals().values())
        for queue in heapq.merge(*cohorts, [self.queue], key=from_the_top, reverse=True):
            yield from self._of(queue)

    def _rivals(self) -> dict[Account, Iterator[tuple[Exposure, ClusterQueue]]]:
        """By cohort, the other queues that may hold victims. Most searches end before they have seen many."""
        if self.queue.spec.preemption.reclaim is Preempt.NEVER:
            return {}
        tree, cells = self.queue.tree, self.preemptor.cells

        def among(borrowers: list[tuple[Exposure, ClusterQueue]]) -> Iterator[tuple[Exposure, ClusterQueue]]:
            for place, other in borrowers:
                if tree.shares[other] < self._lowest:
                    return
                if other is not self.queue and other.over(cells):
                    yield place, other

        return {cohort: among(borrowers) for cohort, borrowers in tree.by_share.items()}

    def rule(self, victim: Workload) -> Rule | None:
        if victim.queue is not self.queue and not (
            victim.queue.over(self.preemptor.contested(victim))
            and all(account.borrowing for account in victim.queue.below(self.queue))
        ):
            return None
        return self._rule(victim, self.strategies, self._share)

    def _could_give(self, other: ClusterQueue) -> bool:
        """Unless the preemptor's share is too high for it to take anything from that queue."""
        if self.reclaims or other is self.queue:
            return True
        share = self.remembered_share
        return share(self.queue.below(other)[-1]) <= share(other.below(self.queue)[-1])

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
        firsts = _Field(self, lambda queue: filterfalse(gone.__contains__, self._of(queue)), self._rivals())
        firsts.enter(self.queue)
        refused: dict[ClusterQueue, Workload] = {}
        while first := firsts.take():
            target = first.queue
            if self.flat and not self._could_give(target):
                break
            spared: list[Usage] = []
            for victim in chain([first], firsts.rest[target]):
                if victim.usage in spared:  # Nothing else about a victim bears on the shares.
                    continue
                if rule := self._rule(victim, self.strategies[:1], self.remembered_share):
                    yield victim, rule
                    self._forget(target)
                    firsts.enter(target)
                    break
                refused.setdefault(target, victim)
                spared.append(victim.usage)
        # Kueue's second round tests the initial share, whichever strategy is listed second.
        seconds = _Field(self, lambda queue: iter([refused[queue]]), {})
        for queue in refused if len(self.strategies) > 1 else ():
            seconds.enter(queue)
        while second := seconds.take():
            if rule := self._rule(second, [FairStrategy.INITIAL_SHARE], self.remembered_share):
                yield second, rule
                self._forget(second.queue)

    def _forget(self, queue: ClusterQueue) -> None:
        for account in queue.path:
            self._shares.pop(account, None)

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


class _Field:
    """The next candidate of each queue. Those of one cohort are in a heap, which a queue joins when its turn nears."""

    def __init__(
        self,
        search: FairPass,
        candidates: Callable[[ClusterQueue], Iterator[Workload]],
        to_come: Mapping[Account, Iterator[tuple[Exposure, ClusterQueue]]],
    ) -> None:
        self.rest: dict[ClusterQueue, Iterator[Workload]] = {}
        self._own, self._share = search.queue, search.remembered_share
        self._candidates, self._to_come = candidates, to_come
        self._heaps: dict[Account | None, list[tuple[Exposure, Workload | ClusterQueue]]] = {}
        """A queue stands in for its first candidate, which can come no earlier."""
        for cohort in to_come:
            self._announce(cohort)

    def enter(self, queue: ClusterQueue) -> None:
        """Its next candidate."""
        if queue not in self.rest:
            self.rest[queue] = self._candidates(queue)
        if (victim := next(self.rest[queue], None)) and self._in_play(queue):
            place = exposure(self._share(queue), victim, own=queue is self._own)
            heapq.heappush(self._heaps.setdefault(queue.parent, []), (place, victim))

    def take(self) -> Workload | None:
        """Descend by the highest share. On a tie a cohort goes first, and then the queue with the first victim."""
        firsts = filter(None, map(self._first, self._heaps.values()))
        queues = [victim.queue for victim in firsts if all(map(self._in_play, victim.queue.path[1:]))]
        depth = 1
        while len(queues) > 1:
            depth += 1
            highest = max(self._share(queue.path[-depth]) for queue in queues)
            queues = [queue for queue in queues if self._share(queue.path[-depth]) == highest]
            if cohort := next((queue.path[-depth] for queue in queues if len(queue.path) > depth), None):
                queues = [queue for queue in queues if cohort in queue.path]
        if not queues:
            return None
        _, victim = heapq.heappop(self._heaps[queues[0].parent])
        assert isinstance(victim, Workload)
        return victim

    def _first(self, heap: list[tuple[Exposure, Workload | ClusterQueue]]) -> Workload | None:
        while heap:
            _, first = heap[0]
            if isinstance(first, Workload):
                return first
            heapq.heappop(heap)
            assert first.parent
            self.enter(first)
            self._announce(first.parent)
        return None

    def _announce(self, cohort: Account) -> None:
        if entry := next(self._to_come[cohort], None):
            heapq.heappush(self._heaps.setdefault(cohort, []), entry)

    def _in_play(self, account: Account) -> bool:
        return account in self._own.path or bool(self._share(account)[1]) or account.borrowing
