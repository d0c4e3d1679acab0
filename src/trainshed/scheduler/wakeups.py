"""Which set-aside workloads to try again when room comes free.

While a tree has few shapes set aside, all of them are tried, as in Kueue. That costs too much when there are
thousands, so they are also filed by what they need. A *sweep* then goes through the files whose need could now be
met, best-ranked shape first and one shape a cycle. It ends as soon as the room is taken, and one failure speaks for
the same pod sets in every like queue.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from trainshed.scheduler.lines import Shape
from trainshed.scheduler.nodes import Node, Request, add, room
from trainshed.scheduler.preemptor import borrowing_reach, reach
from trainshed.scheduler.queues import NOBODY, ClusterQueue, Tree
from trainshed.scheduler.quota import Share, Usage
from trainshed.scheduler.reasons import Wait
from trainshed.scheduler.specs import Cell, Settings
from trainshed.scheduler.workloads import Phase, Rank

Turn = tuple[bool, Share, Rank]
"""Whether it would borrow, its queue's share under fair sharing, and its rank."""


class Need(NamedTuple):
    """Something that must hold before a shape can start, as long as its own queue's usage stays as it is."""

    tree: Tree | None
    """None if it lacks nodes, which all trees share."""
    reach: int
    """Into other queues."""
    quota: tuple[tuple[Cell, int], ...] | None
    """One of these amounts must come from the rest of the tree. None if no such bound is known."""
    pods: tuple[Request, ...]
    """A node that has changed must be able to take one of these."""


class File:
    __slots__ = ("entries", "need")

    def __init__(self, need: Need) -> None:
        self.need = need
        self.entries: list[tuple[Turn, Shape]] = []


class Wakeups:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.stirred: dict[Tree, None] = {}
        """Trees that are due a cycle."""
        self._short_of_nodes: dict[Shape, None] = {}
        self._files: dict[Tree | None, dict[Need, File]] = {}
        self._filed: dict[Shape, tuple[File, Turn]] = {}
        self._unfiled: dict[Shape, None] = {}
        self._charged: dict[ClusterQueue, None] = {}
        self._freed_queues: dict[ClusterQueue, None] = {}
        self._freed_nodes: dict[Node, None] = {}
        # The sweep under way.
        self._open: list[tuple[Turn, int, File]] = []
        self._pushes = 0
        self._nodes: dict[Node, None] = {}
        self._probes: dict[Shape, Need] = {}
        self._failed: set[Hashable] = set()

    @property
    def busy(self) -> bool:
        return bool(self.stirred or self._open or self._freed_queues or self._freed_nodes)

    def crowded(self, tree: Tree) -> bool:
        return len(tree.parked) > self.settings.crowd

    def stir(self, queue: ClusterQueue) -> None:
        queue.tree.ready[queue] = self.stirred[queue.tree] = None
        queue.tree.idle_cycles = 0

    def charged(self, queue: ClusterQueue) -> None:
        """Its usage has changed, and with it what its shapes need."""
        if self._filed:
            self._charged[queue] = None

    def freed(self, queue: ClusterQueue | None, nodes: Iterable[Node]) -> None:
        if queue:
            self._freed_queues[queue] = None
        if self._short_of_nodes:
            self._freed_nodes.update(dict.fromkeys(nodes))

    def park(self, shape: Shape, wait: Wait, now: int) -> None:
        need = self._probes.pop(shape, None)
        self._set_aside(shape, wait)
        if need:
            self._file(shape, now)
            # A failure that its own queue explains says nothing about other queues.
            same = shape in self._filed and self._filed[shape][0].need == need
            shared = wait is Wait.NODES or (same and need.quota is not None)
            self._failed.add((need, shape.pods, shape.queue.kin) if shared else shape)

    def probed(self, shape: Shape) -> bool:
        """Whether a sweep woke it."""
        return shape in self._probes

    def requeue(self, shape: Shape, now: int) -> None:
        """After a sweep has started a shape's first member, the next waits its turn among those of other queues."""
        if shape.members and shape.wait in (Wait.QUOTA, Wait.NODES) and not shape.queue.line.strict:
            self._set_aside(shape, shape.wait)
            self._file(shape, now)
            self._push(self._filed[shape][0])

    def _set_aside(self, shape: Shape, wait: Wait) -> None:
        self.forget(shape)
        shape.parked, shape.wait = True, wait
        shape.queue.line.refresh(shape)
        shape.queue.tree.parked[shape] = self._unfiled[shape] = None
        if wait is Wait.NODES:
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
            self._unfile(shape)

    def reranked(self, shape: Shape) -> None:
        if shape.parked:
            self._unfiled[shape] = None

    def advance(self, now: int) -> None:
        """Wake what should take part in the next cycle."""
        if self._freed_queues or self._freed_nodes:
            self._begin(now)
        while self._open:
            turn, _, file = heapq.heappop(self._open)
            entry = self._next(file) if self._met(file.need) else None
            if entry and entry[0] > turn:
                self._push(file)
            elif entry:
                self.wake(entry[1])
                self._probes[entry[1]] = file.need
                self._push(file)
                return

    def _begin(self, now: int) -> None:
        queues, self._freed_queues = self._freed_queues, {}
        nodes, self._freed_nodes = self._freed_nodes, {}
        crowded = []
        for tree in dict.fromkeys(queue.tree for queue in queues):
            if tree.ready:
                self.stir(next(iter(tree.ready)))
            if self.crowded(tree):
                crowded.append(tree)
            else:
                for shape in list(tree.parked):
                    self.wake(shape)
        if nodes and len(self._short_of_nodes) <= self.settings.crowd:
            for shape in list(self._short_of_nodes):
                self.wake(shape)
        if crowded or (nodes and self._short_of_nodes):
            self._begin_sweep(crowded, queues, nodes, now)

    def _begin_sweep(
        self, trees: list[Tree], queues: Iterable[ClusterQueue], nodes: dict[Node, None], now: int
    ) -> None:
        self._nodes = self._nodes | nodes if self._open else nodes
        self._failed.clear()
        for queue in queues:
            for shape in list(queue.line.shapes.values()):
                if shape.parked and shape.wait is Wait.CAP:
                    self.wake(shape)
        for queue in self._charged:
            self._unfiled.update((shape, None) for shape in queue.line.shapes.values() if shape.parked)
        self._charged.clear()
        for shape in list(self._unfiled):
            before = self._filed.get(shape)
            self._file(shape, now)
            if before and shape.wait is Wait.NODES and self._filed[shape][0].need.reach > before[0].need.reach:
                self.wake(shape)
        if self._short_of_nodes:
            self._wake_neighbours(nodes)
        for owner in [*trees, None] if nodes else trees:
            for file in self._files.get(owner, {}).values():
                if self._met(file.need):
                    self._push(file)

    def _wake_neighbours(self, nodes: Iterable[Node]) -> None:
        """Files know nothing of victims in a shape's own queue, so look at the queues that run on these nodes."""
        for node in nodes:
            for queue in dict.fromkeys(tenant.queue for tenant in node.tenants):
                lowest = min(tenant.spec.priority for tenant in node.tenants if tenant.queue is queue)
                for shape in list(queue.line.shapes.values()):
                    own = reach(queue.spec.preemption.within_queue, -shape.rank[0])
                    if own > lowest and shape.wait is Wait.NODES and shape in self._filed:
                        need = self._filed[shape][0].need
                        if _could_take(node, need, queue, own):
                            self.wake(shape)

    def _push(self, file: File) -> None:
        if entry := self._next(file):
            self._pushes += 1
            heapq.heappush(self._open, (entry[0], self._pushes, file))

    def _next(self, file: File) -> tuple[Turn, Shape] | None:
        if not self._failed:
            return file.entries[0] if file.entries else None
        failed = {key[1:] for key in self._failed if isinstance(key, tuple) and key[0] == file.need}
        untried = (e for e in file.entries if (e[1].pods, e[1].queue.kin) not in failed and e[1] not in self._failed)
        return next(untried, None)

    def _met(self, need: Need) -> bool:
        tree = need.tree
        if tree is None:
            return any(_could_take(node, need) for node in self._nodes)
        if need.quota is None:
            return True
        if tree.stale:
            tree.index_borrowers()
        for cell, amount in need.quota:
            if tree.root.available(cell) + tree.borrowed.below(cell, need.reach) >= amount:
                return True
        return False

    def _unfile(self, shape: Shape) -> None:
        if shape in self._filed:
            file, turn = self._filed.pop(shape)
            del file.entries[bisect_left(file.entries, (turn,))]
            if not file.entries:
                files = self._files[file.need.tree]
                del files[file.need]
                if not files:
                    del self._files[file.need.tree]

    def _file(self, shape: Shape, now: int) -> None:
        """Shapes that wait for a cap or for new configuration are in no file."""
        self._unfiled.pop(shape, None)
        if shape.wait is not Wait.QUOTA and shape.wait is not Wait.NODES:
            return
        need, turn = _assess(shape, self.settings, now)
        filed = self._filed.get(shape)
        if filed and filed[1] == turn and filed[0].need == need:
            return
        self._unfile(shape)
        files = self._files.setdefault(need.tree, {})
        if need not in files:
            files[need] = File(need)
        insort(files[need].entries, (turn, shape), key=lambda entry: entry[0])
        self._filed[shape] = files[need], turn


def _could_take(node: Node, need: Need, queue: ClusterQueue | None = None, own_reach: int = NOBODY) -> bool:
    """Whether the node could take a pod, without the tenants that might be preempted."""
    free = node.planned
    if need.reach != NOBODY or queue:
        free = dict(free)
        for tenant in node.tenants:
            bound = own_reach if tenant.queue is queue else need.reach
            exposed = tenant.spec.priority < bound and (tenant.queue is queue or tenant.queue.borrowing)
            if exposed and tenant.phase is not Phase.EVICTING:
                add(free, node.held_by(tenant), 1)
    return any(room(free, request) for request in need.pods)


def _assess(shape: Shape, settings: Settings, now: int) -> tuple[Need, Turn]:
    queue, demand, spec = shape.queue, shape.demand, shape.members[0].spec
    policy = queue.spec.preemption
    may_preempt = now >= queue.preempts_from(spec)
    own_reach = reach(policy.within_queue, spec.priority) if may_preempt else NOBODY
    slots = [[option.usage for option in slot.options if not option.refusal] for slot in demand.slots]
    borrows = not all(any(map(queue.within, usages)) for usages in slots)
    partial = any(pod_set.min_count is not None for pod_set in spec.pod_sets)

    def could_be_covered(cell: Cell, amount: int) -> bool:
        own = queue.by_priority.below(cell, own_reach)
        return any(amount <= account.unused(cell) + own for account in queue.path[:-1])

    if not may_preempt or not queue.parent:
        others = NOBODY
    elif (
        settings.fair_sharing
        or partial
        or not borrows
        or all(any(all(could_be_covered(*item) for item in usage.items()) for usage in usages) for usages in slots)
    ):
        others = reach(policy.reclaim, spec.priority)
    else:
        others = borrowing_reach(policy, spec.priority)
    turn = borrows, queue.share() if settings.fair_sharing else (False, 0.0), shape.rank
    if shape.wait is Wait.NODES:
        return Need(None, others, None, tuple(_coarse(demand.request(i)) for i in range(len(demand.counts)))), turn
    quota = None
    for usages in [] if partial else slots:
        bounds = [_bound(queue, usage, own_reach, settings.gpu) for usage in usages]
        if all(bounds):
            quota = tuple((cell, amount) for cell, amount, possible in filter(None, bounds) if possible)
            break
    return Need(queue.tree, others, quota, ()), turn


def _bound(queue: ClusterQueue, usage: Usage, own_reach: int, gpu: str) -> tuple[Cell, int, bool] | None:
    """A cell that decides whether this flavor fits, what it needs from outside, and whether its limit allows it."""
    cells = [cell for cell, amount in usage.items() if amount > queue.available(cell)] or list(usage)
    if not cells:
        return None
    cell = next((cell for cell in cells if cell.resource == gpu), cells[0])
    amount, used = usage[cell] - queue.by_priority.below(cell, own_reach), queue.used.get(cell, 0)
    possible = cell not in queue.limit or used + amount <= queue.limit[cell]
    amount -= max(0, queue.kept.get(cell, 0) - used) + sum(cohort.kept.get(cell, 0) for cohort in queue.path[1:])
    return cell, amount, possible


def _coarse(request: Request) -> Request:
    """Rounded down to powers of two, so that pods of about one size share a file."""
    return tuple((resource, 1 << amount.bit_length() - 1) for resource, amount in request)
