"""Where the waiting gangs would run if the pools grew: a what-if that seats them, in order, on machines to come."""

import heapq
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import islice, product

from msgspec import Struct, structs

from trainshed.scheduler.flavors import Assignment, Demand
from trainshed.scheduler.fleets import Fleet, Stage
from trainshed.scheduler.lines import Line, Shape
from trainshed.scheduler.nodes import Node, Overlay, add
from trainshed.scheduler.placement import Ask, Seats, Unplaced, place, without
from trainshed.scheduler.planning import Planner
from trainshed.scheduler.pools import AUX, of_pool
from trainshed.scheduler.queues import ClusterQueue
from trainshed.scheduler.reasons import AwaitingMachines, Growth
from trainshed.scheduler.specs import PODS, Amounts, Fit, NodeSpec, PoolSpec, WorkloadSpec
from trainshed.scheduler.state import State
from trainshed.scheduler.victims import Trial
from trainshed.scheduler.workloads import Rank, Workload

_MIXTURES = 16
"""How many ways to give a gang's pod sets different flavors are tried."""
_ANY_NUMBER = 2**31


class Forecast(Struct):
    launch: Counter[str]
    """By pool."""
    needed: set[str]
    """The nodes that a gang would use. A machine that is starting or closed goes by its `stand_in`."""
    reasons: dict[Workload | Shape, AwaitingMachines]
    """A shape's is for those of its members that have none of their own."""


def stand_in(pool: str, machine: str) -> str:
    """No real node can have this name."""
    return f"~{pool}/{machine}"


def forecast(state: State, fleets: Mapping[str, Fleet], newcomer: tuple[Workload, Demand] | None = None) -> Forecast:
    """Seat those in line, and then the newcomer. The state is left as it was."""
    with ExitStack() as undo:
        packing = _Packing(state, fleets, undo)
        packing.seat_lines()
        if newcomer and packing.concerns(newcomer[1]):
            packing.seat(*newcomer)
        return packing.result


class _Packing:
    def __init__(self, state: State, fleets: Mapping[str, Fleet], undo: ExitStack) -> None:
        self.state, self.fleets, self.undo = state, dict(sorted(fleets.items())), undo
        self.result = Forecast(Counter(), set(), {})
        self.overlay: Overlay = dict(state.nodes.planned)
        self.imagined: dict[Node, str] = {}
        """The pool of each node that is yet to come."""
        self.spare: dict[str, list[Node]] = {pool: [] for pool in fleets}
        """Imagined nodes that nobody uses. They have room only in an overlay that gives them some."""
        self.ahead: defaultdict[ClusterQueue, list[tuple[WorkloadSpec, int]]] = defaultdict(list)
        """Those seated so far, each with its GPUs."""
        self.trial = undo.enter_context(Trial())
        for pool, fleet in self.fleets.items():
            for machine in fleet.machines:
                if machine.stage in (Stage.STARTING, Stage.CLOSED):
                    self._settle(self._imagine(pool, machine.name), self._room(pool))

    def concerns(self, demand: Demand) -> bool:
        flavors = [option.flavor for slot in demand.slots for option in slot.options if not option.refusal]
        served = any(fleet.spec.serves(flavor) for fleet in self.fleets.values() for flavor in flavors)
        return served and not demand.uncovered

    def seat_lines(self) -> None:
        """Each line in its own order, and between lines by rank."""
        lines = []
        for queue in self.state.hierarchy.queues.values():
            if shapes := [shape for shape in queue.line.shapes.values() if self.concerns(shape.demand)]:
                queue.tree.index_borrowers()
                lines.append(self._seat_line(queue.line, shapes))
        for _ in heapq.merge(*lines):
            pass

    def _seat_line(self, line: Line, shapes: list[Shape]) -> Iterator[Rank]:
        """Yields before each turn. When one member of a shape finds no seat none would, so a long line costs little."""
        turns = [(line.order(shape.members[0]), 0, shape) for shape in shapes]
        heapq.heapify(turns)
        stuck: list[Workload] = []
        while turns:
            _, position, shape = heapq.heappop(turns)
            workload = shape.members[position]
            if any(line.holds_up(first, workload) for first in stuck):
                continue
            yield workload.rank
            if self.seat(workload, shape.demand):
                if position + 1 < len(shape.members):
                    heapq.heappush(turns, (line.order(shape.members[position + 1]), position + 1, shape))
                continue
            if reason := self.result.reasons.pop(workload, None):
                self.result.reasons[shape] = reason
            capped = Planner(self.state, workload, shape.demand).cap(shape.demand, self.ahead[shape.queue])
            if line.may_hold_up(shape) and not capped:
                stuck.append(workload)

    def seat(self, workload: Workload, demand: Demand) -> bool:
        """Machines that are paid for come first, in any flavor. Only then does a pool grow, the first that can."""
        planner = Planner(self.state, workload, demand)
        hindrances: list[AwaitingMachines] = []
        for size in self._sizes(workload, demand):
            for grow in (False, True):
                for assignment in assignments(size):
                    outcome = self._try(planner, assignment, grow=grow)
                    if outcome is True:
                        return True
                    if grow and outcome:
                        hindrances.append(outcome)
        if hindrances:
            self.result.reasons[workload] = min(hindrances, key=lambda reason: list(Growth).index(reason.growth))
        return False

    def _sizes(self, workload: Workload, demand: Demand) -> Iterator[Demand]:
        yield demand
        if demand.partial:
            pairs = zip(demand.pod_sets, demand.counts, strict=True)
            least = tuple(min(count, pod_set.min_count or count) for pod_set, count in pairs)
            yield Demand(workload.spec, least, demand.queue, self.state.catalog)

    def _try(self, planner: Planner, assignment: Assignment, *, grow: bool) -> bool | AwaitingMachines:
        asks = planner.asks(assignment)
        pools = [pool for pool in self.fleets if any(self._suits(pool, assignment, ask) for ask in asks)]
        capped = planner.cap(assignment.demand, self.ahead[planner.queue])
        victims = None if capped else planner.quota_victims(assignment.usage)
        if victims is None or not victims.rules.keys().isdisjoint(self.trial.gone):
            return bool(pools) and self._reason(pools[0], Growth.NO_QUOTA)
        overlay = dict(self.overlay)
        for victim in victims.rules:
            for node in victim.nodes:
                overlay[node] = free = dict(overlay.get(node, node.free))
                add(free, node.held_by(victim), 1)
        pods = sum(ask.count for ask in asks)
        counts = {pool: min(pods, self._headroom(pool)) for pool in pools} if grow else {}
        open_counts = {pool: n for pool, n in counts.items() if not self.fleets[pool].paused(self.state.now)}
        if self._seats(asks, overlay, open_counts) is None:
            if counts != open_counts and self._seats(asks, overlay, counts) is not None:
                return self._reason(next(pool for pool in counts if pool not in open_counts), Growth.FAILING)
            return bool(pools) and self._reason(pools[0], Growth.AT_MAXIMUM)
        for victim, rule in victims.rules.items():
            self.trial.remove(victim, rule)
        self._take_quota(planner.workload, assignment)
        self._take_seats(planner.workload, asks, overlay, self._fewest(asks, overlay, open_counts))
        return True

    def _suits(self, pool: str, assignment: Assignment, ask: Ask) -> bool:
        spec = self.fleets[pool].spec
        flavors = (flavor for _, flavor in assignment.chosen(ask.index))
        return any(map(spec.serves, flavors)) and ask.selection.constraints.allows(self._node(pool, stand_in(pool, "")))

    def _headroom(self, pool: str) -> int:
        fleet = self.fleets[pool]
        return max(0, fleet.spec.maximum - len(fleet.machines) - self.result.launch[pool])

    def _room(self, pool: str) -> Amounts:
        aux = {of_pool(AUX, pool): rules.max_aux} if (rules := self._rules(pool)) else {}
        return {PODS: _ANY_NUMBER, **aux, **self.fleets[pool].shape}

    def _rules(self, pool: str) -> PoolSpec | None:
        flavor = self.state.catalog.flavors.get(pool)
        return flavor.pool if flavor else None

    def _node(self, pool: str, name: str) -> NodeSpec:
        """With no room of its own."""
        return structs.replace(self.fleets[pool].spec.node(name, {PODS: 0}), pool=self._rules(pool))

    def _imagine(self, pool: str, name: str) -> Node:
        nodes = self.state.nodes
        node = nodes.named(stand_in(pool, name))
        nodes.describe(node, self._node(pool, node.name))
        self.undo.callback(nodes.describe, node, None)
        self.imagined[node] = pool
        return node

    def _settle(self, node: Node, free: Amounts) -> None:
        """Give an imagined node its room in the index, as every placement has to sort the whole overlay."""
        room = self._room(self.imagined[node])
        used = {resource: amount - free[resource] for resource, amount in room.items()}
        self.state.nodes.describe(node, structs.replace(node.spec, allocatable=room, used_by_others=used))

    def _grown(self, overlay: Overlay, counts: Mapping[str, int]) -> Overlay:
        grown = dict(overlay)
        for pool, count in counts.items():
            spare = self.spare[pool]
            while len(spare) < count:
                spare.append(self._imagine(pool, f"~{len(self.imagined)}"))
            grown |= dict.fromkeys(spare[:count], self._room(pool))
        return grown

    def _seats(self, asks: list[Ask], overlay: Overlay, counts: Mapping[str, int]) -> Seats | None:
        found = place(asks, self._grown(overlay, counts), Fit.BEST)
        return None if isinstance(found, Unplaced) else found

    def _fewest(self, asks: list[Ask], overlay: Overlay, counts: dict[str, int]) -> dict[str, int]:
        """Of so many new machines by pool, which are enough, the fewest that still are."""

        def fewest_in(pool: str) -> int:
            def enough(count: int) -> bool:
                return self._seats(asks, overlay, counts | {pool: count}) is not None

            return bisect_left(range(counts[pool]), True, key=enough)

        for pool in reversed(list(counts)):
            counts[pool] = fewest_in(pool)
        return counts

    def _take_quota(self, workload: Workload, assignment: Assignment) -> None:
        queue = assignment.demand.queue
        queue.charge(assignment.usage, 1)
        self.undo.callback(queue.charge, assignment.usage, -1)
        self.ahead[queue].append((workload.spec, assignment.demand.total(self.state.settings.gpu)))

    def _take_seats(self, workload: Workload, asks: list[Ask], overlay: Overlay, counts: Mapping[str, int]) -> None:
        seats = self._seats(asks, overlay, counts)
        assert seats is not None
        left = without(self._grown(overlay, counts), asks, seats)
        self.overlay = {node: free for node, free in left.items() if node not in self.imagined}
        for node in filter(self.imagined.__contains__, left):
            self._settle(node, left[node])
        for pool, count in counts.items():
            del self.spare[pool][:count]
            self.result.launch[pool] += count
        used = dict.fromkeys(node for nodes in seats.values() for node in nodes)
        self.result.needed.update(node.name for node in used)
        if awaited := Counter(self.imagined[node] for node in used if node in self.imagined):
            ((pool, count),) = awaited.most_common(1)
            self.result.reasons[workload] = self._reason(pool, Growth.STARTING, count)

    def _reason(self, pool: str, growth: Growth, count: int = 0) -> AwaitingMachines:
        fleet = self.fleets[pool]
        error = fleet.failure.error if fleet.failure else ""
        return AwaitingMachines(pool, growth, count, fleet.spec.maximum, fleet.shape, error, fleet.retry_at)


def assignments(demand: Demand) -> Iterator[Assignment]:
    """The whole gang in its first flavor, then in its second, and so on; after those, mixtures."""
    usable = [[option for option in slot.options if not option.refusal] for slot in demand.slots]
    if not all(usable):
        return
    depth = max(map(len, usable), default=0)
    even = [tuple(min(position, len(options) - 1) for options in usable) for position in range(depth)]
    mixed = islice(product(*(range(len(options)) for options in usable)), _MIXTURES)
    for positions in dict.fromkeys([*even, *mixed]):
        assignment = Assignment(demand)
        for options, position in zip(usable, positions, strict=True):
            assignment.take(options[position])
        yield assignment
