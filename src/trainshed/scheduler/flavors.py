"""Choosing a flavor for each resource group of each pod set."""

from collections.abc import Callable, Container, Mapping, Sequence
from enum import IntEnum

from msgspec import Struct

from trainshed.scheduler.matching import compatible, untolerated
from trainshed.scheduler.nodes import Constraints, Request
from trainshed.scheduler.queues import ClusterQueue
from trainshed.scheduler.quota import Usage
from trainshed.scheduler.reasons import (
    FlavorRefusal,
    LabelsConflict,
    OtherPool,
    TopologyMismatch,
    UncoveredResource,
    UntoleratedTaint,
)
from trainshed.scheduler.specs import (
    PODS,
    Cell,
    FlavorSpec,
    Fungibility,
    PodSet,
    PoolSpec,
    ResourceGroup,
    TopologySpec,
    WorkloadSpec,
)

Resume = tuple[int, ...]
"""For each slot, the position of the flavor at which the next scan begins."""


class Catalog:
    """The flavors and topologies that exist."""

    def __init__(self) -> None:
        self.flavors: dict[str, FlavorSpec] = {}
        self.topologies: dict[str, TopologySpec] = {}

    def levels(self, flavor: FlavorSpec) -> tuple[str, ...]:
        return self.topologies[flavor.topology].levels if flavor.topology else ()


class Option(Struct):
    position: int
    flavor: FlavorSpec
    usage: Usage
    refusal: FlavorRefusal | None
    """Why the pods may not use this flavor at all."""


class Slot(Struct):
    """One choice of flavor: for a resource group, and a pod set or a group of them."""

    pod_sets: tuple[int, ...]
    resources: tuple[str, ...]
    options: list[Option]


class Demand:
    """What a workload asks of an active ClusterQueue, at given pod counts. It holds until either's spec changes."""

    def __init__(self, spec: WorkloadSpec, counts: tuple[int, ...], queue: ClusterQueue, catalog: Catalog) -> None:
        self.pod_sets = spec.pod_sets
        self.placed = spec.placed
        self.pool = "" if spec.pool == queue.name else spec.pool
        """The pool that it is kept to."""
        self.counts = counts
        self.queue = queue
        self.catalog = catalog
        self.slots: list[Slot] = []
        self._constraints: dict[tuple[int, tuple[str, ...]], Constraints | None] = {}
        self.uncovered: UncoveredResource | None = None
        groups = queue.spec.groups
        covered = {resource for group in groups for resource in group.resources}
        self.totals: list[dict[str, int]] = []
        """By pod set, of the resources that the queue covers."""
        units: dict[str | int, list[int]] = {}
        for index, (pod_set, count) in enumerate(zip(spec.pod_sets, counts, strict=True)):
            totals = {}
            for resource, amount in pod_set.requests.items():
                if resource in covered:
                    totals[resource] = amount * count
                elif amount * count:
                    self.uncovered = self.uncovered or UncoveredResource(pod_set.name, resource)
            self.totals.append(totals | {PODS: count} if PODS in covered else totals)
            units.setdefault((pod_set.topology and pod_set.topology.group) or index, []).append(index)
        in_one_pool = queue.spec.policy or (queue.pooled and spec.placed)
        for unit in [list(range(len(counts)))] if in_one_pool else units.values():
            for group in groups:
                self._add_slot(tuple(unit), group)
        self.usable = [[option.usage for option in slot.options if not option.refusal] for slot in self.slots]
        """By slot, the usage in each flavor that the pods may use."""
        self.partial = any(pod_set.min_count is not None for pod_set in spec.pod_sets)
        self.choices = sum(len(slot.options) - 1 for slot in self.slots)
        """How many times a scan can be resumed before it has seen every flavor."""

    def _add_slot(self, unit: tuple[int, ...], group: ResourceGroup) -> None:
        amounts: dict[str, int] = {}
        for index in unit:
            for resource, amount in self.totals[index].items():
                if resource in group.resources:
                    amounts[resource] = amounts.get(resource, 0) + amount
        if not amounts:
            return
        options = []
        for position, quotas in enumerate(group.flavors):
            flavor = self.catalog.flavors[quotas.flavor]
            usage = {Cell(flavor.name, resource): amount for resource, amount in amounts.items() if amount}
            refusal = next(filter(None, (self._refusal(self.pod_sets[i], flavor, group) for i in unit)), None)
            options.append(Option(position, flavor, usage, refusal))
        self.slots.append(Slot(unit, tuple(amounts), options))

    def _refusal(self, pod_set: PodSet, flavor: FlavorSpec, group: ResourceGroup) -> FlavorRefusal | None:
        if self.pool and flavor.name != self.pool and group.lists(self.pool):
            return OtherPool(flavor.name, self.pool)
        wish = pod_set.topology
        if wish and flavor.topology:
            levels = self.catalog.levels(flavor)
            for level in (wish.required, wish.preferred, *(s.level for s in wish.slices)):
                if level and level not in levels:
                    return TopologyMismatch(flavor.name, level, has_topology=True)
        elif wish and any(resource in pod_set.requests for resource in group.resources):
            return TopologyMismatch(flavor.name, None, has_topology=False)
        elif flavor.topology and not (self.placed or self.queue.all_topology):
            return TopologyMismatch(flavor.name, None, has_topology=True)
        if flavor.taints and (taint := untolerated(flavor.taints, pod_set.tolerations + flavor.tolerations)):
            return UntoleratedTaint(flavor.name, taint)
        return (
            None if not flavor.node_labels or compatible(pod_set, flavor.node_labels) else LabelsConflict(flavor.name)
        )

    def total(self, resource: str) -> int:
        return sum(p.requests.get(resource, 0) * count for p, count in zip(self.pod_sets, self.counts, strict=True))

    def request(self, index: int) -> Request:
        return (*(item for item in self.pod_sets[index].requests.items() if item[1]), (PODS, 1))

    def constraints(self, index: int, flavors: Sequence[FlavorSpec]) -> Constraints | None:
        """Which nodes a pod set may use in these flavors. None if it needs no nodes of us."""
        key = index, tuple([flavor.name for flavor in flavors])
        if key not in self._constraints:
            self._constraints[key] = self._constrain(index, flavors)
        return self._constraints[key]

    def _constrain(self, index: int, flavors: Sequence[FlavorSpec]) -> Constraints | None:
        levels = next(filter(None, map(self.catalog.levels, flavors)), ())
        if not self.counts[index] or not (self.placed or levels):
            return None
        pod_set = self.pod_sets[index]
        labels, tolerations = set(pod_set.node_selector.items()), pod_set.tolerations
        for flavor in flavors:
            labels.update(flavor.node_labels.items())
            tolerations += flavor.tolerations
        pool = self._pool_of(flavors) if self.queue.pooled else None
        return Constraints(tuple(sorted(labels)), pod_set.affinity, tolerations, levels, pool)

    def _pool_of(self, flavors: Sequence[FlavorSpec]) -> PoolSpec | None:
        """Pods that ask for nothing get no flavor, and go where they would if they did."""
        if not flavors:
            usual = self.catalog.flavors[self.queue.spec.groups[0].flavors[0].flavor]
            flavors = [self.catalog.flavors.get(self.pool, usual)]
        return next((flavor.pool for flavor in flavors if flavor.pool), None)


class Grade(IntEnum):
    NO_FIT = 0
    NO_CANDIDATES = 1
    PREEMPT = 2
    """It fits once victims have gone, and one is in the same queue."""
    RECLAIM = 3
    FIT = 4


Mark = tuple[Grade, int]
"""A grade, and a borrowing distance."""


class Assignment:
    """The flavors chosen so far."""

    def __init__(self, demand: Demand) -> None:
        self.demand = demand
        self.options: list[Option] = []
        """By slot. Fewer than the slots if one found no flavor."""
        self.usage: dict[Cell, int] = {}
        self.short: list[Cell] = []
        self.distance = 0
        self.resume: Resume | None = None
        """Set if a scan stopped before the last flavor."""

    @property
    def stuck(self) -> Slot | None:
        slots = self.demand.slots
        return slots[len(self.options)] if len(self.options) < len(slots) else None

    def take(self, option: Option) -> None:
        """For the next slot."""
        self.options.append(option)
        for cell, amount in option.usage.items():
            self.usage[cell] = self.usage.get(cell, 0) + amount

    def chosen(self, index: int) -> list[tuple[Slot, FlavorSpec]]:
        """Of one pod set."""
        pairs = zip(self.demand.slots, self.options, strict=False)
        return [(slot, option.flavor) for slot, option in pairs if index in slot.pod_sets]


def assign(
    demand: Demand,
    mark: Callable[[Cell, int], Mark],
    has_nodes: Callable[[Slot, FlavorSpec], bool],
    resume: Resume | None,
    banned: Container[tuple[int, int]],
) -> Assignment:
    """Scan each slot's flavors in order, as Kueue does: no backtracking. `banned` holds slot and flavor positions."""
    assignment = Assignment(demand)
    policy = demand.queue.spec.fungibility
    stops: list[int] = []
    for number, slot in enumerate(demand.slots):
        best: tuple[tuple[int, ...], Option, Mapping[Cell, Mark]] | None = None
        stop = 0
        for option in slot.options[resume[number] :] if resume else slot.options:
            if option.refusal or (number, option.position) in banned:
                continue
            marks = _marks(option, assignment.usage, mark)
            if marks is None:
                continue
            if len(slot.options) == 1:
                best = (), option, marks
                break
            scores = [*marks.values(), (Grade.FIT if has_nodes(slot, option.flavor) else Grade.PREEMPT, 0)]
            worst = min(scores[:-1] or scores, key=lambda score: _merit(score, policy))
            grade = min(grade for grade, _ in scores)
            merit = _merit((min(worst[0], scores[-1][0]), worst[1]), policy)
            if _good_enough(grade, worst[1], policy):
                best, stop = (merit, option, marks), (option.position + 1) % len(slot.options)
                break
            if best is None or merit > best[0]:
                best = merit, option, marks
        if best is None:
            # Kueue forgets the whole pod set's progress when one of its groups finds no flavor.
            stops = [s if demand.slots[n].pod_sets != slot.pod_sets else 0 for n, s in enumerate(stops)]
            break
        stops.append(stop)
        assignment.options.append(best[1])
        for cell, (grade, distance) in best[2].items():
            assignment.usage[cell] = assignment.usage.get(cell, 0) + best[1].usage[cell]
            assignment.distance = max(assignment.distance, distance)
            if grade is not Grade.FIT and cell not in assignment.short:
                assignment.short.append(cell)
    if any(stops):
        assignment.resume = (*stops, *[0] * (len(demand.slots) - len(stops)))
    return assignment


def _marks(option: Option, taken: Usage, mark: Callable[[Cell, int], Mark]) -> dict[Cell, Mark] | None:
    marks = {}
    for cell, amount in option.usage.items():
        marks[cell] = mark(cell, amount + taken.get(cell, 0))
        if marks[cell][0] is Grade.NO_FIT:
            return None
    return marks


def _merit(mark: Mark, policy: Fungibility) -> tuple[int, ...]:
    grade, distance = mark
    hopeful = grade > Grade.NO_CANDIDATES
    return (hopeful, -distance, grade) if policy.prefer_preemption else (hopeful, grade, -distance)


def _good_enough(grade: Grade, distance: int, policy: Fungibility) -> bool:
    return not (
        grade is Grade.NO_CANDIDATES
        or (grade is not Grade.FIT and policy.try_next_when_preempting)
        or (distance > 0 and policy.try_next_when_borrowing)
    )
