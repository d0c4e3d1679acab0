"""Cheap conditions that must hold before a set-aside shape is worth trying again."""

from collections.abc import Iterable
from typing import NamedTuple

from trainshed.scheduler.lines import Shape
from trainshed.scheduler.nodes import Node, Request, add, room
from trainshed.scheduler.preemptor import borrowing_reach, reach
from trainshed.scheduler.queues import NOBODY, ClusterQueue, Tree
from trainshed.scheduler.quota import PRESENT, Share
from trainshed.scheduler.reasons import Wait
from trainshed.scheduler.specs import Cell, Settings
from trainshed.scheduler.workloads import Phase, Rank

Turn = tuple[bool, Share, Rank]
"""Whether it would borrow, its queue's share under fair sharing, and its rank."""


class Need(NamedTuple):
    """It holds for as long as the usage of the shape's own queue stays as it is."""

    tree: Tree | None
    """None for a need of nodes, which all trees share."""
    reach: int
    """Into other queues."""
    quota: tuple[tuple[Cell, int], ...] | None = None
    """One of these amounts must come from the rest of the tree. None if no such bound is known."""
    pods: tuple[Request, ...] = ()
    """A node that has changed must be able to take one of these."""

    def met(self, changed: Iterable[Node]) -> bool:
        tree = self.tree
        if tree is None:
            return any(self.met_by(node) for node in changed)
        if self.quota is None:
            return True
        if tree.stale:
            tree.index_borrowers()
        for cell, amount in self.quota:
            free = (
                min(tree.root.unused(cell), tree.root.unused(cell, PRESENT))
                if tree.evicting
                else tree.root.unused(cell)
            )
            if amount <= 0 or free + tree.borrowed.below(cell, self.reach) >= amount:
                return True
        return False

    def met_by(self, node: Node, own: ClusterQueue | None = None, own_reach: int = NOBODY) -> bool:
        """Whether the node could take a pod, without the tenants that might be preempted."""
        free = node.free
        if self.reach != NOBODY or own:
            free = dict(free)
            for tenant in node.tenants:
                queue, priority = tenant.queue, tenant.spec.priority
                exposed = priority < own_reach if queue is own else priority < self.reach and queue.tree.borrows(queue)
                if exposed and tenant.phase is not Phase.EVICTING:
                    add(free, node.held_by(tenant), 1)
        return any(room(free, request) for request in self.pods)


class Leeway(NamedTuple):
    """What a queue could get of one cell at one priority, each cut off at the most that its shapes ask for."""

    unused: int
    """Of its own quota."""
    rightful: int
    """Without borrowing from the root, if its own victims went."""
    own: int
    """From those victims, and from quota that is not lent. For a cell that has never been short, all that is asked."""
    allowed: int
    """By its borrowing limit, if those victims went."""


class Standing(NamedTuple):
    """All that the needs of a queue's shapes of one priority depend on. While it stays equal, so do they."""

    cells: dict[Cell, Leeway]
    share: Share


def standing(queue: ClusterQueue, priority: int, settings: Settings) -> Standing:
    own_reach = reach(queue.spec.preemption.within_queue, priority)
    cells = {}
    for cell, most in queue.line.largest.items():
        own, used, unused = queue.by_priority.below(cell, own_reach), queue.used.get(cell, 0), queue.unused(cell)
        rightful, kept = unused, max(0, queue.kept.get(cell, 0) - used)
        for cohort in queue.path[1:-1]:
            rightful, kept = max(rightful, cohort.unused(cell)), kept + cohort.kept.get(cell, 0)
        allowed = queue.limit[cell] - used + own if cell in queue.limit else most
        helpful = own + kept if cell in queue.line.scarce else most
        cells[cell] = Leeway(*(max(0, min(most, amount)) for amount in (unused, rightful + own, helpful, allowed)))
    return Standing(cells, queue.share() if settings.fair_sharing else (False, 0.0))


def assess(shape: Shape, standing: Standing, settings: Settings, now: int) -> tuple[tuple[Need, ...], Turn]:
    """Meeting any one of the needs may be enough."""
    queue, demand, spec, cells = shape.queue, shape.demand, shape.members[0].spec, standing.cells
    borrows, rightful = False, True
    for usages in demand.usable:
        within = covered = False
        for usage in usages:
            within = within or all(amount <= cells[cell].unused for cell, amount in usage.items())
            covered = covered or all(amount <= cells[cell].rightful for cell, amount in usage.items())
        borrows, rightful = borrows or not within, rightful and covered
    if now < queue.preempts_from(spec) or not queue.parent:
        others = NOBODY
    elif rightful or demand.partial or settings.fair_sharing:
        others = reach(queue.spec.preemption.reclaim, spec.priority)
    else:
        others = borrowing_reach(queue.spec.preemption, spec.priority)
    needs = []
    if Wait.QUOTA in shape.lacks:
        needs.append(Need(queue.tree, others, None if demand.partial else _quota(shape, cells, settings.gpu)))
    if Wait.NODES in shape.lacks and queue.pooled:
        # What a pod takes of a node depends on the pool, so any change may be enough.
        needs.append(Need(None, others, pods=((),)))
    elif Wait.NODES in shape.lacks:
        needs.append(Need(None, others, pods=tuple(_coarse(demand.request(i)) for i in range(len(spec.pod_sets)))))
    return tuple(needs), (borrows, standing.share, shape.rank)


def _quota(shape: Shape, cells: dict[Cell, Leeway], gpu: str) -> tuple[tuple[Cell, int], ...] | None:
    """For each flavor of one slot, a cell and what it needs from outside the queue.

    Any slot and cell give a true bound. Those that were short give a useful one, and GPUs are what shapes share.
    """
    slots = [usages for usages in shape.demand.usable if all(usages)]
    if not slots:
        return None
    short = shape.short
    bounds = []
    for usage in next((usages for usages in slots if not any(map(short.isdisjoint, usages))), slots[0]):
        cell = max(usage, key=lambda cell: (cell in short, cell.resource == gpu))
        if usage[cell] <= cells[cell].allowed:
            bounds.append((cell, usage[cell] - min(usage[cell], cells[cell].own)))
    return tuple(bounds)


def _coarse(request: Request) -> Request:
    """Rounded down to powers of two, so that pods of about one size have the same need."""
    return tuple((resource, 1 << (amount.bit_length() - 1)) for resource, amount in request)
