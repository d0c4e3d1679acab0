"""Who gets a reservation, and which quota and nodes it is for."""

from collections.abc import Container, Iterator
from math import inf

from trainshed.scheduler.forecast import assignments
from trainshed.scheduler.lines import Shape
from trainshed.scheduler.placement import Ask, Vacancy
from trainshed.scheduler.planning import Planner
from trainshed.scheduler.queues import ClusterQueue
from trainshed.scheduler.reasons import Wait
from trainshed.scheduler.reservations import Reservation, taken
from trainshed.scheduler.state import State
from trainshed.scheduler.workloads import Workload

MOST = 16
"""Every start is checked against every reservation, so only the best-ranked gangs have one. A tree has one at most:
more only evict more backfill, and start large gangs no sooner."""


def consider(state: State, shape: Shape) -> None:
    """Give the first of a shape that was just set aside a reservation, if it is due one, or look again at its own."""
    workload, queue = shape.members[0], shape.queue
    if shape.wait not in (Wait.QUOTA, Wait.NODES, Wait.RESERVED):
        state.cancel_reservation(workload)
        return
    if not workload.is_overdue(state.now):
        return
    rival = _rival(state, queue)
    mine = rival if rival and rival.workload is workload else None
    if rival and not mine and rival.is_ahead_of(workload, queue):
        return
    # Looking costs as much as there are running workloads, so the longer it waits, the less often.
    waited = state.now - workload.waiting_since
    workload.reserve_at = state.now + max(waited // 2, 1, state.settings.reserve_after or 0)
    state.set_timer(workload, workload.reserve_at)
    planner = Planner(state, workload, shape.demand)
    claims = _claims(state, planner, mine.backfill if mine else ())
    best = min(claims, key=lambda claim: (claim.starts_by, len(claim.awaited)), default=None)
    if best is None:
        state.cancel_reservation(workload)
    elif not mine or not _still_suits(planner, mine):
        if rival:
            state.cancel_reservation(rival.workload)
        state.reservations[queue] = best
    elif best.usage == mine.usage and (not mine.awaited or 0 < best.starts_by < mine.starts_by):
        mine.asks, mine.nodes, mine.awaited = best.asks, best.nodes, best.awaited


def _rival(state: State, queue: ClusterQueue) -> Reservation | None:
    """The one that would have to go for this queue to have another."""
    every = list(state.reservations.values())
    near = [other for other in every if other.queue.tree is queue.tree]
    full = near or (every if len(every) >= MOST else [])
    return state.reservations.get(queue) or max(full, key=lambda other: other.workload.rank, default=None)


def _still_suits(planner: Planner, reservation: Reservation) -> bool:
    """Its nodes stay the same while they can, so that what has drained from them is not given up."""
    for assignment in assignments(planner.demand):
        if assignment.usage == reservation.usage:
            asks = planner.asks(assignment)
            return all(any(node in ask.selection.paths for ask in asks) for node in reservation.nodes)
    return False


def _claims(state: State, planner: Planner, passers: Container[Workload]) -> Iterator[Reservation]:
    """`passers` started in spite of its reservation, so it waits for none of them."""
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
        if _find_room(state, reservation, planner.asks(assignment), running, passers):
            yield reservation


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
    fits = queue.fits(usage)
    for other in gone:
        other.queue.charge(other.usage, 1)
    if seats is None or not fits:
        return False
    reservation.asks, reservation.nodes = asks, taken(asks, seats)
    reservation.awaited = {other: ends(other) for other in gone if other not in passers}
    return True
