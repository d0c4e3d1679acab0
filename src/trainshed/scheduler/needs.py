"""Cheap conditions for trying a set-aside shape again. One that could start or preempt meets one of its needs.

A need holds for as long as the `Standing` of the shape's own queue stays as it is.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from msgspec import Struct

from trainshed.scheduler.fair import least_share
from trainshed.scheduler.flavors import Demand
from trainshed.scheduler.lines import Shape
from trainshed.scheduler.nodes import Constraints, Node, Nodes, Request, add, room
from trainshed.scheduler.placement import Ask, Vacancy
from trainshed.scheduler.pools import request_in
from trainshed.scheduler.preemptor import borrowing_reach, reach
from trainshed.scheduler.queues import NOBODY, ClusterQueue, Tree
from trainshed.scheduler.quota import NO_SHARE, PRESENT, Account, Share, Usage
from trainshed.scheduler.reasons import Wait
from trainshed.scheduler.specs import Cell, Fit, Settings, TopologyRequest
from trainshed.scheduler.workloads import Phase, Rank

Turn = tuple[bool, Share, Rank]
"""Whether it would borrow, its queue's share under fair sharing, and its rank."""
Loan = tuple[tuple[Cell, int], ...]
"""What has to come from outside the queue."""


class Pods(Struct, frozen=True):
    count: int
    request: Request
    constraints: Constraints
    topology: TopologyRequest | None


class Room(Struct, frozen=True):
    """To start with nobody evicted."""

    tree: Tree
    lender: Account
    loan: Loan
    pods: tuple[Pods, ...]

    def has_quota(self) -> bool:
        for cell, amount in self.loan:
            if self.lender.available(cell) < amount or self.lender.available(cell, PRESENT) < amount:
                return False
        return True

    def has_nodes(self, nodes: Nodes) -> bool:
        asks = [Ask(0, p.count, p.request, nodes.selection(p.constraints), p.topology) for p in self.pods]
        return Vacancy(asks, {}, Fit.BEST).promising


class Prey(Struct, frozen=True):
    """To preempt."""

    tree: Tree
    lender: Account
    loan: Loan
    pods: tuple[Request, ...]
    """If there are any, a node that has changed must be able to take one."""
    own: bool
    """It may have victims in its own queue."""
    reach: int
    """Into other queues."""
    share: Share | None = None
    """Under fair sharing, what the share of a victim's queue must be above."""
    node_share: Share | None = None
    """The same for a victim taken for its nodes, which is judged before any in the preemptor's queue have gone."""
    covered: bool = False
    """It has that reach only while a cohort below the root could lend all of the loan."""

    def has_quota(self) -> bool:
        tree, lender = self.tree, self.lender
        others = self.reach if self._reaches_others(self.share) else NOBODY
        if others == NOBODY and not self.own:
            return False
        for cell, amount in self.loan:
            if lender.available(cell) + tree.borrowed.below(cell, others) < amount:
                return False
        return not self.covered or lender.cover(dict(self.loan)) not in (None, tree.root)

    def _reaches_others(self, share: Share | None) -> bool:
        return self.tree.lowest_priority < self.reach and (share is None or share < self.tree.highest_share)

    def outreaches(self, others: list[Prey]) -> bool:
        """Whether it has victims in other queues that none of those had."""
        share = self.node_share
        return self._reaches_others(share) and not any(
            other.reach >= self.reach and (other.node_share is None or (share and other.node_share <= share))
            for other in others
        )

    def met_by(self, node: Node, own: ClusterQueue | None = None, own_reach: int = NOBODY) -> bool:
        """Whether the node could take a pod, without the tenants that might be preempted."""
        free = node.planned
        for tenant in node.tenants:
            queue, priority = tenant.queue, tenant.spec.priority
            exposed = priority < own_reach if queue is own else priority < self.reach and self.exposes(queue)
            if exposed and tenant.phase is not Phase.EVICTING:
                free = dict(free)
                add(free, node.held_by(tenant), 1)
        return any(room(free, request) for request in self.pods)

    def exposes(self, queue: ClusterQueue) -> bool:
        share = self.tree.shares.get(queue)
        return share is not None and (self.node_share is None or self.node_share < share)


Need = Room | Prey


class Leeway(NamedTuple):
    """What a queue could get of one cell, each cut off at the most that its shapes ask for."""

    kept: int
    """From quota that is not lent. For a cell that has never been short, all that is asked."""
    allowed: int
    """By its borrowing limit."""
    unused: int
    """Of its own quota."""


class Standing(NamedTuple):
    """All that the needs of a queue's shapes of one priority depend on."""

    now: dict[Cell, Leeway]
    cleared: dict[Cell, Leeway]
    """If their victims in the queue went."""
    own: bool
    """Whether there are any."""
    first_say: Rank | None
    share: Share
    freed: Usage
    """Under fair sharing, what those hold."""


def standing(queue: ClusterQueue, priority: int, settings: Settings) -> Standing:
    own_reach = reach(queue.spec.preemption.within_queue, priority)
    freed = {cell: amount for cell in queue.used if (amount := queue.by_priority.below(cell, own_reach))}
    now, cleared = {}, {}
    for cell, most in queue.line.largest.items():
        used = queue.used.get(cell, 0)
        kept = max(0, queue.kept.get(cell, 0) - used) if cell in queue.line.scarce else most
        amounts = kept, queue.limit[cell] - used if cell in queue.limit else most, queue.unused(cell)
        now[cell] = cleared[cell] = Leeway(*[max(0, min(most, amount)) for amount in amounts])
        if cell in freed:
            cleared[cell] = Leeway(*[max(0, min(most, amount + freed[cell])) for amount in amounts])
    own = queue.holds_below(own_reach)
    fair = (queue.share(), freed) if settings.fair_sharing else (NO_SHARE, {})
    ahead = queue.first_say()
    return Standing(now, cleared, own, ahead if ahead and ahead[0] <= -priority else None, *fair)


class Way(NamedTuple):
    """A choice of flavors for the pod sets that most likely hold a shape back. Any of them give a true bound."""

    usage: Usage
    pods: tuple[Pods, ...]


class Wants(NamedTuple):
    """What a shape asks for at its least, whatever its queue's standing."""

    ways: list[Way]
    requests: tuple[Request, ...]

    def indifferent(self, old: Standing, new: Standing) -> bool:
        """Without fair sharing: whether two standings differ only in amounts that settle nothing for it."""
        if old.own != new.own or old.first_say != new.first_say:
            return False
        for way in self.ways:
            for cell, amount in way.usage.items():
                for a, b in ((old.now[cell], new.now[cell]), (old.cleared[cell], new.cleared[cell])):
                    if a != b and (
                        (amount <= a.unused) != (amount <= b.unused)
                        or (amount <= a.allowed) != (amount <= b.allowed)
                        or min(amount, a.kept) != min(amount, b.kept)
                    ):
                        return False
        return True


def wants(shape: Shape, gpu: str, *, exact: bool) -> Wants:
    """Unless `exact`, requests are rounded down to powers of two, so that pods of about one size share a need."""
    demand, spec = shape.demand, shape.members[0].spec
    if demand.partial:
        least = (min(n, p.min_count or n) for p, n in zip(demand.pod_sets, demand.counts, strict=True))
        demand = Demand(spec, tuple(least), shape.queue, demand.catalog)

    def rounded(request: Request) -> Request:
        return tuple((r, v if exact or r == gpu else 1 << (v.bit_length() - 1)) for r, v in request)

    def weight(unit: tuple[int, ...]) -> tuple[bool, int, bool]:
        short = any(cell.resource in demand.totals[index] for index in unit for cell in shape.short)
        return short, sum(demand.totals[index].get(gpu, 0) for index in unit), any(demand.counts[n] for n in unit)

    unit = max((slot.pod_sets for slot in demand.slots), key=weight, default=(0,))
    ways = []
    for options in product(*([o for o in s.options if not o.refusal] for s in demand.slots if s.pod_sets == unit)):
        pods = []
        for index in unit:
            if constraints := demand.constraints(index, [option.flavor for option in options]):
                wish = demand.pod_sets[index].topology if constraints.levels else None
                request = request_in(constraints.pool, rounded(demand.request(index)), spec, gpu)
                pods.append(Pods(demand.counts[index], request, constraints, wish))
        ways.append(Way({cell: v for option in options for cell, v in option.usage.items()}, tuple(pods)))
    # What a pod takes of a node depends on the pool, so there any change may be enough.
    requests = [()] if shape.queue.pooled else map(rounded, map(demand.request, range(len(demand.counts))))
    return Wants(ways, tuple(requests))


def assess(shape: Shape, wants: Wants, standing: Standing, settings: Settings, now: int) -> tuple[list[Need], Turn]:
    queue, needs, borrows = shape.queue, list[Need](), True
    for way in wants.ways if shape.lacks & {Wait.QUOTA, Wait.NODES} else ():
        within = all(amount <= standing.cleared[cell].unused for cell, amount in way.usage.items())
        borrows = borrows and not within
        if (loan := _loan(way.usage, standing.now)) is not None:
            needs.append(Room(queue.tree, queue.parent or queue, loan, way.pods))
        if now >= queue.preempts_from(shape.members[0].spec):
            needs += _prey(shape, way.usage, wants.requests, standing, settings, within=within)
    return list(dict.fromkeys(needs)), (borrows, standing.share, shape.rank)


def _loan(usage: Usage, leeway: dict[Cell, Leeway]) -> Loan | None:
    """None if the queue's borrowing limit forbids it."""
    if any(amount > leeway[cell].allowed for cell, amount in usage.items()):
        return None
    return tuple((cell, amount - leeway[cell].kept) for cell, amount in usage.items() if amount > leeway[cell].kept)


def _prey(
    shape: Shape, usage: Usage, requests: tuple[Request, ...], standing: Standing, settings: Settings, *, within: bool
) -> Iterator[Prey]:
    queue, priority = shape.queue, shape.members[0].spec.priority
    anywhere = (
        queue.line.rebalances or not shape.searched or (Wait.QUOTA in shape.lacks and not shape.short.isdisjoint(usage))
    )
    # One that waits for a node to change stays filed meanwhile, so as not to miss the change.
    silenced = anywhere and standing.first_say and standing.first_say < shape.rank
    if silenced or (loan := _loan(usage, standing.cleared)) is None:
        return
    policy, lender = queue.spec.preemption, queue.parent or queue
    full = reach(policy.reclaim, priority) if queue.parent else NOBODY
    others = full if within or settings.fair_sharing else min(full, borrowing_reach(policy, priority))
    share = node_share = None
    # In its own quota it reclaims whatever the shares, and under a cohort it is the cohort's share that counts.
    reclaims = any(v <= standing.now[cell].unused for cell, v in usage.items() if cell in queue.line.scarce)
    if settings.fair_sharing and queue.tree.root.height == 1 and not reclaims and not queue.within(usage):
        share = least_share(queue, usage, standing.freed)
        node_share = None if anywhere else least_share(queue, usage, {})
    if others != NOBODY or standing.own:
        yield Prey(queue.tree, lender, loan, () if anywhere else requests, standing.own, others, share, node_share)
    if full > others and lender.parent:
        yield Prey(queue.tree, lender, loan, (), standing.own, full, covered=True)
