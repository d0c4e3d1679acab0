"""Which set-aside workloads to try again when room comes free.

While a tree has few shapes set aside, all of them are tried, as in Kueue. That costs too much when there are
thousands, so they are also filed by what they need. A *sweep* then tries those whose need is met, best-ranked first
and one a cycle, and so ends as soon as the room is taken.
"""

from collections.abc import Iterable
from typing import NamedTuple

from trainshed.scheduler.files import Files
from trainshed.scheduler.lines import Shape
from trainshed.scheduler.needs import Prey, Standing, Wants, assess, standing, wants
from trainshed.scheduler.nodes import Node, Nodes
from trainshed.scheduler.preemptor import reach
from trainshed.scheduler.queues import ClusterQueue, Tree
from trainshed.scheduler.quota import Share
from trainshed.scheduler.reasons import Wait
from trainshed.scheduler.specs import Settings


class Grounds(NamedTuple):
    """What a shape was filed by."""

    wants: Wants
    standing: Standing


class Wakeups:
    def __init__(self, settings: Settings, nodes: Nodes) -> None:
        self.settings = settings
        self.stirred: dict[Tree, None] = {}
        """Trees that are due a cycle."""
        self._files = Files(nodes)
        self._grounds: dict[Shape, Grounds] = {}
        self._probes: dict[Shape, Grounds] = {}
        """Shapes that the sweep has woken."""
        self._short_of_nodes: dict[Shape, None] = {}
        self._unfiled: dict[Shape, None] = {}
        self._charged: dict[ClusterQueue, Share | None] = {}
        """Queues whose usage has changed since their shapes were filed, and their share then, if they borrowed."""
        self._standings: dict[ClusterQueue, dict[int, Standing]] = {}
        self._freed_queues: dict[ClusterQueue, None] = {}
        self._freed_nodes: dict[Node, None] = {}

    @property
    def busy(self) -> bool:
        return bool(self.stirred or self._files.sweeping or self._freed_queues or self._freed_nodes)

    def crowded(self, tree: Tree) -> bool:
        return len(tree.parked) > self.settings.crowd

    def stir(self, queue: ClusterQueue) -> None:
        queue.tree.ready[queue] = self.stirred[queue.tree] = None
        queue.tree.idle_cycles = 0

    def charged(self, queue: ClusterQueue) -> None:
        """Its usage has changed, and with it what its shapes need."""
        self._standings.pop(queue, None)
        if self._grounds and queue not in self._charged:
            self._charged[queue] = queue.tree.shares.get(queue)

    def freed(self, queue: ClusterQueue | None, nodes: Iterable[Node]) -> None:
        if queue:
            self._freed_queues[queue] = None
        self._freed_nodes.update(dict.fromkeys(nodes))

    def park(self, shape: Shape, wait: Wait, now: int) -> None:
        probed = self.probed(shape)
        self._set_aside(shape, wait)
        if probed:
            # Rounding may be what made it look hopeful.
            self._file(shape, now, wants(shape, self.settings.gpu, exact=True))
            self._files.failed.add(shape)

    def probed(self, shape: Shape) -> bool:
        return shape in self._probes

    def requeue(self, shape: Shape, now: int) -> None:
        """After a sweep has started a shape's first member, the next waits its turn among those of other queues."""
        if shape.members and shape.wait and not shape.queue.line.strict:
            grounds = self._probes[shape]
            self._set_aside(shape, shape.wait)
            self._file(shape, now, grounds.wants)
            self._files.include(shape)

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
        # One that is being set aside may be larger than the others, or short of something new.
        self._standings.pop(shape.queue, None)
        if shape.parked:
            shape.parked = False
            del shape.queue.tree.parked[shape]
            self._short_of_nodes.pop(shape, None)
            self._unfiled.pop(shape, None)
            self._grounds.pop(shape, None)
            self._files.remove(shape)

    def reranked(self, shape: Shape) -> None:
        if shape.parked:
            self._unfiled[shape] = None

    def advance(self, now: int) -> None:
        """Wake what should take part in the next cycle."""
        if self._freed_queues or self._freed_nodes:
            self._spread_news(now)
        # An admission can only put a queue's shapes further back, so they need not be filed again until one is first.
        while (shape := self._files.first()) and self._refile(shape, now):
            self._files.include(shape)
        if shape:
            grounds = self._grounds[shape]
            self.wake(shape)
            self._probes[shape] = grounds

    def _spread_news(self, now: int) -> None:
        queues, self._freed_queues = self._freed_queues, {}
        nodes, self._freed_nodes = self._freed_nodes, {}
        swept = []
        for tree in dict.fromkeys(queue.tree for queue in queues):
            if tree.ready:
                self.stir(next(iter(tree.ready)))
            if self.crowded(tree):
                swept.append(tree)
            else:
                self._wake_all(tree.parked)
        if nodes and len(self._short_of_nodes) <= self.settings.crowd:
            self._wake_all(shape for shape in self._short_of_nodes if not self.crowded(shape.queue.tree))
        if not (swept or self._grounds or (nodes and self._short_of_nodes)):
            return
        for queue in queues:
            self._wake_all(shape for shape in queue.line.shapes.values() if shape.parked and Wait.CAP in shape.lacks)
        self._catch_up(now)
        self._files.note_changed(nodes)
        if self._short_of_nodes:
            self._wake_neighbours(nodes)
        self._files.sweep(swept, nodes=bool(nodes))

    def _wake_all(self, shapes: Iterable[Shape]) -> None:
        for shape in list(shapes):
            self.wake(shape)

    def _catch_up(self, now: int) -> None:
        charged, self._charged = self._charged, {}
        for queue, before in charged.items():
            queue.tree.index_borrowers()
            share = queue.tree.shares.get(queue)
            if share and (before is None or (self.settings.fair_sharing and share > before)):
                # Its workloads may have become victims.
                self._files.note_changed([queue])
            for shape in queue.line.shapes.values():
                if shape in self._grounds and self._outdated(shape):
                    self._unfiled[shape] = None
        for shape in list(self._unfiled):
            grounds, had = self._grounds.get(shape), self._prey(shape)
            self._file(shape, now, grounds.wants if grounds else wants(shape, self.settings.gpu, exact=False))
            # It may now preempt on nodes that have not changed.
            if grounds and any(need.outreaches(had) and need.has_quota() for need in self._prey(shape)):
                self.wake(shape)
            elif grounds and self._files.sweeping:
                self._files.include(shape)

    def _refile(self, shape: Shape, now: int) -> bool:
        """Only if its queue's standing has changed; returns whether it has."""
        if changed := self._outdated(shape):
            self._file(shape, now, self._grounds[shape].wants)
        return changed

    def _outdated(self, shape: Shape) -> bool:
        (wanted, old), new = self._grounds[shape], self._standing(shape)
        return old != new if self.settings.fair_sharing else not wanted.indifferent(old, new)

    def _prey(self, shape: Shape) -> list[Prey]:
        """Its needs of victims on nodes."""
        files, _ = self._files.of.get(shape, ((), None))
        return [file.need for file in files if isinstance(file.need, Prey) and file.need.pods]

    def _wake_neighbours(self, nodes: Iterable[Node]) -> None:
        """Files know nothing of where a shape's own victims are, so look at the queues that run on these nodes."""
        for node in nodes:
            for queue in dict.fromkeys(tenant.queue for tenant in node.tenants):
                lowest = min(tenant.spec.priority for tenant in node.tenants if tenant.queue is queue)
                for shape in [s for s in queue.line.shapes.values() if -s.rank[0] >= lowest]:
                    own_reach = reach(queue.spec.preemption.within_queue, -shape.rank[0])
                    if own_reach > lowest and any(
                        need.met_by(node, queue, own_reach) and need.has_quota() for need in self._prey(shape)
                    ):
                        self.wake(shape)

    def _standing(self, shape: Shape) -> Standing:
        known, priority = self._standings.setdefault(shape.queue, {}), -shape.rank[0]
        if priority not in known:
            known[priority] = standing(shape.queue, priority, self.settings)
        return known[priority]

    def _file(self, shape: Shape, now: int, wanted: Wants) -> None:
        self._unfiled.pop(shape, None)
        self._grounds[shape] = grounds = Grounds(wanted, self._standing(shape))
        self._files.put(shape, *assess(shape, wanted, grounds.standing, self.settings, now))
