"""The same queues and nodes with nothing running and nothing stopped, to tell "not now" from "never"."""

from msgspec import structs

from trainshed.scheduler import events, intake
from trainshed.scheduler.explain import reason_for
from trainshed.scheduler.flavors import Demand
from trainshed.scheduler.fleets import Stage
from trainshed.scheduler.forecast import forecast
from trainshed.scheduler.planning import Plan, Planner
from trainshed.scheduler.queues import LocalQueue
from trainshed.scheduler.reasons import Growth, NoNodes, Reason
from trainshed.scheduler.routing import bar, catch_up
from trainshed.scheduler.specs import Settings, StopPolicy, WorkloadSpec
from trainshed.scheduler.state import State
from trainshed.scheduler.workloads import Workload

# Kubernetes taints a node like this while it is cordoned, not ready or under pressure.
_PASSING_TAINT = "node.kubernetes.io/"


def stranger(state: State, spec: WorkloadSpec) -> Workload:
    """A workload that the state does not know of."""
    key = spec.namespace, spec.queue
    return Workload(spec, state.hierarchy.locals.get(key) or LocalQueue(*key))


class IdleCluster:
    def __init__(self, settings: Settings) -> None:
        self._state = State(settings)

    def handle(self, event: events.Event) -> None:
        match event:
            case events.TimePassed() | events.WorkloadUpserted() | events.WorkloadFinished() | events.GangStopped():
                return
            case events.ProgressReported():
                return
            case events.NodeUpserted(node):
                taints = tuple(taint for taint in node.taints if not taint.key.startswith(_PASSING_TAINT))
                node = structs.replace(node, taints=taints, schedulable=True, unavailable_devices={}, used_by_others={})
                event = events.NodeUpserted(node)
            case events.ClusterQueueUpserted(queue):
                event = events.ClusterQueueUpserted(structs.replace(queue, stop_policy=StopPolicy.NONE))
            case events.LocalQueueUpserted(local):
                event = events.LocalQueueUpserted(structs.replace(local, stop_policy=StopPolicy.NONE))
            case events.FleetChanged(fleet):
                joined = (m.moved(Stage.BUSY, 0) for m in fleet.machines if m.node and m.stage is not Stage.STARTING)
                event = events.FleetChanged(structs.replace(fleet, machines=tuple(joined), failure=None))
        intake.handle(self._state, event)

    def never_fits(self, spec: WorkloadSpec) -> Reason | None:
        state = self._state
        catch_up(state)
        workload = stranger(state, structs.replace(spec, active=True, not_before=0, max_execution_time=None))
        queue = workload.local.queue
        if (barred := bar(state, workload)) or queue is None:
            return barred
        demand = Demand(spec, workload.counts(), queue, state.catalog)
        outcome = Planner(state, workload, demand).decide()
        if isinstance(outcome, Plan):
            return None
        reason = reason_for(state, outcome, spec)
        grown = forecast(state, state.fleets, (workload, demand)).reasons.get(workload) if state.fleets else None
        if grown and grown.growth is Growth.STARTING:
            return None
        if grown and isinstance(reason, NoNodes):
            return structs.replace(grown, growth=Growth.NEVER, nodes=reason)
        return reason
