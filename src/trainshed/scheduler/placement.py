"""Finding a node for every pod of a gang."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import itemgetter

from msgspec import Struct

from trainshed.scheduler.nodes import Node, Overlay, Request, Selection, add, room
from trainshed.scheduler.specs import HOSTNAME, Amounts, Fit, TopologyRequest
from trainshed.scheduler.topology import Path, Room
from trainshed.scheduler.workloads import Workload

Seats = dict[int, list[Node]]
"""By the index of the pod set, a node for each pod."""


class Ask(Struct, eq=False):
    """One pod set that needs nodes."""

    index: int
    count: int
    request: Request
    selection: Selection
    topology: TopologyRequest | None
    """Set if its flavor has a topology."""

    def depth(self, level: str | None) -> int:
        """Of the level's domains, below the root at 0."""
        return self.selection.constraints.levels.index(level) + 1 if level else 0

    def slices(self) -> dict[int, int]:
        return {self.depth(s.level): s.size for s in reversed(self.topology.slices)} if self.topology else {}

    def padded(self) -> int:
        """A last slice that is short takes the room of a whole one."""
        return self.count + -self.count % max(self.slices().values(), default=1)

    def survey(self, overlay: Overlay, within: Path = ()) -> Room:
        paths = self.selection.paths
        nodes = ((paths[node], node, pods) for node, pods in self.selection.with_room(self.request, overlay))
        return Room.survey((n for n in nodes if n[0][: len(within)] == within) if within else nodes, self.slices())

    def domains(self, overlay: Overlay, depth: int) -> Iterator[Room]:
        """Those at one depth that can hold all the pods, tightest first. Only those reached are surveyed."""
        paths, slices, count = self.selection.paths, self.slices(), self.padded()
        if slices:
            yield from (domain for domain in self.survey(overlay).at(depth) if domain.pods >= count)
            return
        members: defaultdict[Path, list[tuple[Node, int]]] = defaultdict(list)
        for found in self.selection.with_room(self.request, overlay):
            members[paths[found[0]][:depth]].append(found)
        for pods, path in sorted((sum(map(itemgetter(1), nodes)), path) for path, nodes in members.items()):
            if pods >= count:
                yield Room.survey(((paths[node], node, each) for node, each in members[path]), slices).at(depth)[0]


class Unplaced(Struct):
    ask: Ask
    overlay: Overlay
    """With the pod sets that were placed before it."""


def place(asks: Sequence[Ask], overlay: Overlay, fit: Fit) -> Seats | Unplaced:
    """Place the pod sets one after another, largest pods first. One that fails is tried again at the front."""
    groups: dict[str | int, list[Ask]] = {}
    for ask in sorted(asks, key=_size, reverse=True) if len(asks) > 1 else asks:
        groups.setdefault((ask.topology and ask.topology.group) or ask.index, []).append(ask)
    order = list(groups.values())
    retries = len(order)
    while True:
        seats: Seats = {}
        left = overlay
        for group in order:
            found = _place_group(group, left) if group[0].topology else _place_anywhere(group[0], left, fit)
            if found is None:
                break
            seats |= found
            if group is not order[-1]:
                left = without(left, group, found)
        else:
            return seats
        if group is order[0] or not retries:
            return Unplaced(group[0], left)
        retries -= 1
        order.remove(group)
        order.insert(0, group)


def _size(ask: Ask) -> tuple[int, ...]:
    amounts = dict(ask.request)
    return amounts.get(ask.selection.gpu, 0), amounts.get("cpu", 0), amounts.get("memory", 0), ask.count


def without(overlay: Overlay, asks: Sequence[Ask], seats: Seats) -> Overlay:
    left = dict(overlay)
    for ask in asks:
        for node, pods in Counter(seats[ask.index]).items():
            left[node] = free = dict(left.get(node, node.free))
            add(free, dict(ask.request), -pods)
    return left


def _place_anywhere(ask: Ask, overlay: Overlay, fit: Fit) -> Seats | None:
    if pool := ask.selection.constraints.pool:
        fit = pool.fit
    found = ask.selection.with_room(ask.request, overlay, fit)
    nodes: list[Node] = []
    if fit is Fit.BEST:
        for node, pods in found:
            nodes += [node] * min(pods, ask.count - len(nodes))
            if len(nodes) == ask.count:
                return {ask.index: nodes}
        return None
    emptiest = list(islice(found, ask.count))
    rounds = 0
    while emptiest and len(nodes) < ask.count:
        nodes += [node for node, _ in emptiest[: ask.count - len(nodes)]]
        rounds += 1
        emptiest = [(node, pods) for node, pods in emptiest if pods > rounds]
    return {ask.index: sorted(nodes, key=lambda node: node.name)} if len(nodes) == ask.count else None


def _place_group(group: list[Ask], overlay: Overlay) -> Seats | None:
    """Put pod sets in one domain: the tightest at the level asked for or, if that is only preferred, a wider one."""
    main, wish = group[0], group[0].topology
    assert wish
    level = wish.required or wish.preferred
    if not level and len(group) == 1:
        return _pack(main, overlay)
    for depth in [main.depth(level)] if wish.required else range(main.depth(level), -1, -1):
        for domain in main.domains(overlay, depth):
            if seats := _fill(domain, group, overlay):
                return seats
    return None


def _pack(ask: Ask, overlay: Overlay) -> Seats | None:
    """Unconstrained: the tightest lowest domain that holds all the pods, or else the fullest ones first."""
    levels, paths = ask.selection.constraints.levels, ask.selection.paths
    if ask.slices() or levels[-1] != HOSTNAME:
        everywhere = ask.survey(overlay)
        if everywhere.pods < ask.padded():
            return None
        return {ask.index: everywhere.pack(ask.padded(), min(ask.slices(), default=len(levels)))[: ask.count]}
    # The lowest domains are nodes, which the index has in that order already.
    together = tuple((resource, amount * ask.count) for resource, amount in ask.request)
    for node, _ in ask.selection.with_room(together, overlay):
        return {ask.index: [node] * ask.count}
    seats = _place_anywhere(ask, overlay, Fit.BEST)
    return seats and {ask.index: sorted(seats[ask.index], key=paths.__getitem__)}


def _fill(domain: Room, group: list[Ask], overlay: Overlay) -> Seats | None:
    seats: Seats = {}
    within = domain.path
    for position, ask in enumerate(group):
        if position:
            overlay = without(overlay, [group[position - 1]], seats)
            domain = ask.survey(overlay, within)
        if domain.pods < ask.padded():
            return None
        seats[ask.index] = domain.spread(ask.padded())[: ask.count]
    return seats


class Vacancy:
    """The nodes as they would be without some workloads.

    A search tries thousands of evictions, so it keeps count of how many pods each domain could take, and works out
    a placement only when the counts allow one.
    """

    def __init__(self, asks: Sequence[Ask], planned: Overlay, fit: Fit) -> None:
        self.asks = asks
        self.fit = fit
        self.overlay: dict[Node, Amounts] = dict(planned)
        self._depths = [ask.depth(ask.topology.required if ask.topology else None) for ask in asks]
        self._pods: list[dict[Path, int]] = [{} for _ in asks]
        self._roomy = [0] * len(asks)
        """By pod set, how many domains have room for it."""
        for position, ask in enumerate(asks):
            for node, pods in ask.selection.with_room(ask.request, planned):
                self._count(position, node, pods)
                # Evictions only add room, so what suffices now always will.
                if self._roomy[position]:
                    break

    def _count(self, position: int, node: Node, change: int) -> None:
        ask, pods = self.asks[position], self._pods[position]
        domain = ask.selection.paths[node][: self._depths[position]]
        before = pods.get(domain, 0)
        pods[domain] = before + change
        self._roomy[position] += (before + change >= ask.count) - (before >= ask.count)

    def matters(self, workload: Workload) -> bool:
        return any(node in ask.selection.paths for node in workload.nodes for ask in self.asks)

    def vacate(self, workload: Workload, sign: int = 1) -> None:
        """Free a workload's room, or with `sign` -1 put it back."""
        for node in workload.nodes:
            before = self.overlay.get(node, node.free)
            self.overlay[node] = after = dict(before)
            add(after, node.held_by(workload), sign)
            for position, ask in enumerate(self.asks):
                if node in ask.selection.paths and (change := room(after, ask.request) - room(before, ask.request)):
                    self._count(position, node, change)

    @property
    def promising(self) -> bool:
        return all(self._roomy)

    def suffices(self) -> bool:
        """For one pod set without slices, the counts are the whole truth."""
        if not self.promising:
            return False
        return (len(self.asks) == 1 and not self.asks[0].slices()) or self.seats() is not None

    def seats(self) -> Seats | None:
        found = place(self.asks, self.overlay, self.fit) if self.promising else None
        return None if isinstance(found, Unplaced) else found
