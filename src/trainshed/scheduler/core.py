"""The scheduler's one door."""

from msgspec import structs

from trainshed.scheduler import explain, intake, reserving, scaling, status, upkeep
from trainshed.scheduler.cycle import Cycle
from trainshed.scheduler.effects import Effect
from trainshed.scheduler.estimates import Estimates
from trainshed.scheduler.events import Event, TimePassed
from trainshed.scheduler.flavors import Demand
from trainshed.scheduler.fleets import Fleet, Scaling
from trainshed.scheduler.forecast import Forecast, forecast
from trainshed.scheduler.idle import IdleCluster, stranger
from trainshed.scheduler.reasons import AwaitingMachines, Growth, NoNodes, Reason
from trainshed.scheduler.reports import Changes, ClusterQueueStatus, LocalQueueStatus, Outlook
from trainshed.scheduler.routing import catch_up
from trainshed.scheduler.specs import Admission, Settings, WorkloadSpec
from trainshed.scheduler.state import State
from trainshed.scheduler.workloads import Workload


class Scheduler:
    """Events in, effects out. The same calls always give the same answers."""

    def __init__(self, settings: Settings | None = None) -> None:
        self._state = State(settings or Settings())
        self._idle = IdleCluster(self._state.settings)
        self._forecast: Forecast | None = None
        """Kept until something changes, because `why` is asked of every workload in line."""
        self._estimates: Estimates | None = None
        """They are kept for half a minute: if few, only while nothing else changes."""

    def handle(self, event: Event) -> None:
        """Take note of a change. Nothing is decided until `schedule`."""
        if not isinstance(event, TimePassed) or event.now > self._state.now:
            self._forecast = None
        if not isinstance(event, TimePassed):
            self._forget_estimates()
        intake.handle(self._state, event)
        self._idle.handle(event)

    def schedule(self, max_cycles: int | None = None) -> list[Effect]:
        """Decide until nothing is left to decide, or for `max_cycles`. A cycle tries one head from each queue."""
        state = self._state
        cycles = 0
        while True:
            catch_up(state)
            upkeep.stop_gangs(state)
            if state.vacated or state.entitled:
                upkeep.keep_promises(state)
            if state.has_adopted:
                state.has_adopted = False
                reserving.resume(state)
            if cycles == max_cycles or not state.wakeups.busy:
                break
            state.wakeups.advance(state.now)
            if state.wakeups.stirred:
                Cycle(state).run()
            cycles += 1
        upkeep.stop_gangs(state)
        if state.unreported or state.untried:
            upkeep.report_waits(state, calm=not state.wakeups.busy)
        effects, state.effects = state.effects, []
        if effects:
            self._forecast = None
            self._forget_estimates()
        return effects

    def scale(self, *observed: Fleet) -> dict[str, Scaling]:
        """What each pool that can grow should do now. Nothing changes. `scaling` shows how to act on it.

        Fleets that are given stand in for those last reported.
        """
        return scaling.scale(self._caught_up(), observed)

    @property
    def busy(self) -> bool:
        """Whether `schedule` has more to do without any new event."""
        state = self._caught_up()
        chores = state.unchecked, state.unreported, state.untried, state.entitled, state.vacated
        return state.wakeups.busy or any(chores)

    def next_due(self) -> int | None:
        """The next time at which a `TimePassed` could change anything."""
        state, decay = self._state, self._state.settings.usage_decay
        times = [state.timers[0][0]] if state.timers else []
        if decay and state.sampled_at is not None:
            times.append(state.sampled_at + decay.sampling_interval)
        return min(times, default=None)

    def admission(self, uid: str) -> Admission | None:
        """What the workload holds, if anything."""
        workload = self._state.workloads.get(uid)
        return workload.admission if workload and workload.started else None

    def why(self, uid: str, *, remedies: bool = True) -> Outlook | None:
        """Why the workload waits, worked out now. None if it is admitted or unknown.

        Remedies cost several trial decisions, and come with its place in line: leave them out when wording a condition.
        """
        state = self._caught_up()
        workload = state.workloads.get(uid)
        return self._outlook(workload, remedies=remedies) if workload and not workload.started else None

    def preview(self, spec: WorkloadSpec) -> Outlook:
        """What would happen if this workload were submitted now. Nothing changes."""
        state = self._caught_up()
        return self._outlook(stranger(state, spec), remedies=True)

    def estimates(self) -> Estimates:
        """When the workloads that wait should start, by time limits and reported progress."""
        state = self._caught_up()
        if self._estimates is None or state.now > self._estimates.made_at + 30:
            self._estimates = Estimates(state, Scheduler(state.settings))
        return self._estimates

    def _forget_estimates(self) -> None:
        if self._estimates is not None and not self._estimates.costly:
            self._estimates = None

    def never_fits(self, spec: WorkloadSpec) -> Reason | None:
        """Why these queues and nodes could not hold the workload even if idle, or None if they could.

        Stop policies, delays, cordons, others' pods and unavailable GPUs are taken to pass.
        """
        return self._idle.never_fits(spec)

    def queue_order(self, cluster_queue: str) -> list[str]:
        """The uids of the workloads in line, first to last."""
        queue = self._caught_up().hierarchy.queues.get(cluster_queue)
        return [workload.uid for workload in explain.in_order(queue)] if queue else []

    def cluster_queue_status(self, name: str) -> ClusterQueueStatus | None:
        queue = self._caught_up().hierarchy.queues.get(name)
        return status.of_cluster_queue(queue) if queue and queue.exists else None

    def local_queue_status(self, namespace: str, name: str) -> LocalQueueStatus | None:
        local = self._caught_up().hierarchy.locals.get((namespace, name))
        return status.of_local_queue(local, local.queue) if local and local.queue else None

    def cohort_share(self, name: str) -> int | None:
        """The cohort's weighted share, as in `ClusterQueueStatus`."""
        cohort = self._caught_up().hierarchy.cohorts.get(name)
        return cohort.weighted_share() if cohort else None

    def take_changes(self) -> Changes:
        """Whose status may have changed since the last call."""
        return status.take_changes(self._caught_up())

    def _outlook(self, workload: Workload, *, remedies: bool) -> Outlook:
        outlook = explain.outlook(self._state, workload, remedies=remedies)
        if not (self._state.fleets and isinstance(outlook.reason, NoNodes) and (growth := self._growth(workload))):
            return outlook
        if growth.growth is not Growth.STARTING:
            never = self.never_fits(workload.spec)
            growth = never if isinstance(never, AwaitingMachines) else growth
        return structs.replace(outlook, reason=structs.replace(growth, nodes=outlook.reason))

    def _growth(self, workload: Workload) -> AwaitingMachines | None:
        state = self._state
        if workload.shape is None:
            assert workload.local.queue
            demand = Demand(workload.spec, workload.counts(), workload.local.queue, state.catalog)
            return forecast(state, scaling.reviewed(state), (workload, demand)).reasons.get(workload)
        self._forecast = self._forecast or forecast(state, scaling.reviewed(state))
        return self._forecast.reasons.get(workload) or self._forecast.reasons.get(workload.shape)

    def _caught_up(self) -> State:
        catch_up(self._state)
        return self._state
