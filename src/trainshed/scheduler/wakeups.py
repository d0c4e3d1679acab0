"""Which set-aside workloads to try again when room comes free.

While a tree has few shapes set aside, all of them are tried, as in Kueue. That costs too much when there are
thousands, so they are also filed by what they need. A *sweep* then goes through the files whose need could now be
met, best-ranked shape first and one shape a cycle. It ends as soon as the room is taken, and one failure speaks for
the same pod sets in every like queue.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable
from functools import cache, partial
from operator import itemgetter

from trainshed.scheduler.lines import Shape
from trainshed.scheduler.needs import Need, Standing, Turn, assess, standing
from trainshed.scheduler.nodes import Node
from trainshed.scheduler.preemptor import reach
from trainshed.scheduler.queues import ClusterQueue, Tree
from trainshed.scheduler.reasons import Wait
from trainshed.scheduler.specs import Settings

_TURN = itemgetter(0)
_PATIENCE = 8
"""A need is only a bound. After this many failures in one file, a sweep takes the bound to be loose."""


class Files:
    """Shapes by need, each file in turn order."""

    def __init__(self) -> None:
        self.by_tree: dict[Tree | None, dict[Need, list[tuple[Turn, Shape]]]] = {}
        self.needs: dict[Shape, tuple[tuple[Need, ...], Turn]] = {}

    def under(self, need: Need) -> list[tuple[Turn, Shape]]:
        return self.by_tree.get(need.tree, {}).get(need, [])

    def put(self, shape: Shape, needs: tuple[Need, ...], turn: Turn) -> None:
        if self.needs.get(shape) != (needs, turn):
            self.remove(shape)
            self.needs[shape] = needs, turn
            for need in needs:
                insort(self.by_tree.setdefault(need.tree, {}).setdefault(need, []), (turn, shape), key=_TURN)

    def remove(self, shape: Shape) -> None:
        if shape not in self.needs:
            return
        needs, turn = self.needs.pop(shape)
        for need in needs:
            files = self.by_tree[need.tree]
            file = files[need]
            del file[file.index((turn, shape), bisect_left(file, turn, key=_TURN))]
            if not file:
                del files[need]
            if not files:
                del self.by_tree[need.tree]


class Sweep:
    def __init__(self, files: Files) -> None:
        self.files = files
        self.nodes: dict[Node, None] = {}
        """Those that have changed."""
        self.open: list[tuple[Turn, int, Need]] = []
        self.failed: dict[Need, set[Hashable]] = {}
        """Shapes, and kinds of shape, that it would be no use to try again."""
        self._pushes = 0

    def begin(self, trees: Iterable[Tree | None], nodes: dict[Node, None]) -> None:
        self.nodes = self.nodes | nodes if self.open else nodes
        self.failed.clear()
        for tree in trees:
            for need in self.files.by_tree.get(tree, ()):
                if need.met(self.nodes):
                    self.push(need)

    def push(self, need: Need) -> None:
        if entry := self._first(need):
            self._pushes += 1
            heapq.heappush(self.open, (entry[0], self._pushes, need))

    def pop(self) -> tuple[Shape, Need] | None:
        """The next shape to try. Its file must be pushed again once it has left it."""
        while self.open:
            turn, _, need = heapq.heappop(self.open)
            entry = self._first(need) if need.met(self.nodes) else None
            if entry and entry[0] <= turn:
                return entry[1], need
            if entry:
                self.push(need)
        return None

    def _first(self, need: Need) -> tuple[Turn, Shape] | None:
        failed = self.failed.get(need, ())
        if len(failed) >= _PATIENCE:
            return None
        return next((e for e in self.files.under(need) if e[1].kind not in failed and e[1] not in failed), None)


class Wakeups:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.stirred: dict[Tree, None] = {}
        """Trees that are due a cycle."""
        self._files = Files()
        self._standings: dict[Shape, Standing] = {}
        """What each shape was filed by."""
        self._sweep = Sweep(self._files)
        self._probes: dict[Shape, Need] = {}
        """Shapes that the sweep has woken, and the file that each came from."""
        self._short_of_nodes: dict[Shape, None] = {}
        self._unfiled: dict[Shape, None] = {}
        self._charged: dict[ClusterQueue, None] = {}
        self._freed_queues: dict[ClusterQueue, None] = {}
        self._freed_nodes: dict[Node, None] = {}

    @property
    def busy(self) -> bool:
        return bool(self.stirred or self._sweep.open or self._freed_queues or self._freed_nodes)

    def crowded(self, tree: Tree) -> bool:
        return len(tree.parked) > self.settings.crowd

    def stir(self, queue: ClusterQueue) -> None:
        queue.tree.ready[queue] = self.stirred[queue.tree] = None
        queue.tree.idle_cycles = 0

    def charged(self, queue: ClusterQueue) -> None:
        """Its usage has changed, and with it what its shapes need."""
        if self._files.needs:
            self._charged[queue] = None

    def freed(self, queue: ClusterQueue | None, nodes: Iterable[Node]) -> None:
        if queue:
            self._freed_queues[queue] = None
        self._freed_nodes.update(dict.fromkeys(nodes))

    def park(self, shape: Shape, wait: Wait, now: int) -> None:
        need = self._probes.get(shape)
        self._set_aside(shape, wait)
        if need:
            needs = self._file(shape, now)
            # A failure that its own queue explains says nothing about other queues.
            alike = shape.lacks == {Wait.NODES} or (needs == (need,) and need.quota is not None)
            for failed in {need, *needs}:
                self._sweep.failed.setdefault(failed, set()).add(shape.kind if alike and failed == need else shape)

    def probed(self, shape: Shape) -> bool:
        return shape in self._probes

    def requeue(self, shape: Shape, now: int) -> None:
        """After a sweep has started a shape's first member, the next waits its turn among those of other queues."""
        if shape.members and shape.wait and not shape.queue.line.strict:
            self._set_aside(shape, shape.wait)
            for need in self._file(shape, now):
                self._sweep.push(need)

    def _set_aside(self, shape: Shape, wait: Wait) -> None:
        self.forget(shape)
        shape.parked, shape.wait = True, wait
        shape.queue.line.refresh(shape)
        shape.queue.tree.parked[shape] = self._unfiled[shape] = None
        if Wait.NODES in shape.lacks:
            self._short_of_nodes[shape] = None

    def wake(self, shape: Shape) -> None:
        if shape.parked:
            self.forget(shape)
            shape.queue.line.refresh(shape)
        self.stir(shape.queue)

    def forget(self, shape: Shape) -> None:
        self._probes.pop(shape, None)
        if shape.parked:
            shape.parked = False
            del shape.queue.tree.parked[shape]
            self._short_of_nodes.pop(shape, None)
            self._unfiled.pop(shape, None)
            self._standings.pop(shape, None)
            self._files.remove(shape)

    def reranked(self, shape: Shape) -> None:
        if shape.parked:
            self._unfiled[shape] = None

    def advance(self, now: int) -> None:
        """Wake what should take part in the next cycle."""
        if self._freed_queues or self._freed_nodes:
            self._spread_news(now)
        if self._sweep.open and (probe := self._sweep.pop()):
            shape, need = probe
            self.wake(shape)
            self._probes[shape] = need
            self._sweep.push(need)

    def _spread_news(self, now: int) -> None:
        queues, self._freed_queues = self._freed_queues, {}
        nodes, self._freed_nodes = self._freed_nodes, {}
        swept: list[Tree | None] = []
        for tree in dict.fromkeys(queue.tree for queue in queues):
            if tree.ready:
                self.stir(next(iter(tree.ready)))
            if self.crowded(tree):
                swept.append(tree)
            else:
                self._wake_all(tree.parked)
        if nodes and len(self._short_of_nodes) > self.settings.crowd:
            swept.append(None)
        elif nodes:
            self._wake_all(self._short_of_nodes)
        if swept:
            for queue in queues:
                self._wake_all(
                    shape for shape in queue.line.shapes.values() if shape.parked and Wait.CAP in shape.lacks
                )
            self._refile(now)
            if None in swept:
                self._wake_neighbours(nodes)
            self._sweep.begin(swept, nodes)

    def _wake_all(self, shapes: Iterable[Shape]) -> None:
        for shape in list(shapes):
            self.wake(shape)

    def _refile(self, now: int) -> None:
        standing_of = cache(partial(standing, settings=self.settings))
        for queue in self._charged:
            for shape in queue.line.shapes.values():
                if shape in self._files.needs and self._standings[shape] != standing_of(queue, -shape.rank[0]):
                    self._unfiled[shape] = None
        self._charged.clear()
        for shape in list(self._unfiled):
            before = self._node_need(shape)
            needs = self._file(shape, now, standing_of(shape.queue, -shape.rank[0]))
            # It may now preempt on nodes that have not changed.
            if before and needs[-1].reach > before.reach:
                self.wake(shape)

    def _node_need(self, shape: Shape) -> Need | None:
        return self._files.needs[shape][0][-1] if shape in self._files.needs and Wait.NODES in shape.lacks else None

    def _wake_neighbours(self, nodes: Iterable[Node]) -> None:
        """Files know nothing of victims in a shape's own queue, so look at the queues that run on these nodes."""
        for node in nodes:
            for queue, priority in dict.fromkeys((tenant.queue, tenant.spec.priority) for tenant in node.tenants):
                policy = queue.spec.preemption.within_queue
                for shape in [s for s in queue.line.shapes.values() if -s.rank[0] >= priority]:
                    own_reach, need = reach(policy, -shape.rank[0]), self._node_need(shape)
                    if need and own_reach > priority and need.met_by(node, queue, own_reach):
                        self.wake(shape)

    def _file(self, shape: Shape, now: int, known: Standing | None = None) -> tuple[Need, ...]:
        self._unfiled.pop(shape, None)
        self._standings[shape] = known = known or standing(shape.queue, -shape.rank[0], self.settings)
        needs, turn = assess(shape, known, self.settings, now)
        self._files.put(shape, needs, turn)
        return needs
