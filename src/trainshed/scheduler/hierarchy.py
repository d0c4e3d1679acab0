"""The queues and cohorts that exist, and the trees that they are linked into."""

from trainshed.scheduler.flavors import Catalog
from trainshed.scheduler.queues import ClusterQueue, LocalQueue, Tree
from trainshed.scheduler.quota import Account
from trainshed.scheduler.reasons import Inactivity, QueueInactive
from trainshed.scheduler.specs import CohortSpec, Labels, StopPolicy


class Hierarchy:
    """Edits are only noted. `relink` then rebuilds the trees that they touch, once for a whole batch."""

    def __init__(self) -> None:
        self.catalog = Catalog()
        self.namespaces: dict[str, Labels] = {}
        self.locals: dict[tuple[str, str], LocalQueue] = {}
        self.queues: dict[str, ClusterQueue] = {}
        self.cohort_specs: dict[str, CohortSpec] = {}
        self.cohorts: dict[str, Account] = {}
        """Those that are only named too, but none that is in or under a cycle."""
        self.edited_queues: dict[ClusterQueue, None] = {}
        self.edited_cohorts: dict[str, None] = {}

    def queue(self, name: str) -> ClusterQueue:
        if name not in self.queues:
            self.queues[name] = ClusterQueue(name)
            self.edited_queues[self.queues[name]] = None
        return self.queues[name]

    def local(self, namespace: str, name: str) -> LocalQueue:
        if (namespace, name) not in self.locals:
            self.locals[namespace, name] = LocalQueue(namespace, name)
        return self.locals[namespace, name]

    def forget_if_unused(self, local: LocalQueue) -> None:
        if local.queue is None and not local.workloads:
            self.locals.pop(local.key, None)

    def flavors_edited(self, names: set[str]) -> None:
        for queue in self.queues.values():
            if any(quotas.flavor in names for group in queue.spec.groups for quotas in group.flavors):
                self.edited_queues[queue] = None

    def _root(self, name: str | None) -> str | None:
        """Of a cohort, by the specs. None if its parents run in a circle."""
        seen = set()
        while name in self.cohort_specs and (parent := self.cohort_specs[name].parent) is not None:
            if name in seen:
                return None
            seen.add(name)
            name = parent
        return name

    def affected(self) -> tuple[list[ClusterQueue], list[str]]:
        """The queues and cohorts of every tree that an edited one has left, joined or is in."""
        names = dict.fromkeys([*self.cohorts, *self.cohort_specs, *(q.spec.cohort for q in self.queues.values())])
        roots = {name: self._root(name) for name in names}
        old = {queue.path[-1] for queue in self.edited_queues}
        old.update(self.cohorts[name].path[-1] for name in self.edited_cohorts if name in self.cohorts)
        new = {self._root(name) for name in [*self.edited_cohorts, *(q.spec.cohort for q in self.edited_queues)]}
        # Removing a cohort makes a root of what is only named, so a tree may be reached through its old members.
        new.update(roots[name] for name, cohort in self.cohorts.items() if cohort.path[-1] in old)
        new.discard(None)
        queues = [q for q in self.queues.values() if q.path[-1] in old or roots[q.spec.cohort] in new]
        cohorts = [
            n for n in names if n and (roots[n] in new or (n in self.cohorts and self.cohorts[n].path[-1] in old))
        ]
        return queues, cohorts

    def relink(self, queues: list[ClusterQueue], cohorts: list[str]) -> None:
        """Build what `affected` named anew. None of it may be promised or parked."""
        for name in cohorts:
            self.cohorts.pop(name, None)
        for queue in queues:
            if not (queue.exists or queue.holders or queue.locals):
                del self.queues[queue.name]
            queue.configure(self._cohort(queue.spec.cohort), queue.spec.groups, queue.spec.weight)
        trees: dict[Account, Tree] = {}
        linked = [cohort for name in cohorts if name in self.cohort_specs and (cohort := self._cohort(name))]
        for root in dict.fromkeys(account.path[-1] for account in [*queues, *linked]):
            root.total()
            trees[root] = Tree(root)
        for queue in queues:
            queue.tree = tree = trees[queue.path[-1]]
            tree.stale[queue] = None
            tree.evicting.update(queue.evicting)
            self._assess(queue)
        self.edited_queues.clear()
        self.edited_cohorts.clear()

    def _cohort(self, name: str | None) -> Account | None:
        if name is None or self._root(name) is None:
            return None
        if name not in self.cohorts:
            spec = self.cohort_specs.get(name) or CohortSpec(name)
            self.cohorts[name] = cohort = Account(name)
            cohort.configure(self._cohort(spec.parent), spec.groups, spec.weight)
        return self.cohorts[name]

    def _assess(self, queue: ClusterQueue) -> None:
        spec, catalog = queue.spec, self.catalog
        names = tuple(quotas.flavor for group in spec.groups for quotas in group.flavors)
        topologies = [catalog.flavors[name].topology for name in names if name in catalog.flavors]
        no_flavor = tuple(name for name in names if name not in catalog.flavors)
        no_topology = tuple(dict.fromkeys(name for name in topologies if name and name not in catalog.topologies))
        faults = (
            (not queue.exists, Inactivity.CLUSTER_QUEUE_MISSING, (queue.name,)),
            (spec.terminating, Inactivity.TERMINATING, ()),
            (no_flavor, Inactivity.FLAVOR_NOT_FOUND, no_flavor),
            (no_topology, Inactivity.TOPOLOGY_NOT_FOUND, no_topology),
            (spec.cohort and not queue.parent, Inactivity.COHORT_CYCLE, ()),
        )
        queue.inactive = next((QueueInactive(queue.name, False, why, what) for has, why, what in faults if has), None)
        if spec.stop_policy is not StopPolicy.NONE and not spec.terminating:
            queue.inactive = QueueInactive(queue.name, False, Inactivity.STOPPED)
        queue.all_topology = bool(topologies) and all(topologies)
        queue.pooled = any(catalog.flavors[name].pool for name in names if name in catalog.flavors)
