"""All that the scheduler knows, and the one door through which a workload changes phase."""

from bisect import bisect_left, insort
from collections import Counter
from itertools import islice
from operator import attrgetter

from msgspec import structs
from sortedcontainers import SortedList

from trainshed.scheduler.effects import Admit, Effect, Evict, Preempted
from trainshed.scheduler.fleets import Fleet
from trainshed.scheduler.hierarchy import Hierarchy
from trainshed.scheduler.nodes import Node, Nodes, Tenancy, add
from trainshed.scheduler.queues import ClusterQueue, LocalQueue
from trainshed.scheduler.quota import PRESENT
from trainshed.scheduler.reservations import Reservation
from trainshed.scheduler.specs import PODS, Admission, Cell, Place, Settings, WorkloadSpec
from trainshed.scheduler.wakeups import Wakeups
from trainshed.scheduler.workloads import MOVES, Phase, Workload


class State:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.now = 0
        self.hierarchy = Hierarchy()
        self.catalog = self.hierarchy.catalog
        self.nodes = Nodes(settings.gpu)
        self.fleets: dict[str, Fleet] = {}
        self.doomed: dict[str, str] = {}
        """The pool of each node whose machine is going away."""
        self.wakeups = Wakeups(settings, self.nodes)
        self.workloads: dict[str, Workload] = {}
        self.promised: dict[Workload, None] = {}
        self.evicting: dict[Workload, None] = {}
        self.reservations: dict[ClusterQueue, Reservation] = {}
        """At most one for each queue."""
        self.adopted_at = 0
        """When it last learnt of an admission that it had not made itself, as after a restart."""
        self.has_adopted = False
        """Since it last decided anything."""
        self.displaced: dict[str, set[str]] = {}
        """Whom each preemptor has evicted since the last outside change. It spares them, so evictions always end."""
        self.timers: SortedList[tuple[int, str]] = SortedList()
        self.sampled_at: int | None = None
        """When past usage was last decayed. None while there is none."""
        self.effects: list[Effect] = []

        self.unrouted: dict[Workload, None] = {}
        """Workloads whose place in line has to be worked out again."""
        self.unchecked: dict[Workload, None] = {}
        """Running workloads that may have to stop."""
        self.unlocated: dict[Workload, None] = {}
        """Adopted workloads whose admission names topology domains, but no nodes."""
        self.unreported: dict[Workload, None] = {}
        self.untried: dict[Workload, None] = {}
        """Unreported too, but with nothing to report until they are set aside or all is calm."""
        self.entitled: dict[str, None] = {}
        """Preemptors that have lost their promise to a restart or an edit. They are planned before all others."""
        self.vacated: dict[ClusterQueue, None] = {}
        """Queues that have given room back since the promises were last looked at."""
        self.changed_queues: set[ClusterQueue] = set()
        self.changed_locals: set[LocalQueue] = set()
        self.changed_cohorts: set[str] = set()

    def set_timer(self, workload: Workload, *times: int | None) -> None:
        """For the first of these that is still to come."""
        due = min((time for time in times if time is not None and time > self.now), default=None)
        if due != workload.due:
            if workload.due is not None:
                self.timers.remove((workload.due, workload.uid))
            if due is not None:
                self.timers.add((due, workload.uid))
            workload.due = due

    def leave_line(self, workload: Workload) -> None:
        shape = workload.shape
        if shape:
            was_first = workload is shape.members[0]
            shape.queue.line.remove(shape, workload)
            if not shape.members:
                self.wakeups.forget(shape)
            elif was_first:
                self.wakeups.reranked(shape)
                if shape.queue.line.strict:
                    self.unreported[shape.members[0]] = None
            if was_first:
                self.wakeups.stir(shape.queue)

    def set_pending(self, workload: Workload, pending: bool) -> None:
        if pending != workload.pending:
            workload.pending = pending
            workload.local.pending += 1 if pending else -1
            self.changed_locals.add(workload.local)
            if workload.local.queue:
                self.changed_queues.add(workload.local.queue)

    def reservation_of(self, workload: Workload) -> Reservation | None:
        return next((each for each in self.reservations.values() if each.workload is workload), None)

    def cancel_reservation(self, workload: Workload) -> None:
        """If it has one. Those that it held try again, and the next in its queue and tree get the chance of one."""
        if self.reservations and (reservation := self.reservation_of(workload)):
            del self.reservations[reservation.queue]
            self.wake_held(reservation)
            overdue = [shape for shape in reservation.queue.tree.parked if shape.members[0].is_overdue(self.now)]
            first = min(overdue, key=attrgetter("rank"), default=None)
            for shape in overdue:
                if shape is first or shape.queue is reservation.queue:
                    self.wakeups.wake(shape)
            workload.reserve_at = workload.reserve_at and min(workload.reserve_at, self.now)  # It is due another.

    def wake_held(self, reservation: Reservation) -> None:
        held, reservation.held = reservation.held, {}
        for shape in held:
            if shape.members:
                self.wakeups.wake(shape)

    def promise(self, workload: Workload, admission: Admission, *, entitled: bool) -> None:
        self._move(workload, Phase.PROMISED, admission)
        workload.entitled = entitled
        self.unreported[workload] = None

    def start(self, workload: Workload, admission: Admission) -> None:
        admission = self.with_devices(workload.spec, admission, self.now, workload.attempts)
        workload.attempts += 1
        self.adopt(workload, admission)
        if self.settings.usage_decay:
            workload.local.history.penalise(workload.usage, self.settings.usage_decay)
        self.effects.append(Admit(workload.uid, admission))

    def adopt(self, workload: Workload, admission: Admission) -> None:
        self._move(workload, Phase.RUNNING, admission)
        workload.entitled, workload.reported = False, None
        self.unchecked[workload] = None
        if self.settings.usage_decay and self.sampled_at is None:
            self.sampled_at = self.now

    def evict(self, eviction: Evict) -> None:
        cause = eviction.cause
        self.mark_evicting(self.workloads[eviction.uid], cause.preemptor if isinstance(cause, Preempted) else None)
        self.effects.append(eviction)

    def mark_evicting(self, workload: Workload, preemptor: str | None) -> None:
        self._move(workload, Phase.EVICTING)
        workload.evicted_for = preemptor
        if self.promised or workload.queue.kept:
            # Its room can now stand behind a promise, or in for a loan, in place of room that is free already.
            self.wakeups.freed(workload.queue, workload.nodes)
        self.set_timer(workload)

    def release(self, workload: Workload) -> None:
        """Take back all that it holds or is promised. It waits again."""
        self.vacated[workload.queue] = None
        for reservation in self.reservations.values():
            # What wakes other shapes knows nothing of the victims that a reservation has.
            if reservation.backfill and workload not in reservation.backfill and (shape := reservation.workload.shape):
                self.wakeups.wake(shape)
        self.wakeups.freed(workload.queue, workload.nodes)
        self._move(workload, Phase.WAITING)
        workload.entitled, workload.evicted_for = False, None
        self.unrouted[workload] = None

    def replan(self, workload: Workload) -> None:
        """Take back a promise that may no longer hold, without costing a preemptor its turn."""
        if workload.entitled:
            self.entitled[workload.uid] = None
        self.release(workload)

    def describe(self, workload: Workload, spec: WorkloadSpec, admission: Admission | None = None) -> None:
        """Replace the spec, and maybe the admission, of a workload that is not promised."""
        self.leave_line(workload)
        self.set_pending(workload, False)
        if workload.started:
            self._count(workload, -1)
        old, new = workload.local, self.hierarchy.local(spec.namespace, spec.queue)
        del old.workloads[workload]
        new.workloads[workload] = None
        self.hierarchy.forget_if_unused(old)
        workload.describe(spec, new)
        if admission:
            workload.admission = admission
        if workload.started:
            self._count(workload, 1)

    def with_devices(self, spec: WorkloadSpec, admission: Admission, at: int, attempt: int | None) -> Admission:
        """Give each pod its GPUs, of those that are free now."""
        names = {place.node for assigned in admission.pod_sets for place in assigned.places}
        flavors = {flavor for assigned in admission.pod_sets for flavor in assigned.flavors.values()}
        free = {name: self.nodes.by_name[name].free_devices(flavors) for name in names}
        pod_sets = list(admission.pod_sets)
        for index, pod_set in enumerate(spec.pod_sets):
            if spec.placed and (gpus := pod_set.requests.get(self.settings.gpu)):
                places = tuple(Place(p.node, tuple(islice(free[p.node], gpus))) for p in pod_sets[index].places)
                pod_sets[index] = structs.replace(pod_sets[index], places=places)
        return Admission(admission.cluster_queue, tuple(pod_sets), at, attempt)

    def _move(self, workload: Workload, phase: Phase, admission: Admission | None = None) -> None:
        assert phase in MOVES[workload.phase], (workload.uid, workload.phase, phase)
        if workload.phase is Phase.WAITING:
            self.leave_line(workload)
            self.cancel_reservation(workload)
        else:
            self._count(workload, -1)
        workload.phase = phase
        if admission:
            workload.admission, workload.queue = admission, self.hierarchy.queue(admission.cluster_queue)
        if phase is not Phase.WAITING:
            self._count(workload, 1)
        if workload.started:
            self.set_pending(workload, False)
        for reservation in self.reservations.values():
            (reservation.note_start if phase is Phase.RUNNING else reservation.note_stop)(workload)

    def _count(self, workload: Workload, sign: int) -> None:
        """Enter a workload in every total and index of its phase, or with `sign` -1 take it out."""
        queue, phase, spec = workload.queue, workload.phase, workload.spec
        if sign > 0:
            self._take_up(workload)
        else:
            for node in workload.nodes:
                self.nodes.move_out(node, workload)
        queue.line.changes += 1
        usage = workload.usage
        indexes = [queue.holders]
        if phase is Phase.EVICTING:
            indexes += self.evicting, queue.tree.evicting, queue.evicting
        else:
            queue.charge(usage, sign)
            for cell, amount in usage.items():
                queue.by_priority.add(cell, spec.priority, sign * amount)
            queue.tree.stale[queue] = None
        self.wakeups.charged(queue)
        if phase is Phase.PROMISED:
            indexes += self.promised, queue.tree.promised, queue.promised
        else:
            queue.charge(usage, sign, PRESENT)
            workload.local.admitted += sign
            for cell, amount in usage.items():
                _tally(workload.local.usage, cell, sign * amount)
            self.changed_locals.add(workload.local)
        if phase is Phase.RUNNING and sign > 0:
            insort(queue.running, workload, key=Workload.victim_rank)
        elif phase is Phase.RUNNING:
            del queue.running[bisect_left(queue.running, workload.victim_rank(), key=Workload.victim_rank)]
        for index in indexes:
            if sign > 0:
                index[workload] = None
            else:
                del index[workload]
        _tally(queue.jobs_by_user, spec.user, sign)
        _tally(queue.gpus_by_user, spec.user, sign * workload.gpus)
        self.changed_queues.add(queue)

    def _take_up(self, workload: Workload) -> None:
        """Work out what the admission holds, less the pods that are done, and move in on its nodes."""
        usage: dict[Cell, int] = {}
        tenancies: dict[Node, Tenancy] = {}
        wanted = {p.name: (p.requests, n) for p, n in zip(workload.spec.pod_sets, workload.counts(), strict=True)}
        for assigned in workload.admission.pod_sets:
            requests, left = wanted.get(assigned.name, ({}, assigned.count))
            if not (left and assigned.count):
                continue
            for resource, flavor in assigned.flavors.items():
                if amount := assigned.usage.get(resource, 0) * min(left, assigned.count) // assigned.count:
                    cell = Cell(flavor, resource)
                    usage[cell] = usage.get(cell, 0) + amount
            for place in assigned.places:
                tenancy = tenancies.setdefault(self.nodes.named(place.node), Tenancy({PODS: 0}, []))
                add(tenancy.amounts, requests, 1)
                tenancy.amounts[PODS] += 1
                tenancy.devices += place.devices
        workload.usage, workload.nodes = usage, tuple(tenancies)
        workload.gpus = sum(amount for cell, amount in usage.items() if cell.resource == self.settings.gpu)
        for node, tenancy in tenancies.items():
            self.nodes.move_in(node, workload, tenancy)


def _tally[Key](totals: Counter[Key], key: Key, change: int) -> None:
    totals[key] += change
    if not totals[key]:
        del totals[key]
