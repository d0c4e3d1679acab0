"""Who gets a reservation, and which quota and nodes it is for."""

import heapq
from collections.abc import Container, Iterator
from math import inf
from operator import attrgetter

from trainshed.scheduler.forecast import assignments
from trainshed.scheduler.lines import Shape
from trainshed.scheduler.nodes import add
from trainshed.scheduler.placement import Ask, Vacancy
from trainshed.scheduler.planning import Planner, Refusal
from trainshed.scheduler.queues import ClusterQueue
from trainshed.scheduler.reasons import Wait
from trainshed.scheduler.reservations import Reservation, taken
from trainshed.scheduler.specs import Preempt
from trainshed.scheduler.state import State
from trainshed.scheduler.workloads import Workload

MOST = 16
"""Every start is checked against every reservation, so only the best-ranked gangs have one."""
TAKES_TURNS_FOR = 2 * 86400


def resume(state: State) -> None:
    """After a restart, make the reservations again before anything can start in their room."""
    shapes = (shape for queue in state.hierarchy.queues.values() for shape in queue.line.shapes.values())
    overdue = (shape for shape in shapes if shape.members[0].is_overdue(state.now))
    firsts = {shape.queue: shape for shape in sorted(overdue, key=attrgetter("rank"), reverse=True)}
    for shape in heapq.nsmallest(MOST, firsts.values(), key=attrgetter("rank")):
        workload, line = shape.members[0], shape.queue.line
        if not line.strict or line.first() is shape:
            outcome = Planner(state, workload, shape.demand).decide()
            if isinstance(outcome, Refusal):
                consider(state, shape, outcome.wait)


def consider(state: State, shape: Shape, wait: Wait) -> None:
    """Give the first of a shape that cannot start a reservation, if it is due one, or look again at its own."""
    workload, queue = shape.members[0], shape.queue
    if wait not in (Wait.QUOTA, Wait.NODES, Wait.RESERVED):
        state.cancel_reservation(workload)
        return
    if not workload.is_overdue(state.now):
        return
    # Looking costs as much as there are running workloads, so the longer it waits, the less often.
    again = state.now + max((state.now - workload.waiting_since) // 2, 1, state.settings.reserve_after or 0)
    rival = _rival(state, workload, queue)
    mine = rival if rival and rival.workload is workload else None
    if rival and not mine and rival.is_ahead_of(workload, queue):
        if rival.queue is not queue:
            state.set_timer(workload, workload.due, again, workload.waiting_since + TAKES_TURNS_FOR)
        return
    workload.reserve_at = again
    state.set_timer(workload, again)
    planner = Planner(state, workload, shape.demand)
    best = min(_claims(state, planner, mine), key=lambda claim: (claim.starts_by, len(claim.awaited)), default=None)
    if best is None:
        state.cancel_reservation(workload)
    elif not mine or not _still_suits(planner, mine):
        if rival:
            state.cancel_reservation(rival.workload)
        state.reservations[queue] = best
    elif best.usage == mine.usage and (not mine.awaited or 0 < best.starts_by < mine.starts_by):
        moved = best.nodes != mine.nodes or best.starts_by != mine.starts_by
        mine.asks, mine.nodes, mine.awaited = best.asks, best.nodes, best.awaited
        if moved:
            state.wake_held(mine)


def _rival(state: State, workload: Workload, queue: ClusterQueue) -> Reservation | None:
    """The one that would have to go for this gang to have another.

    Several in one tree evict more backfill, and start large gangs no sooner. So they take turns, but not for ever.
    """
    if own := state.reservations.get(queue):
        return own
    every = list(state.reservations.values())
    near = [
        other
        for other in (every if _takes_turns(workload, queue, state.now) else ())
        if other.queue.tree is queue.tree
        and (other.is_ahead_of(workload, queue) or _takes_turns(other.workload, other.queue, state.now))
    ]
    return max(near or (every if len(every) >= MOST else []), key=lambda other: other.workload.rank, default=None)


def _takes_turns(workload: Workload, queue: ClusterQueue, now: int) -> bool:
    policy = queue.spec.preemption
    evicts = policy.reclaim is not Preempt.NEVER or policy.within_queue is not Preempt.NEVER
    return evicts and now < workload.waiting_since + TAKES_TURNS_FOR


def _still_suits(planner: Planner, reservation: Reservation) -> bool:
    """Its nodes stay the same while they can, so that what has drained from them is not given up."""
    for assignment in assignments(planner.demand):
        if assignment.usage == reservation.usage:
            asks = planner.asks(assignment)
            return all(any(node in ask.selection.paths for ask in asks) for node in reservation.nodes)
    return False


def _claims(state: State, planner: Planner, mine: Reservation | None) -> Iterator[Reservation]:
    workload, queue = planner.workload, planner.queue
    peers = [other for other in state.hierarchy.queues.values() if other.tree is queue.tree]
    overdue = workload.waiting_since + (state.settings.reserve_after or 0)
    for assignment in assignments(planner.demand):
        reservation = Reservation(workload, planner.demand.total(state.settings.gpu), queue, assignment.usage, peers)
        # A borrower can only wait for other borrowers. Within its guarantee, it may wait for anyone's nodes.
        within = queue.within(assignment.usage)
        rivals = [each for each in state.hierarchy.queues.values() if within or not reservation.yields_to(each, {})]
        running = [other for each in rivals for other in each.running]
        for other in running:
            if other.admission.at > overdue:
                reservation.note_start(other)
        passers = mine.backfill if mine else _passed_before_restart(state, reservation, peers)
        if _find_room(state, reservation, planner.asks(assignment), running, passers):
            yield reservation


def _passed_before_restart(state: State, new: Reservation, peers: list[ClusterQueue]) -> set[Workload]:
    """Reservations are not stored. The gang is taken to have had one since the last overdue gang ahead started."""
    ahead = (other for peer in peers for other in peer.running if other.gpus > 1 and other.rank < new.workload.rank)
    patience = state.settings.reserve_after or 0
    turn = max((at for other in ahead if (at := other.admission.at) >= other.spec.created + patience), default=0)
    return {other for other in new.backfill if turn < other.admission.at <= state.adopted_at}


def _find_room(
    state: State, reservation: Reservation, asks: list[Ask], running: list[Workload], passers: Container[Workload]
) -> bool:
    """Imagine workloads gone, soonest first, until the gang fits. False if guarantees would keep it out even so."""
    queue, usage = reservation.queue, reservation.usage

    def ends(other: Workload) -> float:
        return state.now if other in passers else other.deadline() or inf

    def turn(other: Workload) -> tuple[float, int, str]:
        """Where no time limit tells, the emptiest nodes are likely to be free first."""
        free, _, name = other.nodes[0].entry[:3] if other.nodes else (0, 0, "")
        return ends(other), -free, name

    vacancy = Vacancy(asks, state.nodes.planned, state.settings.fit)
    seats = vacancy.seats()
    gone: list[Workload] = []
    for other in sorted(running, key=turn):
        if seats is not None and queue.fits(usage):
            break
        if reservation.yields_to(other.queue, {}) and not (seats is None and queue.within(usage)):
            continue
        gone.append(other)
        other.queue.charge(other.usage, -1)
        if seats is None:
            vacancy.vacate(other)
            seats = vacancy.seats()
    found = seats is not None and queue.fits(usage)
    if seats is not None and found:
        reservation.asks, reservation.nodes = asks, taken(asks, seats)
        gone = _in_the_way(reservation, gone)
        reservation.awaited = {other: ends(other) for other in gone if other not in passers}
    for other in gone:
        other.queue.charge(other.usage, 1)
    return found


def _in_the_way(reservation: Reservation, gone: list[Workload]) -> list[Workload]:
    """Of workloads that are imagined gone, put back those that the reserved room can do without, the last first."""
    spare = {node: dict(node.planned) for node in reservation.nodes}

    def count(other: Workload, sign: int) -> None:
        for node in filter(spare.__contains__, other.nodes):
            add(spare[node], node.held_by(other), sign)

    for other in gone:
        count(other, 1)
    needed = []
    for other in reversed(gone):
        other.queue.charge(other.usage, 1)
        count(other, -1)
        wanted = ((node, *item) for node in other.nodes for item in reservation.nodes.get(node, {}).items())
        if not reservation.queue.fits(reservation.usage) or any(spare[n].get(r, 0) < v for n, r, v in wanted):
            other.queue.charge(other.usage, -1)
            count(other, 1)
            needed.append(other)
    return needed
