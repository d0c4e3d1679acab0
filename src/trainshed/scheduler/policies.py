"""A pool's policy, as the order of its queue's line and a rule about victims in that queue.

Jobs with GPUs and jobs without never hold each other up, and never evict each other.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from operator import attrgetter

from trainshed.scheduler.lines import Line, Order, Shape
from trainshed.scheduler.offers import Bid, offers
from trainshed.scheduler.pools import slots
from trainshed.scheduler.queues import ClusterQueue
from trainshed.scheduler.reasons import Wait
from trainshed.scheduler.specs import Policy, Preempt, WorkloadSpec
from trainshed.scheduler.workloads import Phase, Workload

Age = tuple[int, str]


def line_for(queue: ClusterQueue, gpu: str, clock: Callable[[], int]) -> Line:
    if queue.spec.policy is None:
        return Line()
    lines = {Policy.PRIORITY: PriorityLine, Policy.ROUND_ROBIN: RoundRobinLine, Policy.FAIR_SHARE: FairShareLine}
    return lines[queue.spec.policy](queue, gpu, clock)


class PoolLine(Line):
    def __init__(self, queue: ClusterQueue, gpu: str, clock: Callable[[], int]) -> None:
        super().__init__()
        self.queue, self.gpu, self.clock = queue, gpu, clock

    def is_aux(self, spec: WorkloadSpec) -> bool:
        return not slots(spec, self.gpu)

    def lane(self, spec: WorkloadSpec) -> Hashable | None:
        """A workload that waits for room holds up those of its lane that it `outranks`."""
        return None

    def outranks(self, stuck: Workload, other: Workload) -> bool:
        return stuck.rank < other.rank

    def first(self) -> Shape | None:
        stuck = self._stuck()
        free = (shape for shape in self._contenders if not self._blocker(shape.members[0], stuck))
        return min(free, key=lambda shape: self.order(shape.members[0]), default=None)

    def blocker(self, workload: Workload) -> Workload | None:
        return self._blocker(workload, self._stuck())

    def may_hold_up(self, shape: Shape) -> bool:
        return shape.wait in (None, Wait.QUOTA, Wait.NODES) and self.lane(shape.members[0].spec) is not None

    def holds_up(self, stuck: Workload, other: Workload) -> bool:
        return self.lane(stuck.spec) == self.lane(other.spec) and self.outranks(stuck, other)

    def may_displace(self, preemptor: WorkloadSpec, victim: Workload) -> bool:
        return self.is_aux(preemptor) == self.is_aux(victim.spec)

    def count_ahead(self, workload: Workload) -> int:
        mine = self.order(workload)
        return sum(bisect_left(shape.members, mine, key=self.order) for shape in self.shapes.values())

    def _stuck(self) -> dict[Hashable, Workload]:
        """The first of each lane that waits for room. One that is too large for the pool holds up nobody."""
        shapes = (shape for shape in self.shapes.values() if shape.parked and shape.wait in (Wait.QUOTA, Wait.NODES))
        firsts = (shape.members[0] for shape in sorted(shapes, key=attrgetter("rank"), reverse=True))
        return {lane: first for first in firsts if (lane := self.lane(first.spec)) is not None}

    def _blocker(self, workload: Workload, stuck: dict[Hashable, Workload]) -> Workload | None:
        first = stuck.get(self.lane(workload.spec))
        return first if first and self.outranks(first, workload) else None


class PriorityLine(PoolLine):
    """Less urgent work may use room that is idle only if it can be made to give it back."""

    def lane(self, spec: WorkloadSpec) -> Hashable | None:
        return self.is_aux(spec) if self.queue.spec.preemption.within_queue is Preempt.NEVER else None

    def outranks(self, stuck: Workload, other: Workload) -> bool:
        return stuck.spec.priority > other.spec.priority


@dataclass
class Group:
    """The jobs with GPUs that share a group's name, or one job that names none."""

    age: Age
    newest: WorkloadSpec
    """Its weight and cap are the group's."""
    holders: dict[Workload, int] = field(default_factory=dict)
    """With the GPUs of each, in the planned book."""
    held: int = 0
    waiting: list[int] = field(default_factory=list)
    offer: int = 0


def group_key(spec: WorkloadSpec) -> Hashable:
    """The user is part of it, or anyone could join another's group and lower its weight."""
    return (spec.namespace, spec.user, spec.share.group) if spec.share.group else spec.uid


def _age(spec: WorkloadSpec) -> Age:
    return spec.created, spec.uid


class GroupedLine(PoolLine):
    """Groups take turns. Priority decides only the order within one."""

    def __init__(self, queue: ClusterQueue, gpu: str, clock: Callable[[], int]) -> None:
        super().__init__(queue, gpu, clock)
        self._counted: tuple[int, WorkloadSpec | None] | None = None
        self._groups: dict[Hashable, Group] = {}
        self._members: set[str] = set()

    def likeness(self, spec: WorkloadSpec) -> Hashable:
        return spec.share

    def group_of(self, spec: WorkloadSpec) -> Group:
        """A workload that is only being previewed is counted as if it waited."""
        if self._counted != (self.changes, None) and self._counted != (self.changes, spec):
            self._count(None)
        if spec.uid not in self._members:
            self._count(spec)
        return self._groups[group_key(spec)]

    def _count(self, stranger: WorkloadSpec | None) -> None:
        self._counted, self._groups, self._members = (self.changes, stranger), {}, set()
        alike = [[workload.spec for workload in shape.members] for shape in self.shapes.values()]
        for workload in self.queue.holders:
            if workload.phase is Phase.EVICTING:
                alike.append([workload.spec])
            elif workload.phase is not Phase.WAITING and (gpus := self._held_by(workload)):
                group = self._join(workload.spec)
                group.holders[workload] = gpus
                group.held += gpus
        for specs in [*alike, [stranger]] if stranger else alike:
            if gpus := slots(specs[0], self.gpu):
                for spec in specs:
                    self._join(spec).waiting.append(gpus)

    def _held_by(self, holder: Workload) -> int:
        if holder.phase is Phase.WAITING:
            return slots(holder.spec, self.gpu)
        return sum(amount for cell, amount in holder.usage.items() if cell.resource == self.gpu)

    def _join(self, spec: WorkloadSpec) -> Group:
        self._members.add(spec.uid)
        key, age = group_key(spec), _age(spec)
        if (group := self._groups.get(key)) is None:
            group = self._groups[key] = Group(age, spec)
        elif age < group.age:
            group.age = age
        elif age > _age(group.newest):
            group.newest = spec
        return group


class RoundRobinLine(GroupedLine):
    """Each group starts one job in turn, the one that held least first. A round is all that starts in one second."""

    def lane(self, spec: WorkloadSpec) -> Hashable | None:
        return (group_key(spec), self.is_aux(spec)) if spec.share.group else None

    def order(self, workload: Workload) -> Order:
        spec = workload.spec
        if self.is_aux(spec) or not spec.share.group:
            return (0, 0, _age(spec)), workload.rank
        group, now = self.group_of(spec), self.clock()
        this_round = [gpus for holder, gpus in group.holders.items() if holder.admission.at == now]
        return (len(this_round), group.held - sum(this_round), group.age), workload.rank


class FairShareLine(GroupedLine):
    """A group may preempt to reach its offer, and use more than that while nobody who is due the room can."""

    rebalances = True

    def order(self, workload: Workload) -> Order:
        spec = workload.spec
        if self.is_aux(spec):
            return (False, 0, _age(spec)), workload.rank
        group = self.group_of(spec)
        return (not self._is_due(spec), group.held / group.newest.share.weight, group.age), workload.rank

    def may_displace(self, preemptor: WorkloadSpec, victim: Workload) -> bool:
        if self.is_aux(preemptor) or not self._is_due(preemptor):
            return False
        group = self._groups.get(group_key(victim.spec))
        return group is not None and victim in self._surplus(group)

    def over_cap(self, spec: WorkloadSpec, gpus: int) -> tuple[int, int] | None:
        cap = self._cap(spec)
        if cap is None or not gpus:
            return None
        # From the holders as they are, since a forecast adds to them.
        own = (w for w in self.queue.holders if group_key(w.spec) == group_key(spec))
        held = sum(self._held_by(w) for w in own if w.phase is not Phase.EVICTING)
        return (cap, held) if held + gpus > cap else None

    def _cap(self, spec: WorkloadSpec) -> int | None:
        return min(filter(None, (spec.share.max_slots, self.queue.spec.max_slots)), default=None)

    def _is_due(self, spec: WorkloadSpec) -> bool:
        group = self.group_of(spec)
        return group.held + slots(spec, self.gpu) <= group.offer

    def _surplus(self, group: Group) -> list[Workload]:
        """What the group must give up to be within its offer: first what would lose least work."""
        surplus, excess = [], group.held - group.offer
        for holder in sorted(group.holders, key=lambda w: (w.started, w.victim_rank())) if excess > 0 else ():
            if excess > 0:
                surplus.append(holder)
                excess -= group.holders[holder]
        return surplus

    def _count(self, stranger: WorkloadSpec | None) -> None:
        super()._count(stranger)
        groups = sorted(self._groups.values(), key=attrgetter("age"))
        # From the holders and not from the queue's book, which may hold a what-if.
        borrowed = sum(
            amount
            for group in groups
            for holder in group.holders
            for cell, amount in holder.usage.items()
            if cell.resource == self.gpu and not self.queue.quota.get(cell)
        )
        own = sum(amount for cell, amount in self.queue.quota.items() if cell.resource == self.gpu)
        for group, offer in zip(groups, offers(own + borrowed, list(map(self._bid, groups))), strict=True):
            group.offer = offer

    def _bid(self, group: Group) -> Bid:
        demand = group.held + sum(group.waiting)
        capped = min(demand, self._cap(group.newest) or demand)
        return Bid(group.newest.share.weight, min(group.held, capped), capped, min(group.waiting, default=0))
