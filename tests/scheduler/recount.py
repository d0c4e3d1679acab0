"""A slow account of the cluster, kept from events and effects alone, which shares no logic with the scheduler."""

from collections import Counter

from trainshed.scheduler import events, specs
from trainshed.scheduler.effects import Admit, Evict, Preempted, Rule, Waiting
from trainshed.scheduler.reasons import Wait
from trainshed.scheduler.specs import Preempt

GPU = "nvidia.com/gpu"


class Recount:
    def __init__(self, settings):
        self.settings = settings
        self.now = 0
        self.flavors, self.topologies, self.cohorts, self.queues, self.locals = {}, {}, {}, {}, {}
        self.namespaces, self.nodes, self.workloads = {}, {}, {}
        self.admissions, self.evicting, self.reported = {}, {}, {}

    def hear(self, event):
        kinds = {"Flavor": self.flavors, "Topology": self.topologies, "Cohort": self.cohorts, "Node": self.nodes}
        kinds |= {"ClusterQueue": self.queues, "LocalQueue": self.locals}
        name = type(event).__name__
        match event:
            case events.TimePassed(now):
                self.now = max(self.now, now)
            case events.WorkloadUpserted(spec):
                self.workloads[spec.uid] = spec
                if event.admission:
                    self.admissions.setdefault(spec.uid, event.admission)
            case events.GangStopped(uid, attempt):
                if uid in self.admissions and attempt in (None, self.admissions[uid].attempt):
                    del self.admissions[uid]
                    self.evicting.pop(uid, None)
            case events.WorkloadFinished(uid):
                for table in (self.workloads, self.admissions, self.evicting, self.reported):
                    table.pop(uid, None)
            case events.ProgressReported():
                pass
            case events.NamespaceUpserted():
                self.namespaces[event.name] = event
            case events.FleetChanged():
                pass  # A fleet holds nothing: its nodes do.
            case _ if name.endswith("Upserted"):
                kinds[name.removesuffix("Upserted")][event.spec.name] = event.spec
            case _:
                kinds[name.removesuffix("Removed")].pop(event.name, None)

    def replay(self, remember_preemptors):
        """What a restarted server would read back. Workloads come first, as they may."""
        yield events.TimePassed(self.now)
        for uid, spec in self.workloads.items():
            cause = self.evicting.get(uid)
            preemptor = cause.preemptor if remember_preemptors and isinstance(cause, Preempted) else None
            yield events.WorkloadUpserted(spec, self.admissions.get(uid), uid in self.evicting, preemptor)
        yield from map(events.LocalQueueUpserted, self.locals.values())
        yield from map(events.ClusterQueueUpserted, self.queues.values())
        yield from map(events.CohortUpserted, self.cohorts.values())
        yield from map(events.FlavorUpserted, self.flavors.values())
        yield from map(events.TopologyUpserted, self.topologies.values())
        yield from map(events.NodeUpserted, self.nodes.values())
        yield from self.namespaces.values()

    def check(self, scheduler, effects):
        for effect in effects:
            match effect:
                case Admit(uid, admission):
                    assert uid not in self.admissions, f"{uid} was admitted twice"
                    self._check_admission(uid, admission)
                    self.admissions[uid] = admission
                    self.reported.pop(uid, None)
                case Evict(uid, cause):
                    assert uid in self.admissions and uid not in self.evicting, f"{uid} cannot be evicted"
                    if isinstance(cause, Preempted):
                        self._check_policy(uid, cause)
                    self.evicting[uid] = cause
                case Waiting(uids, wait):
                    self.reported |= dict.fromkeys(uids, wait)
        self._check_totals(scheduler)
        assert scheduler.schedule() == [], "it went on with no new input"

    def check_reasons(self, scheduler):
        """Every waiting workload has a current reason, and none waits that could start."""
        for uid in self.workloads.keys() - self.admissions.keys():
            outlook = scheduler.why(uid, remedies=False)
            assert uid in self.reported, f"nobody was told that {uid} waits"
            assert outlook.reason, f"{uid} could start: {outlook}"
            if outlook.wait is Wait.VICTIMS:
                assert outlook.reason.victims and self.evicting.keys() >= set(outlook.reason.victims), outlook

    # Quota, straight from its definition.

    def charge(self, uid, admission=None):
        admission, spec = admission or self.admissions[uid], self.workloads[uid]
        total = Counter()
        for assigned, wanted in zip(admission.pod_sets, spec.pod_sets, strict=True):
            live = min(assigned.count, wanted.count - spec.reclaimable.get(wanted.name, 0))
            for resource, flavor in assigned.flavors.items():
                total[flavor, resource] += wanted.requests.get(resource, 1) * live
        return +total

    def parent(self, account):
        return account.cohort if isinstance(account, specs.ClusterQueueSpec) else account.parent

    def ancestry(self, account):
        name = self.parent(account)
        return [account, *(self.ancestry(self.cohorts.get(name) or specs.CohortSpec(name)) if name else [])]

    def children(self, account):
        if isinstance(account, specs.ClusterQueueSpec):
            return []
        return [a for a in [*self.queues.values(), *self.cohorts.values()] if self.parent(a) == account.name]

    def listed(self, account, cell):
        found = (f.resources.get(cell[1]) for g in account.groups for f in g.flavors if f.flavor == cell[0])
        return next(filter(None, found), specs.Quota(0))

    def quota(self, account, cell):
        lent = sum(self.quota(child, cell) - self.kept(child, cell) for child in self.children(account))
        return self.listed(account, cell).nominal + lent

    def kept(self, account, cell):
        limit = self.listed(account, cell).lending_limit
        return 0 if limit is None else max(0, self.quota(account, cell) - limit)

    def used(self, account, cell, admissions):
        if isinstance(account, specs.ClusterQueueSpec):
            return sum(self.charge(uid, a)[cell] for uid, a in admissions.items() if a.cluster_queue == account.name)
        return sum(max(0, self.used(c, cell, admissions) - self.kept(c, cell)) for c in self.children(account))

    def available(self, account, cell, admissions):
        used, quota = self.used(account, cell, admissions), self.quota(account, cell)
        if not self.parent(account):
            return quota - used
        lent = max(0, self.kept(account, cell) - used) + self.available(self.ancestry(account)[1], cell, admissions)
        limit = self.listed(account, cell).borrowing_limit
        return lent if limit is None else min(lent, quota + limit - used)

    def fits_quota(self, uid, admission, others):
        queue = self.queues[admission.cluster_queue]
        return all(v <= self.available(queue, cell, others) for cell, v in self.charge(uid, admission).items())

    # Nodes.

    def pods(self, admissions):
        for uid, admission in admissions.items():
            spec = self.workloads[uid]
            for assigned, wanted in zip(admission.pod_sets, spec.pod_sets, strict=True):
                if spec.reclaimable.get(wanted.name, 0) < wanted.count:
                    yield from ((place, wanted) for place in assigned.places)

    def free(self, name, admissions):
        node = self.nodes[name]
        free = Counter(node.allocatable)
        free.subtract(node.used_by_others)
        free[GPU] -= len(node.unavailable_devices)
        for place, wanted in self.pods(admissions):
            if place.node == name:
                free.subtract(wanted.requests)
                free[GPU] += sum(device in node.unavailable_devices for device in place.devices)
        return free

    def _check_admission(self, uid, admission):
        spec = self.workloads[uid]
        assert spec.active and spec.not_before <= self.now
        assert self.queues[admission.cluster_queue].stop_policy is specs.StopPolicy.NONE
        assert self.fits_quota(uid, admission, self.admissions), f"{uid} exceeds quota"
        for assigned, wanted in zip(admission.pod_sets, spec.pod_sets, strict=True):
            count = wanted.count - spec.reclaimable.get(wanted.name, 0)
            assert min(count, wanted.min_count or count) <= assigned.count <= count
            assert len(assigned.places) == (assigned.count if spec.placed or assigned.topology else 0)
            if wanted.topology and wanted.topology.required:
                assert len({self.nodes[p.node].labels[wanted.topology.required] for p in assigned.places}) <= 1
        for place, wanted in self.pods({uid: admission}):
            node = self.nodes[place.node]
            assert node.schedulable and wanted.node_selector.items() <= node.labels.items()
            assert len(place.devices) == (wanted.requests.get(GPU, 0) if spec.placed and node.devices else 0)
            assert set(place.devices) <= set(node.devices) - set(node.unavailable_devices)
            free = self.free(place.node, self.admissions | {uid: admission})
            assert all(free[r] >= 0 for r, amount in wanted.requests.items() if amount), f"{uid} overfills {node.name}"

    def _check_policy(self, uid, cause):
        victim, preemptor = self.workloads[uid], self.workloads[cause.preemptor]
        ours, theirs = self.queues[cause.preemptor_queue], self.queues[self.admissions[uid].cluster_queue]
        assert self.now >= self.admissions[uid].at + theirs.limits.min_run_time
        assert self.now >= preemptor.created + ours.limits.preemption_delay
        assert self.ancestry(ours)[-1].name == self.ancestry(theirs)[-1].name
        if cause.rule is Rule.BACKFILL:
            assert (-preemptor.priority, preemptor.created, preemptor.uid) < (-victim.priority, victim.created, uid)
            assert self.admissions[uid].at >= preemptor.created + self.settings.reserve_after
            assert ours.preemption.reclaim is not Preempt.NEVER or ours.preemption.within_queue is not Preempt.NEVER
            return
        assert (cause.rule is Rule.IN_QUEUE) == (ours is theirs)
        policy = ours.preemption.within_queue if ours is theirs else ours.preemption.reclaim
        newer = (victim.priority, preemptor.created) < (preemptor.priority, victim.created)
        assert {
            Preempt.NEVER: False,
            Preempt.LOWER_PRIORITY: victim.priority < preemptor.priority,
            Preempt.LOWER_OR_NEWER_EQUAL_PRIORITY: newer,
            Preempt.ANY: True,
        }[policy]
        if cause.rule is Rule.RECLAIM_WHILE_BORROWING:
            threshold = ours.preemption.max_priority_threshold
            assert ours.preemption.while_borrowing is Preempt.LOWER_PRIORITY and victim.priority < preemptor.priority
            assert threshold is None or victim.priority <= threshold

    def _check_totals(self, scheduler):
        devices = Counter(device for place, _ in self.pods(self.admissions) for device in place.devices)
        assert max(devices.values(), default=1) == 1, "a GPU has two owners"
        assert {uid: a for uid in self.workloads if (a := scheduler.admission(uid))} == self.admissions
        for name in self.queues:
            own = [uid for uid, admission in self.admissions.items() if admission.cluster_queue == name]
            status = scheduler.cluster_queue_status(name)
            assert {cell: v for cell, v in status.usage.items() if v} == sum(map(self.charge, own), Counter())
            assert status.admitted == len(own) and status.pending >= 0
        for name, local in self.locals.items():
            own = [uid for uid in self.admissions if self.workloads[uid].queue == name]
            status = scheduler.local_queue_status(local.namespace, name)
            assert {cell: v for cell, v in status.usage.items() if v} == sum(map(self.charge, own), Counter())
