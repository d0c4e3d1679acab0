"""What scheduling does outside the cycle: keeping promises, stopping gangs, and reporting who waits."""

from trainshed.scheduler.cycle import carry_out
from trainshed.scheduler.effects import Cause, Deactivated, Disabled, Drained, Evict, OutOfTime, Reclaimed, Waiting
from trainshed.scheduler.planning import Plan, Planner
from trainshed.scheduler.queues import ClusterQueue
from trainshed.scheduler.quota import PRESENT
from trainshed.scheduler.reasons import Wait
from trainshed.scheduler.routing import bar, catch_up, wait_for
from trainshed.scheduler.specs import WHOLE_NODE, StopPolicy
from trainshed.scheduler.state import State
from trainshed.scheduler.workloads import Phase, Workload


def stop_gangs(state: State) -> None:
    """Evict the running workloads that may run no longer, and set the others' timers."""
    workloads, state.unchecked = state.unchecked, {}
    for workload in workloads:
        if workload.phase is not Phase.RUNNING:
            continue
        deadline = workload.deadline()
        if cause := _cause_to_stop(state, workload, overdue=deadline is not None and deadline <= state.now):
            state.evict(Evict(workload.uid, cause))
        else:
            state.set_timer(workload, deadline, workload.protected_until())


def _cause_to_stop(state: State, workload: Workload, *, overdue: bool) -> Cause | None:
    if overdue:
        return OutOfTime(workload.spec.max_execution_time or 0)
    if not workload.spec.active:
        return Deactivated()
    if workload.local.spec.stop_policy is StopPolicy.HOLD_AND_DRAIN:
        return Drained(workload.spec.queue, local=True)
    if workload.queue.spec.stop_policy is StopPolicy.HOLD_AND_DRAIN:
        return Drained(workload.queue.name, local=False)
    for host in workload.nodes:
        if WHOLE_NODE in host.spec.disabled:
            return Disabled(host.name)
        if host.spec.disabled and (lost := host.spec.disabled.intersection(host.tenants[workload].devices)):
            return Disabled(host.name, min(lost))
    if state.doomed and (node := next((node for node in workload.nodes if node.name in state.doomed), None)):
        return Reclaimed(state.doomed[node.name], node.name)
    return None


def in_the_way(state: State, workload: Workload) -> list[Workload]:
    """The stopping gangs that a promised workload may be waiting for."""
    nodes = set(workload.nodes)
    return [
        other
        for other in state.evicting
        if not nodes.isdisjoint(other.nodes)
        or (other.queue.tree is workload.queue.tree and not other.usage.keys().isdisjoint(workload.usage))
    ]


def keep_promises(state: State) -> None:
    """Give preemptors their room back, and start those whose room is free."""
    if state.entitled:
        _restore_promises(state)
    trees = {queue.tree for queue in state.vacated}
    state.vacated.clear()
    if not state.promised:
        return
    awaited = {victim.evicted_for for victim in state.evicting}
    # Room that victims have left goes to the preemptor that they left it for.
    for workload in sorted(state.promised, key=lambda workload: (workload.uid in awaited, workload.rank)):
        tree = workload.queue.tree
        if not workload.entitled and (tree in trees or (trees and workload.nodes)):
            # Nobody was evicted for it, so it competes for the freed room like any other. In a crowd, one large victim
            # stands behind dozens of these: too many to plan again whenever a job ends, so each awaits its own room.
            if not state.wakeups.crowded(tree) or _has_room(workload):
                state.release(workload)
        elif _has_room(workload):
            state.start(workload, workload.admission)
            state.wakeups.stir(workload.queue)
    state.vacated.clear()
    catch_up(state)


def _restore_promises(state: State) -> None:
    uids, state.entitled = state.entitled, {}
    for workload in sorted(filter(None, map(state.workloads.get, uids)), key=lambda workload: workload.rank):
        workload.entitled = not workload.started
        if workload.shape:
            planner = Planner(state, workload, workload.shape.demand)
            if isinstance(plan := planner.decide(), Plan):
                carry_out(state, planner, plan)
        if workload.phase is Phase.WAITING:
            workload.entitled = False


def _has_room(workload: Workload) -> bool:
    return workload.queue.fits(workload.usage, PRESENT) and all(
        amount <= node.present.get(resource, 0)
        for node in workload.nodes
        for resource, amount in node.held_by(workload).items()
        if amount
    )


def ahead_of(workload: Workload, queue: ClusterQueue) -> Workload | None:
    """Who keeps a workload from being tried."""
    if blocker := queue.line.blocker(workload):
        return blocker
    shape = workload.shape
    if shape and shape.parked and (shape.wait is Wait.CAP or not queue.line.strict):
        return None
    if preemptor := queue.blocking_promise(workload):
        return preemptor
    first = queue.line.first()
    if first is None or (first is shape and not queue.line.strict):
        return None
    head = first.members[0]
    return head if head.uid != workload.uid and queue.line.order(head) < queue.line.order(workload) else None


def report_waits(state: State, *, calm: bool) -> None:
    """While cycles are still to come, a workload that has not had its turn has nothing to report."""
    changed: dict[Wait, list[str]] = {}
    workloads, state.unreported = state.unreported, {}
    if calm:
        workloads, state.untried = state.untried | workloads, {}
    for workload in workloads:
        shape = workload.shape
        if workload.started:
            continue
        if workload.phase is Phase.PROMISED:
            wait = Wait.VICTIMS
        elif shape is None:
            barred = bar(state, workload)
            assert barred
            wait = wait_for(barred)
        elif not (calm or shape.parked):
            state.untried[workload] = None
            continue
        else:
            wait = Wait.BEHIND if ahead_of(workload, shape.queue) or not shape.parked else shape.wait or Wait.BEHIND
        if wait is not workload.reported:
            workload.reported = wait
            changed.setdefault(wait, []).append(workload.uid)
    state.effects += [Waiting(tuple(uids), wait) for wait, uids in changed.items()]
