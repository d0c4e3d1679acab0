"""What is free on each node, and an index that finds room without looking at full nodes.

Nodes keep the same two books as quota does. GPUs are promised by count, and get their ids when the gang starts.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Container, Iterable, Iterator, Mapping

from msgspec import Struct

from trainshed.scheduler.matching import attracts, untolerated
from trainshed.scheduler.pools import AUX, of_pool, slots
from trainshed.scheduler.specs import PODS, Amounts, Fit, NodeSpec, NodeTerm, PoolSpec, Toleration
from trainshed.scheduler.workloads import Phase, Workload

Request = tuple[tuple[str, int], ...]
"""One pod's non-zero requests, and the pod itself."""
Overlay = Mapping["Node", Amounts]
"""A what-if: free amounts that stand in for those of some nodes."""
Entry = tuple[int, int, str, "Node"]
"""Free GPUs, free cpu, name, node."""

_UNLIMITED = 2**62
_MAX_SELECTIONS = 512


def room(free: Amounts, request: Request) -> int:
    """For how many pods."""
    most = _UNLIMITED
    for resource, amount in request:
        count = free.get(resource, 0) // amount
        if count < most:
            if count <= 0:
                return 0
            most = count
    return most


def add(total: dict[str, int], amounts: Amounts, times: int) -> None:
    for resource, amount in amounts.items():
        total[resource] = total.get(resource, 0) + amount * times


class Tenancy(Struct):
    """What one workload has on one node."""

    amounts: dict[str, int]
    devices: list[str]


class Node:
    def __init__(self, name: str, gpu: str) -> None:
        self.name = name
        self.gpu = gpu
        self.exists = False
        """False for one that only tenants still name."""
        self.tenants: dict[Workload, Tenancy] = {}
        self.selections: list[Selection] = []
        self.describe(NodeSpec(name, {}))
        self.free: Amounts = {}
        """In both books: what a gang that starts now may take."""
        self.entry = self.entry_for(self.free)

    def describe(self, spec: NodeSpec) -> None:
        self.spec = spec
        self.present = {PODS: _UNLIMITED, **spec.allocatable}
        """Free in the present book."""
        if spec.devices:
            gpus = min(self.present.get(self.gpu, 0), len(spec.devices))
            self.present[self.gpu] = gpus - sum(device in spec.unavailable_devices for device in spec.devices)
        self.pools = {pool.name: pool for pool in (spec.pool, *spec.device_pools.values()) if pool}
        self.present |= {of_pool(AUX, name): pool.max_aux for name, pool in self.pools.items()}
        for device, pool in spec.device_pools.items():
            if device not in spec.unavailable_devices:
                add(self.present, {self.gpu: -1, of_pool(self.gpu, pool.name): 1}, 1)
        add(self.present, spec.used_by_others, -1)
        self.planned = dict(self.present)
        """Free in the planned book."""
        for tenant in self.tenants:
            self.charge(tenant, 1)

    def held_by(self, tenant: Workload) -> Amounts:
        """What would be free if the tenant went, which an unavailable GPU would not."""
        tenancy = self.tenants[tenant]
        amounts = self._by_pool(tenant, tenancy) if self.pools else tenancy.amounts
        if not self.spec.unavailable_devices or not tenancy.devices:
            return amounts
        lost = sum(device in self.spec.unavailable_devices for device in tenancy.devices)
        return amounts | {self.gpu: amounts.get(self.gpu, 0) - lost}

    def _by_pool(self, tenant: Workload, tenancy: Tenancy) -> dict[str, int]:
        """A GPU that it has counts in the pool that has that GPU now, whichever pool the tenant was admitted to."""
        amounts, spec = dict(tenancy.amounts), self.spec
        names = (*(cell.flavor for cell in tenant.usage), tenant.spec.pool)
        own = next((self.pools[name] for name in names if name in self.pools), spec.pool)
        if own and not slots(tenant.spec, self.gpu):
            amounts[of_pool(AUX, own.name)] = amounts[PODS]
        elif own and own.partial and not tenancy.devices:
            amounts[of_pool(self.gpu, own.name)] = amounts.pop(self.gpu, 0)
        for device in tenancy.devices:
            if device in spec.device_pools and device not in spec.unavailable_devices:
                add(amounts, {self.gpu: -1, of_pool(self.gpu, spec.device_pools[device].name): 1}, 1)
        return amounts

    def charge(self, tenant: Workload, sign: int) -> None:
        amounts = self.held_by(tenant)
        if tenant.phase is not Phase.PROMISED:
            add(self.present, amounts, -sign)
        if tenant.phase is not Phase.EVICTING:
            add(self.planned, amounts, -sign)

    def free_devices(self, flavors: Container[str]) -> Iterator[str]:
        """For a workload that has these flavors."""
        owned = {device for tenancy in self.tenants.values() for device in tenancy.devices}
        devices: Iterable[str] = self.spec.devices
        if pools := self.spec.device_pools:
            devices = [d for d in pools if pools[d].name in flavors] or [d for d in devices if d not in pools]
        return (d for d in devices if d not in owned and d not in self.spec.unavailable_devices)

    def entry_for(self, free: Amounts) -> Entry:
        return max(0, free.get(self.gpu, 0)), max(0, free.get("cpu", 0)), self.name, self


class Constraints(Struct, frozen=True):
    """Which nodes a pod set may use, with its flavors' labels, tolerations and topology."""

    labels: tuple[tuple[str, str], ...]
    affinity: tuple[NodeTerm, ...]
    tolerations: tuple[Toleration, ...]
    levels: tuple[str, ...]
    pool: PoolSpec | None = None

    def shares_pool(self, node: NodeSpec) -> bool:
        return node.pool == self.pool or self.pool in node.device_pools.values()

    def matches(self, node: NodeSpec) -> bool:
        return (
            self.shares_pool(node)
            and all(node.labels.get(key) == value for key, value in self.labels)
            and all(level in node.labels for level in self.levels)
            and attracts(self.affinity, node.name, node.labels)
        )

    def allows(self, node: NodeSpec) -> bool:
        return node.schedulable and self.matches(node) and not untolerated(node.taints, self.tolerations)


class Selection:
    """The nodes that some constraints allow, fullest first."""

    def __init__(self, constraints: Constraints, gpu: str) -> None:
        self.constraints = constraints
        self.gpu = gpu
        self.paths: dict[Node, tuple[str, ...]] = {}
        """Each node's domain at every topology level, and then its name."""
        self.order: list[Entry] = []

    def offer(self, node: Node) -> None:
        if node.exists and self.constraints.allows(node.spec):
            self.paths[node] = (*(node.spec.labels[level] for level in self.constraints.levels), node.name)
            node.selections.append(self)
            insort(self.order, node.entry)

    def unlist(self, node: Node) -> None:
        del self.order[bisect_left(self.order, node.entry)]

    def with_room(self, request: Request, overlay: Overlay, fit: Fit = Fit.BEST) -> Iterator[tuple[Node, int]]:
        """The nodes that can take a pod, and how many, in the order that `fit` prefers."""
        amounts = dict(request)
        gpus, cpu = amounts.get(self.gpu, 0), amounts.get("cpu", 0)
        worst = fit is Fit.WORST
        entries = self._emptiest(gpus) if worst else self._fullest(gpus, cpu)
        if overlay:
            changed = (n.entry_for(free) for n, free in overlay.items() if n in self.paths and room(free, request))
            unchanged = (entry for entry in entries if entry[3] not in overlay)
            entries = iter(heapq.merge(sorted(changed, reverse=worst), unchanged, reverse=worst))
        for _, _, _, node in entries:
            if count := room(overlay.get(node, node.free), request):
                yield node, count

    def _fullest(self, gpus: int, cpu: int) -> Iterator[Entry]:
        order = self.order
        position = bisect_left(order, (gpus, cpu))
        while position < len(order):
            entry = order[position]
            if entry[1] < cpu:
                position = bisect_left(order, (entry[0], cpu), position)
            else:
                yield entry
                position += 1

    def _emptiest(self, gpus: int) -> Iterator[Entry]:
        for entry in reversed(self.order):
            if entry[0] < gpus:
                return
            yield entry


class Nodes:
    def __init__(self, gpu: str) -> None:
        self.gpu = gpu
        self.by_name: dict[str, Node] = {}
        self.planned: dict[Node, Amounts] = {}
        """The planned book, as an overlay on the nodes where it has more free than the present one."""
        self._selections: dict[Constraints, Selection] = {}
        self._domains: dict[tuple[str, ...], dict[tuple[str | None, ...], list[Node]]] = {}

    def named(self, name: str) -> Node:
        if name not in self.by_name:
            self.by_name[name] = Node(name, self.gpu)
        return self.by_name[name]

    def selection(self, constraints: Constraints) -> Selection:
        selection = self._selections.pop(constraints, None)
        if selection is None:
            selection = Selection(constraints, self.gpu)
            for node in self.by_name.values():
                selection.offer(node)
            # Each one costs time whenever a node of it changes, so the least recently used must go.
            if len(self._selections) >= _MAX_SELECTIONS:
                oldest = self._selections.pop(next(iter(self._selections)))
                for node in oldest.paths:
                    node.selections.remove(oldest)
        self._selections[constraints] = selection
        return selection

    def domains(self, levels: tuple[str, ...]) -> dict[tuple[str | None, ...], list[Node]]:
        """All nodes, by their values of these labels."""
        if levels not in self._domains:
            domains = self._domains[levels] = {}
            for node in self.by_name.values():
                domains.setdefault(tuple(map(node.spec.labels.get, levels)), []).append(node)
        return self._domains[levels]

    def describe(self, node: Node, spec: NodeSpec | None) -> None:
        """None removes it."""
        self._domains.clear()
        for selection in node.selections:
            selection.unlist(node)
            del selection.paths[node]
        node.selections.clear()
        node.exists = spec is not None
        node.describe(spec or NodeSpec(node.name, {}))
        self._reindex(node)
        for selection in self._selections.values():
            selection.offer(node)

    def move_in(self, node: Node, tenant: Workload, tenancy: Tenancy) -> None:
        node.tenants[tenant] = tenancy
        node.charge(tenant, 1)
        self._reindex(node)

    def move_out(self, node: Node, tenant: Workload) -> None:
        node.charge(tenant, -1)
        del node.tenants[tenant]
        self._reindex(node)

    def _reindex(self, node: Node) -> None:
        if node.present == node.planned:
            node.free = node.planned
        else:
            node.free = {r: min(amount, node.present.get(r, 0)) for r, amount in node.planned.items()}
        if node.free == node.planned:
            self.planned.pop(node, None)
        else:
            self.planned[node] = node.planned
        entry = node.entry_for(node.free)
        if entry != node.entry:
            for selection in node.selections:
                selection.unlist(node)
                insort(selection.order, entry)
            node.entry = entry
        if not node.exists and not node.tenants:
            del self.by_name[node.name]
