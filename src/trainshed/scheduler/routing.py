"""Catching up with a batch of events: linking the trees, and putting each workload where it waits."""

import msgspec
from msgspec import structs

from trainshed.scheduler.flavors import Demand
from trainshed.scheduler.lines import Shape
from trainshed.scheduler.matching import selects
from trainshed.scheduler.nodes import room
from trainshed.scheduler.policies import line_for
from trainshed.scheduler.pools import slots
from trainshed.scheduler.queues import ClusterQueue
from trainshed.scheduler.reasons import (
    Inactive,
    Inactivity,
    LocalQueueMissing,
    NamespaceNotSelected,
    NotBefore,
    PoolNotListed,
    QueueInactive,
    Wait,
)
from trainshed.scheduler.specs import PODS, Place, PodSetAssignment, StopPolicy, Strategy
from trainshed.scheduler.state import State
from trainshed.scheduler.workloads import Phase, Workload

Bar = Inactive | LocalQueueMissing | QueueInactive | NamespaceNotSelected | PoolNotListed | NotBefore
"""What keeps a workload out of line."""

_DEMANDS_KEPT = 32


def catch_up(state: State) -> None:
    if state.hierarchy.edited_queues or state.hierarchy.edited_cohorts:
        _relink(state)
    for workload in list(state.unlocated):
        _locate(state, workload)
    while state.unrouted:
        workloads, state.unrouted = state.unrouted, {}
        for workload in workloads:
            _route(state, workload)


def _relink(state: State) -> None:
    edited = list(state.hierarchy.edited_queues)
    queues, cohorts = state.hierarchy.affected()
    was_inactive = [queue.inactive for queue in queues]
    for queue in queues:
        for workload in list(queue.promised):
            state.replan(workload)
        for shape in queue.line.shapes.values():
            state.wakeups.wake(shape)
    for queue in queues:
        state.wakeups.stirred.pop(queue.tree, None)
    state.hierarchy.relink(queues, cohorts)
    for queue in filter(state.reservations.__contains__, queues):
        state.reservations[queue].note_edits()
    edited += [queue for queue, before in zip(queues, was_inactive, strict=True) if queue.inactive != before]
    for queue in edited:
        for shape in list(queue.line.shapes.values()):
            for workload in shape.members[::-1]:
                state.leave_line(workload)
                state.unrouted[workload] = None
        queue.line = line_for(queue, state.settings.gpu, lambda: state.now)
        if queue.spec.policy is None:
            queue.line.strict = queue.spec.strategy is Strategy.STRICT_FIFO
            queue.line.decay = state.settings.usage_decay if queue.spec.usage_based else None
        state.unrouted.update(queue.holders)
        for local in queue.locals:
            state.unrouted.update(local.workloads)
        state.changed_locals.update(queue.locals)
    for queue in queues:
        if queue.line.shapes:
            state.wakeups.stir(queue)
    state.changed_queues.update(queues)
    state.changed_cohorts.update(cohorts)
    state.displaced.clear()


def bar(state: State, workload: Workload) -> Bar | None:
    spec, local = workload.spec, workload.local
    left = workload.time_left()
    if left is not None and left <= 0:
        return Inactive(out_of_time=True)
    if not spec.active or spec.deleting:
        return Inactive()
    queue = local.queue
    if queue is None:
        return LocalQueueMissing(*local.key)
    if local.spec.stop_policy is not StopPolicy.NONE:
        return QueueInactive(spec.queue, True, Inactivity.STOPPED)
    if not queue.exists:
        return QueueInactive(spec.queue, True, Inactivity.CLUSTER_QUEUE_MISSING, (queue.name,))
    if queue.inactive:
        return queue.inactive
    selector = queue.spec.namespace_selector
    if selector is None or (selector and not selects(selector, state.hierarchy.namespaces.get(spec.namespace, {}))):
        return NamespaceNotSelected(spec.namespace, queue.name)
    if spec.pool and not any(group.lists(spec.pool) for group in queue.spec.groups):
        return PoolNotListed(spec.pool, queue.name)
    return NotBefore(spec.not_before) if spec.not_before > state.now else None


def wait_for(bar: Bar) -> Wait:
    match bar:
        case Inactive():
            return Wait.INACTIVE
        case NotBefore():
            return Wait.BACKOFF
        case QueueInactive(why=Inactivity.STOPPED):
            return Wait.SUSPENDED
    return Wait.MISCONFIGURED


def _route(state: State, workload: Workload) -> None:
    if workload.started:
        state.unchecked[workload] = None
        return
    barred = bar(state, workload)
    queue = workload.local.queue
    if workload.phase is Phase.PROMISED:
        if barred or queue is not workload.queue:
            state.release(workload)
        return
    state.leave_line(workload)
    state.set_pending(workload, not isinstance(barred, Inactive))
    if queue and queue.line.rebalances:
        state.wakeups.freed(queue, ())
    state.unreported[workload] = None
    if barred or (queue is not None and queue is not (state.reservation_of(workload) or workload.local).queue):
        state.cancel_reservation(workload)
    if barred or queue is None:
        state.set_timer(workload, workload.spec.not_before)
    else:
        workload.reserve_at = _reserve_at(state, workload, queue)
        state.set_timer(workload, queue.preempts_from(workload.spec), workload.reserve_at)
        _join(state, workload, queue)


def _reserve_at(state: State, workload: Workload, queue: ClusterQueue) -> int | None:
    """Nothing is smaller than one GPU, so nothing can keep slipping in ahead of a job that asks for no more.

    A pool's policy has its own rules about who may pass whom.
    """
    spec, patience = workload.spec, state.settings.reserve_after
    if patience is None or slots(spec, state.settings.gpu) < 2 or queue.spec.policy:
        return None
    return max(workload.waiting_since + patience, queue.preempts_from(spec))


def _join(state: State, workload: Workload, queue: ClusterQueue) -> None:
    spec, limits, line = workload.spec, queue.spec.limits, queue.line
    counts = workload.counts()
    pods = msgspec.json.encode((spec.pod_sets, counts, spec.placed, spec.pool), enc_hook=dict, order="deterministic")
    per_user = limits.max_running_per_user is not None or limits.max_gpus_per_user is not None
    key = (
        pods,
        workload.local,
        spec.priority,
        spec.user if per_user else None,
        line.likeness(spec),
        workload.time_left(),
    )
    if not (shape := line.shapes.get(key)):
        if len(line.demands) >= _DEMANDS_KEPT:
            line.demands.clear()
        if pods not in line.demands:
            line.demands[pods] = Demand(spec, counts, queue, state.catalog)
        shape = Shape(key, queue, line.demands[pods])
    if line.strict and (head := line.first()):
        state.unreported[head.members[0]] = None
    line.add(shape, workload)
    if workload is shape.members[0]:
        state.wakeups.wake(shape)


def _locate(state: State, workload: Workload) -> None:
    """Put an adopted workload's pods on nodes of the domains that it names, once those are known."""
    admission = workload.admission
    if workload.started:
        pod_sets = tuple(_located(state, workload, assigned) for assigned in admission.pod_sets)
        if pod_sets != admission.pod_sets:
            state.describe(workload, workload.spec, structs.replace(admission, pod_sets=pod_sets))
        if any(p.topology and len(p.places) < sum(d.count for d in p.topology.domains) for p in pod_sets):
            return
    del state.unlocated[workload]


def _located(state: State, workload: Workload, assigned: PodSetAssignment) -> PodSetAssignment:
    topology = assigned.topology
    if topology is None:
        return assigned
    requests = next((p.requests for p in workload.spec.pod_sets if p.name == assigned.name), {})
    request = (*(item for item in requests.items() if item[1]), (PODS, 1))
    domains = state.nodes.domains(topology.levels)
    places = list(assigned.places)
    taken = {place.node for place in places}
    for domain in topology.domains:
        nodes = domains.get(domain.values, [])
        if nodes and taken.isdisjoint(node.name for node in nodes):
            fitting = [node for node in nodes for _ in range(min(domain.count, room(node.free, request)))]
            places += [Place(node.name) for node in (fitting + nodes[:1] * domain.count)[: domain.count]]
    return structs.replace(assigned, places=tuple(places))
