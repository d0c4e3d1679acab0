"""When waiting workloads should start: a copy of the scheduler, run forward through the ends that are known."""

import heapq
from collections.abc import Iterator, Mapping
from operator import attrgetter

from msgspec import structs

from trainshed.scheduler import effects, events
from trainshed.scheduler.events import Event
from trainshed.scheduler.state import State
from trainshed.scheduler.workloads import Phase, Workload
lazy from trainshed.scheduler.core import Scheduler

MANY = 50
"""More estimates than this take too long to work out again after every change."""
MOST_WAITING = 300
MOST_PLACED = 3000
"""Nodes, queues and running workloads together."""
_STEPS = 2000


class Estimates(Mapping[str, int | None]):
    """By uid. None if it waits for jobs whose ends are unknown. One that is left out would be too costly to work out.

    They suppose that nothing more is submitted, and that a job with no limit and no report never ends. The copy is
    made at once, and is run only as far as a look-up needs.
    """

    def __init__(self, state: State, blank: Scheduler) -> None:
        self.made_at = state.now
        self._run: Iterator[bool] = iter(())
        started = [workload for workload in state.workloads.values() if workload.started]
        waiting = [workload for workload in state.workloads.values() if workload.pending]
        ends = [(end, workload.uid, 0) for workload in started if (end := _end(workload, state.now)) is not None]
        if ends:
            too_large = len(started) + len(state.nodes.by_name) + len(state.hierarchy.queues) > MOST_PLACED
            waiting = [] if too_large else heapq.nsmallest(MOST_WAITING, waiting, key=attrgetter("rank"))
        self._starts: dict[str, int | None] = dict.fromkeys(workload.uid for workload in waiting)
        self._unknown = set(self._starts)
        if ends and waiting:
            for event in _copy(state, started, waiting):
                blank.handle(event)
            stopping = {workload.uid for workload in state.evicting}
            limits = {workload.uid: workload.time_left() for workload in (*started, *waiting)}
            self._run = self._run_forward(blank, sorted(ends), stopping, limits)

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[str]:
        return iter(self._starts)

    def __getitem__(self, uid: str) -> int | None:
        for _ in self.steps(uid):
            pass
        return self._starts[uid]

    @property
    def costly(self) -> bool:
        return len(self._starts) - len(self._unknown) > MANY

    def steps(self, uid: str | None = None) -> Iterator[None]:
        """Work out one start, or all, a little at a time. Several callers can take turns at it."""
        while (uid is None or uid in self._unknown) and next(self._run, False):
            yield

    def _run_forward(
        self, scheduler: Scheduler, ends: list[tuple[int, str, int]], stopping: set[str], limits: dict[str, int | None]
    ) -> Iterator[bool]:
        """`ends` is a heap of the time, the uid, and how often the workload had been evicted when that was its end."""
        now = self.made_at
        evictions: dict[str, int] = {}
        for _ in range(_STEPS):
            while ends and ends[0][0] <= now:
                _, uid, count = heapq.heappop(ends)
                if count == evictions.get(uid, 0):
                    evictions[uid] = count + 1
                    stopped = not count and uid in stopping
                    scheduler.handle(events.GangStopped(uid) if stopped else events.WorkloadFinished(uid))
            for effect in scheduler.schedule():
                if isinstance(effect, effects.Admit):
                    if effect.uid in self._unknown:
                        self._unknown.remove(effect.uid)
                        self._starts[effect.uid] = now
                    if (left := limits[effect.uid]) is not None:
                        heapq.heappush(ends, (now + left, effect.uid, evictions.get(effect.uid, 0)))
                elif isinstance(effect, effects.Evict):
                    evictions[effect.uid] = evictions.get(effect.uid, 0) + 1
                    scheduler.handle(events.GangStopped(effect.uid))
            if not scheduler.busy:
                if not ends:
                    break
                now = min(ends[0][0], scheduler.next_due() or ends[0][0])
                scheduler.handle(events.TimePassed(now))
            yield True


def _end(workload: Workload, now: int) -> int | None:
    if workload.phase is Phase.EVICTING:
        return now
    reported = workload.ends_at if workload.ends_at is not None and workload.ends_at >= now else None
    return min((end for end in (reported, workload.deadline()) if end is not None), default=None)


def _copy(state: State, started: list[Workload], waiting: list[Workload]) -> Iterator[Event]:
    hierarchy = state.hierarchy
    yield events.TimePassed(state.now)
    yield from map(events.TopologyUpserted, state.catalog.topologies.values())
    yield from map(events.FlavorUpserted, state.catalog.flavors.values())
    yield from map(events.CohortUpserted, hierarchy.cohort_specs.values())
    yield from (events.ClusterQueueUpserted(queue.spec) for queue in hierarchy.queues.values() if queue.exists)
    yield from (events.LocalQueueUpserted(local.spec) for local in hierarchy.locals.values() if local.queue)
    yield from (events.NamespaceUpserted(*item) for item in hierarchy.namespaces.items())
    yield from (events.NodeUpserted(node.spec) for node in state.nodes.by_name.values() if node.exists)
    for workload in (*started, *waiting):
        spec = structs.replace(workload.spec, past_execution_time=workload.executed)
        admission = workload.admission if workload.started else None
        yield events.WorkloadUpserted(spec, admission, workload.phase is Phase.EVICTING, workload.evicted_for)
        yield events.ProgressReported(workload.uid, workload.saved_at)
