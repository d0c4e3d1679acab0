"""Applying events to the state."""

from msgspec import structs

from trainshed.scheduler import events
from trainshed.scheduler.fleets import Fleet
from trainshed.scheduler.history import History
from trainshed.scheduler.nodes import Node
from trainshed.scheduler.specs import ClusterQueueSpec, Labels, LocalQueueSpec, NodeSpec, WorkloadSpec
from trainshed.scheduler.state import State
from trainshed.scheduler.workloads import Phase, Workload


def handle(state: State, event: events.Event) -> None:
    match event:
        case events.TimePassed(now):
            _on_time(state, now)
        case events.ProgressReported():
            if (workload := state.workloads.get(event.uid)) and workload.started:
                workload.saved_at, workload.ends_at = event.saved_at, event.ends_at
        case events.WorkloadUpserted():
            _on_workload(state, event)
        case events.WorkloadFinished(uid):
            _on_finished(state, uid)
        case events.GangStopped():
            _on_stopped(state, event)
        case events.NodeUpserted(node):
            _on_node(state, node.name, node)
        case events.NodeRemoved(name):
            _on_node(state, name, None)
        case events.FleetChanged(fleet):
            _on_fleet(state, fleet.spec.pool, fleet)
        case events.FleetRemoved(pool):
            _on_fleet(state, pool, None)
        case events.ClusterQueueUpserted(queue):
            _on_cluster_queue(state, queue.name, queue)
        case events.ClusterQueueRemoved(name):
            _on_cluster_queue(state, name, None)
        case events.LocalQueueUpserted(local):
            _on_local_queue(state, local.namespace, local.name, local)
        case events.LocalQueueRemoved(namespace, name):
            _on_local_queue(state, namespace, name, None)
        case events.NamespaceUpserted(name, labels):
            _on_namespace(state, name, labels)
        case events.NamespaceRemoved(name):
            _on_namespace(state, name, None)
        case _:
            _on_catalog(state, event)


def _replace[Spec](specs: dict[str, Spec], name: str, spec: Spec | None) -> bool:
    """Store or remove a spec, and say whether that changed anything."""
    if specs.get(name) == spec:
        return False
    if spec is None:
        del specs[name]
    else:
        specs[name] = spec
    return True


def _on_catalog(state: State, event: events.Event) -> None:
    hierarchy, catalog = state.hierarchy, state.catalog
    match event:
        case events.CohortUpserted(spec=cohort) if _replace(hierarchy.cohort_specs, cohort.name, cohort):
            hierarchy.edited_cohorts[cohort.name] = None
        case events.CohortRemoved(name) if _replace(hierarchy.cohort_specs, name, None):
            hierarchy.edited_cohorts[name] = None
        case events.FlavorUpserted(spec=flavor) if _replace(catalog.flavors, flavor.name, flavor):
            hierarchy.flavors_edited({flavor.name})
        case events.FlavorRemoved(name) if _replace(catalog.flavors, name, None):
            hierarchy.flavors_edited({name})
        case events.TopologyUpserted(spec=topology) if _replace(catalog.topologies, topology.name, topology):
            hierarchy.flavors_edited({f.name for f in catalog.flavors.values() if f.topology == topology.name})
        case events.TopologyRemoved(name) if _replace(catalog.topologies, name, None):
            hierarchy.flavors_edited({f.name for f in catalog.flavors.values() if f.topology == name})


def _on_cluster_queue(state: State, name: str, spec: ClusterQueueSpec | None) -> None:
    if spec is None and name not in state.hierarchy.queues:
        return
    queue = state.hierarchy.queue(name)
    if spec != (queue.spec if queue.exists else None):
        queue.spec, queue.exists = spec or ClusterQueueSpec(name), spec is not None
        state.hierarchy.edited_queues[queue] = None


def _on_local_queue(state: State, namespace: str, name: str, spec: LocalQueueSpec | None) -> None:
    local = state.hierarchy.local(namespace, name)
    if spec and local.queue is None:
        local.history = History(spec.consumed)
        if local.history and state.settings.usage_decay and state.sampled_at is None:
            state.sampled_at = state.now
    spec = spec and structs.replace(spec, consumed={})
    if spec != (local.spec if local.queue else None):
        if local.queue:
            del local.queue.locals[local]
            state.changed_queues.add(local.queue)
        local.spec = spec or LocalQueueSpec(namespace, name, cluster_queue="")
        local.queue = state.hierarchy.queue(spec.cluster_queue) if spec else None
        if local.queue:
            local.queue.locals[local] = None
            state.changed_queues.add(local.queue)
        state.changed_locals.add(local)
        state.unrouted.update(local.workloads)
    state.hierarchy.forget_if_unused(local)


def _on_namespace(state: State, name: str, labels: Labels | None) -> None:
    if _replace(state.hierarchy.namespaces, name, labels):
        for local in state.hierarchy.locals.values():
            if local.key[0] == name and local.queue and local.queue.spec.namespace_selector:
                state.unrouted.update(local.workloads)


def _on_node(state: State, name: str, spec: NodeSpec | None) -> None:
    known = state.nodes.by_name.get(name)
    if spec == (known.spec if known and known.exists else None):
        return
    node = state.nodes.named(name)
    for tenant in [tenant for tenant in node.tenants if tenant.phase is Phase.PROMISED]:
        state.replan(tenant)
    node = state.nodes.named(name)
    old, free = node.spec, node.planned
    state.nodes.describe(node, spec)
    state.displaced.clear()
    if spec and spec.disabled:
        state.unchecked.update(dict.fromkeys(node.tenants))
    if spec and _may_help(node, old, free):
        state.wakeups.freed(None, [node])


def _on_fleet(state: State, pool: str, fleet: Fleet | None) -> None:
    if _replace(state.fleets, pool, fleet):
        state.doomed = {node: name for name, each in state.fleets.items() for node in each.doomed_nodes()}
        for node in filter(None, map(state.nodes.by_name.get, state.doomed)):
            state.unchecked.update(dict.fromkeys(node.tenants))


def _may_help(node: Node, old: NodeSpec, was_free: dict[str, int]) -> bool:
    new = node.spec
    return (
        (new.labels, new.taints, new.schedulable) != (old.labels, old.taints, old.schedulable)
        or (new.unavailable_devices, new.pool, new.device_pools)
        != (old.unavailable_devices, old.pool, old.device_pools)
        or any(amount > was_free.get(resource, 0) for resource, amount in node.planned.items())
    )


def _on_time(state: State, now: int) -> None:
    state.now = max(state.now, now)
    while state.timers and state.timers[0][0] <= state.now:
        due, uid = state.timers.pop(0)
        workload = state.workloads[uid]
        workload.due = None
        if workload.phase is Phase.RUNNING:
            state.unchecked[workload] = None
            if due == workload.protected_until():
                state.wakeups.freed(workload.queue, workload.nodes)
        elif workload.phase is Phase.WAITING:
            state.unrouted[workload] = None
    decay = state.settings.usage_decay
    if decay and state.sampled_at is not None and state.now >= state.sampled_at + decay.sampling_interval:
        active = [local for local in state.hierarchy.locals.values() if local.history or local.usage]
        for local in active:
            local.history.sample(local.usage, state.now - state.sampled_at, decay)
            if local.queue and local.queue.line.decay and local.queue.line.shapes:
                state.wakeups.stir(local.queue)
        state.changed_locals.update(active)
        state.sampled_at = state.now if active else None


def _on_workload(state: State, event: events.WorkloadUpserted) -> None:
    spec = event.spec
    workload = state.workloads.get(spec.uid)
    if workload is None:
        local = state.hierarchy.local(spec.namespace, spec.queue)
        workload = state.workloads[spec.uid] = Workload(spec, local)
        local.workloads[workload] = state.unrouted[workload] = None
        state.displaced.clear()
        if spec.past_execution_time:
            # After a restart, nothing says when it last stopped. Jobs that started while it ran did not pass it.
            workload.waiting_since = state.now
    elif spec != workload.latest:
        _respecify(state, workload, spec)
    admission = event.admission
    if admission and not workload.started and (admission.attempt is None or admission.attempt >= workload.attempts):
        if workload.phase is Phase.PROMISED:
            state.release(workload)
        state.adopt(workload, admission)
        state.adopted_at, state.has_adopted = state.now, True
        if admission.attempt is not None:
            workload.attempts = admission.attempt + 1
        if any(assigned.topology and not assigned.places for assigned in admission.pod_sets):
            state.unlocated[workload] = None
        for promised in list(state.promised):
            state.replan(promised)
    if event.evicting and admission and workload.phase is Phase.RUNNING and _is_current(workload, admission.attempt):
        state.mark_evicting(workload, event.evicting_for)
        if event.evicting_for:
            state.entitled[event.evicting_for] = None


def _is_current(workload: Workload, attempt: int | None) -> bool:
    return attempt is None or attempt == workload.admission.attempt


def _respecify(state: State, workload: Workload, spec: WorkloadSpec) -> None:
    old, workload.latest = workload.spec, spec
    if workload.started:
        # Pods that were done stay done while the admission lasts: their room may have been given away.
        done = {name: max(count, spec.reclaimable.get(name, 0)) for name, count in old.reclaimable.items()}
        spec = structs.replace(spec, reclaimable={**spec.reclaimable, **done})
        if spec == old:
            return
        if (spec.priority, spec.reclaimable) != (old.priority, old.reclaimable):
            state.vacated[workload.queue] = None
            state.wakeups.freed(workload.queue, workload.nodes)
    elif workload.phase is Phase.PROMISED:
        state.replan(workload)
    elif (spec.pod_sets, spec.queue, spec.priority) != (old.pod_sets, old.queue, old.priority):
        state.cancel_reservation(workload)
    if not workload.started:
        reactivated = spec.active and not old.active
        workload.executed = max(0 if reactivated else workload.executed, spec.past_execution_time)
    state.describe(workload, spec)
    state.unrouted[workload] = None
    if structs.replace(spec, past_execution_time=old.past_execution_time) != old:
        state.displaced.clear()


def _on_stopped(state: State, event: events.GangStopped) -> None:
    workload = state.workloads.get(event.uid)
    if workload is None or not workload.started or not _is_current(workload, event.attempt):
        return
    if workload.evicted_for is None:
        state.displaced.clear()
    counted = workload.executed + max(0, state.now - workload.admission.at)
    workload.executed = max(counted if event.executed is None else event.executed, workload.spec.past_execution_time)
    workload.waiting_since, workload.saved_at, workload.ends_at = state.now, None, None
    state.release(workload)
    if workload.latest is not workload.spec:
        state.describe(workload, workload.latest)


def _on_finished(state: State, uid: str) -> None:
    workload = state.workloads.pop(uid, None)
    if workload is None:
        return
    if workload.phase is not Phase.WAITING:
        state.release(workload)
    elif workload.shape and workload.shape.queue.line.rebalances:
        state.wakeups.freed(workload.shape.queue, ())
    state.leave_line(workload)
    state.cancel_reservation(workload)
    state.set_pending(workload, False)
    state.set_timer(workload)
    for index in (state.unrouted, state.unchecked, state.unlocated, state.unreported, state.untried):
        index.pop(workload, None)
    del workload.local.workloads[workload]
    state.hierarchy.forget_if_unused(workload.local)
    state.displaced.clear()
