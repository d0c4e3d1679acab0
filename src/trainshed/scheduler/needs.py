"""Cheap conditions that must hold before a set-aside shape is worth trying again."""

from collections.abc import Iterable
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
            if tree.root.available(cell) + tree.borrowed.below(cell, self.reach) >= amount:
                return True
        return False

    def met_by(self, node: Node, own: ClusterQueue | None = None, own_reach: int = NOBODY) -> bool:
        """Whether the node could take a pod, without the tenants that might be preempted."""
        free = node.planned
        if self.reach != NOBODY or own:
            free = dict(free)
            for tenant in node.tenants:
                queue, priority = tenant.queue, tenant.spec.priority
                exposed = priority < own_reach if queue is own else priority < self.reach and queue.tree.borrows(queue)
                if exposed and tenant.phase is not Phase.EVICTING:
                    add(free, node.held_by(tenant), 1)
        return any(room(free, request) for request in self.pods)


def assess(shape: Shape, settings: Settings, now: int) -> tuple[tuple[Need, ...], Turn]:
    """Meeting any one of the needs may be enough."""
    queue, demand, spec = shape.queue, shape.demand, shape.members[0].spec
    policy = queue.spec.preemption
    may_preempt = now >= queue.preempts_from(spec)
    own_reach = reach(policy.within_queue, spec.priority) if may_preempt else NOBODY
    slots = [[option.usage for option in slot.options if not option.refusal] for slot in demand.slots]
    partial = any(pod_set.min_count is not None for pod_set in spec.pod_sets)

    def could_be_covered(usage: Usage) -> bool:
        return all(
            any(amount <= a.unused(cell) + queue.by_priority.below(cell, own_reach) for a in queue.path[:-1])
            for cell, amount in usage.items()
        )

    if not may_preempt or not queue.parent:
        others = NOBODY
    elif settings.fair_sharing or partial or all(any(map(could_be_covered, usages)) for usages in slots):
        others = reach(policy.reclaim, spec.priority)
    else:
        others = borrowing_reach(policy, spec.priority)
    needs = []
    if Wait.QUOTA in shape.lacks:
        needs.append(Need(queue.tree, others, None if partial else _quota(queue, slots, own_reach, settings.gpu)))
    if Wait.NODES in shape.lacks:
        needs.append(Need(None, others, pods=tuple(_coarse(demand.request(i)) for i in range(len(spec.pod_sets)))))
    borrows = not all(any(map(queue.within, usages)) for usages in slots)
    return tuple(needs), (borrows, queue.share() if settings.fair_sharing else (False, 0.0), shape.rank)


def _quota(
    queue: ClusterQueue, slots: list[list[Usage]], own_reach: int, gpu: str
) -> tuple[tuple[Cell, int], ...] | None:
    """Of one slot, a short one if there is any: for each flavor, a cell and what it needs from outside the queue."""

    def short(usage: Usage) -> list[Cell]:
        return [cell for cell, amount in usage.items() if amount > queue.available(cell)]

    bounded = [usages for usages in slots if all(usages)]
    if not bounded:
        return None
    bounds = []
    for usage in next((usages for usages in bounded if all(map(short, usages))), bounded[0]):
        cells = short(usage) or list(usage)
        cell = next((cell for cell in cells if cell.resource == gpu), cells[0])
        amount, used = usage[cell] - queue.by_priority.below(cell, own_reach), queue.used.get(cell, 0)
        if cell not in queue.limit or used + amount <= queue.limit[cell]:
            kept = max(0, queue.kept.get(cell, 0) - used) + sum(above.kept.get(cell, 0) for above in queue.path[1:])
            bounds.append((cell, amount - kept))
    return tuple(bounds)


def _coarse(request: Request) -> Request:
    """Rounded down to powers of two, so that pods of about one size have the same need."""
    return tuple((resource, 1 << (amount.bit_length() - 1)) for resource, amount in request)
