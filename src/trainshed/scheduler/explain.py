"""Why a workload waits and what would start it, worked out on demand so that scheduling need not."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import islice
from math import inf

from msgspec import structs

from trainshed.scheduler.flavors import Assignment, Demand, Option
from trainshed.scheduler.matching import untolerated
from trainshed.scheduler.nodes import add
from trainshed.scheduler.placement import Unplaced, place
from trainshed.scheduler.planning import Plan, Planner, Refusal
from trainshed.scheduler.policies import group_key
from trainshed.scheduler.pools import plain
from trainshed.scheduler.queues import ClusterQueue
from trainshed.scheduler.quota import PRESENT, Usage
from trainshed.scheduler.reasons import (
    SHOWN,
    AwaitingVictims,
    Behind,
    Cap,
    FlavorRefusal,
    Holder,
    NoNodes,
    NoQuota,
    QuotaShortfall,
    RaisePriority,
    RaiseQuota,
    Reason,
    Remedy,
    Reserved,
    Shrink,
    Wait,
    WaitUntil,
)
from trainshed.scheduler.reports import Outlook
from trainshed.scheduler.reservations import Reservation
from trainshed.scheduler.routing import bar, wait_for
from trainshed.scheduler.specs import PODS, Cell, WorkloadSpec
from trainshed.scheduler.state import State
from trainshed.scheduler.upkeep import ahead_of, in_the_way
from trainshed.scheduler.workloads import Phase, Workload

_TRIALS = 8
"""How many priorities, or times, a remedy is looked for at."""


def in_order(queue: ClusterQueue) -> Iterator[Workload]:
    members = [shape.members for shape in queue.line.shapes.values()]
    return iter(heapq.merge(sorted(queue.promised, key=queue.line.order), *members, key=queue.line.order))


def outlook(state: State, workload: Workload, *, remedies: bool) -> Outlook:
    """Of a workload that waits, or of one that has not been submitted."""
    queue = workload.local.queue
    if workload.phase is Phase.PROMISED:
        others = in_the_way(state, workload)
        victims = [other for other in others if other.evicted_for == workload.uid] or others
        reason = AwaitingVictims(tuple(victim.uid for victim in victims))
        return _in_line(Outlook(reason, Wait.VICTIMS, workload.admission), workload, workload.queue)
    if (barred := bar(state, workload)) or queue is None:
        assert barred
        return Outlook(barred, wait_for(barred), cluster_queue=queue.name if queue else None)
    shape = workload.shape
    demand = shape.demand if shape else Demand(workload.spec, workload.counts(), queue, state.catalog)
    planner = Planner(state, workload, demand)
    outcome = planner.decide()
    blocker = ahead_of(workload, queue)
    if isinstance(outcome, Plan) and shape and shape.behind and shape.behind.shape:
        blocker = blocker or shape.behind
    if blocker and (isinstance(outcome, Plan) or outcome.wait in (Wait.QUOTA, Wait.NODES)):
        theirs = blocker.local.queue or queue
        result = Outlook(Behind(blocker.uid, theirs.name), Wait.BEHIND)
    elif isinstance(outcome, Refusal):
        result = _refused(planner, outcome)
    elif shape and shape.parked and (held := [each for each in state.reservations.values() if shape in each.held]):
        # It is tried again when room comes free, or the reservation ends.
        result = Outlook(_reserved(held[0]), Wait.RESERVED)
    elif shape and shape.parked and outcome.victims:
        # As in Kueue, it looks for victims again only when quota is next released.
        planner.may_preempt = False
        refusal = planner.decide()
        result = _plan_outlook(planner, refusal) if isinstance(refusal, Plan) else _refused(planner, refusal)
    else:
        result = _plan_outlook(planner, outcome)
    if remedies and result.wait not in (None, Wait.VICTIMS):
        result = structs.replace(result, remedies=tuple(_remedies(planner, outcome, blocker)))
        if isinstance(result.reason, NoQuota):
            refusals = tuple(_with_owners(state, queue, refusal) for refusal in result.reason.refusals)
            result = structs.replace(result, reason=structs.replace(result.reason, refusals=refusals))
    result = structs.replace(result, reserved=bool(state.reservation_of(workload)), cluster_queue=queue.name)
    # Its place takes a look at every shape, which is too much to spend on each waiting workload's reason.
    return _in_line(result, workload, queue) if remedies else result


def _reserved(reservation: Reservation) -> Reserved:
    until = int(reservation.starts_by) if 0 < reservation.starts_by < inf else None
    return Reserved(reservation.workload.uid, reservation.queue.name, until)


def _refused(planner: Planner, refusal: Refusal) -> Outlook:
    return Outlook(reason_for(planner.state, refusal, planner.spec), refusal.wait)


def _plan_outlook(planner: Planner, plan: Plan) -> Outlook:
    state, admission = planner.state, planner.admission(plan)
    if plan.victims is None:
        return Outlook(admission=state.with_devices(planner.spec, admission, state.now, None))
    evictions = planner.evictions(plan)
    victims = [eviction.uid for eviction in evictions] or [other.uid for other in planner.queue.tree.evicting]
    return Outlook(AwaitingVictims(tuple(victims)), Wait.VICTIMS, admission, tuple(evictions))


def _in_line(outlook: Outlook, workload: Workload, queue: ClusterQueue) -> Outlook:
    order = queue.line.order
    position = queue.line.count_ahead(workload) + sum(order(other) < order(workload) for other in queue.promised)
    ahead = tuple(other.uid for other in islice(in_order(queue), min(position, SHOWN))) if position else ()
    return structs.replace(outlook, cluster_queue=queue.name, position=position, ahead=ahead)


def reason_for(state: State, refusal: Refusal, spec: WorkloadSpec) -> Reason:
    demand = refusal.assignment.demand
    if demand.uncovered:
        return demand.uncovered
    if refusal.cap:
        holders = (w.uid for w in demand.queue.holders if _count_together(refusal.cap.cap, spec, w.spec))
        return structs.replace(refusal.cap, holders=tuple(islice(holders, SHOWN)))
    if refusal.reservation:
        return _reserved(refusal.reservation)
    if refusal.unplaced:
        return _no_nodes(state, demand, refusal.unplaced)
    return _no_quota(state, refusal.assignment)


def _count_together(cap: Cap, one: WorkloadSpec, other: WorkloadSpec) -> bool:
    if cap is Cap.GPUS_PER_GROUP:
        return group_key(one) == group_key(other)
    return cap is Cap.RUNNING or one.user == other.user


def _available(queue: ClusterQueue, cell: Cell) -> int:
    return max(0, min(queue.available(cell), queue.available(cell, PRESENT)))


def _short(queue: ClusterQueue, option: Option, taken: Usage) -> dict[Cell, int]:
    needs = {cell: amount + taken.get(cell, 0) for cell, amount in option.usage.items()}
    return {cell: need for cell, need in needs.items() if need > _available(queue, cell)}


def _no_quota(state: State, assignment: Assignment) -> NoQuota:
    """For the slot that found no flavor, or else the first whose flavor is short."""
    demand, queue = assignment.demand, assignment.demand.queue
    taken: dict[Cell, int] = {}
    slot = assignment.stuck or demand.slots[0]
    for candidate, chosen in zip(demand.slots, assignment.options, strict=False):
        if not assignment.stuck and _short(queue, chosen, taken):
            slot = candidate
            break
        for cell, amount in chosen.usage.items():
            taken[cell] = taken.get(cell, 0) + amount
    refusals: list[FlavorRefusal] = []
    for option in slot.options:
        if option.refusal:
            refusals.append(option.refusal)
        else:
            refusals += [_shortfall(state, queue, *item) for item in _short(queue, option, taken).items()]
    return NoQuota(demand.pod_sets[slot.pod_sets[0]].name, tuple(refusals))


def _shortfall(state: State, queue: ClusterQueue, cell: Cell, need: int) -> QuotaShortfall:
    """Its holders are the queue's own workloads and those of borrowers: the others use only what is theirs."""
    queue.tree.index_borrowers()
    limited = _at_limit(queue, cell, need)
    borrowers = [] if limited else [q for q in queue.tree.shares if q is not queue and q.over([cell])]
    workloads = dict.fromkeys(w for q in [queue, *borrowers] for w in q.holders) | queue.tree.evicting
    holders = _holders(state, ((w, w.usage[cell]) for w in workloads if cell in w.usage))
    used = max(book.get(cell, 0) for book in queue.books)
    return QuotaShortfall(cell, need, _available(queue, cell), queue.ceiling(cell), queue.quota[cell], used, holders)


def _at_limit(queue: ClusterQueue, cell: Cell, need: int) -> bool:
    """Whether its own borrowing limit stops it, so that what other queues use makes no difference."""
    return cell in queue.limit and need > queue.limit[cell] - queue.used.get(cell, 0)


def _with_owners(state: State, queue: ClusterQueue, short: FlavorRefusal) -> FlavorRefusal:
    """This walks the whole tree, which is too slow to do for the condition of every workload that waits."""
    if not isinstance(short, QuotaShortfall) or short.used + short.need <= short.nominal:
        return short
    cell = short.cell
    if _at_limit(queue, cell, short.need):
        return short
    others = (q for q in state.hierarchy.queues.values() if q.tree is queue.tree and q is not queue)
    lenders = (q for q in others if q.used.get(cell, 0) > q.kept.get(cell, 0) and not q.over([cell]))
    staying = (w for q in lenders for w in q.holders if cell in w.usage and w.phase is not Phase.EVICTING)
    return structs.replace(short, owners=_holders(state, ((w, w.usage[cell]) for w in staying)))


def _holders(state: State, amounts: Iterable[tuple[Workload, int]]) -> tuple[Holder, ...]:
    holders = []
    for workload, amount in heapq.nsmallest(SHOWN, amounts, key=lambda item: (-item[1], item[0].uid)):
        phase, until = workload.phase, workload.protected_until()
        protected = until if phase is Phase.RUNNING and until > state.now else None
        evicting, promised = phase is Phase.EVICTING, phase is Phase.PROMISED
        priority = workload.spec.priority
        holders.append(Holder(workload.uid, workload.queue.name, amount, priority, evicting, promised, protected))
    return tuple(holders)


def _no_nodes(state: State, demand: Demand, unplaced: Unplaced) -> NoNodes:
    ask, overlay, gpu = unplaced.ask, unplaced.overlay, state.settings.gpu
    constraints, pod_set = ask.selection.constraints, demand.pod_sets[ask.index]
    nodes = [node for node in state.nodes.by_name.values() if node.exists]
    schedulable = [node for node in nodes if node.spec.schedulable]
    matching = [node for node in schedulable if constraints.matches(node.spec)]
    usable = [node for node in matching if not untolerated(node.spec.taints, constraints.tolerations)]
    free = {r: [max(0, overlay.get(node, node.free).get(r, 0)) for node in usable] for r, _ in ask.request}
    lacking = {r: count for r, amount in ask.request if (count := sum(left < amount for left in free[r]))}
    wish = ask.topology
    level = (wish.required or next((s.level for s in wish.slices), None)) if wish else None
    domains = ask.survey(overlay).at(ask.depth(wish.required if wish else None))
    short = [r for r, amount in ask.request if sum(free[r]) < amount * ask.count] or list(lacking)
    counted = next((r for r in short or free if plain(r) == gpu), min(short, default=PODS))
    held: dict[str, int] = {}
    for node in usable:
        for tenant, tenancy in node.tenants.items():
            add(held, {tenant.uid: (node.held_by(tenant) if node.pools else tenancy.amounts).get(counted, 0)}, 1)
    unavailable = ((node.name, *item) for node in usable for item in node.spec.unavailable_devices.items())
    return NoNodes(
        pod_set=pod_set.name,
        count=ask.count,
        request=pod_set.requests,
        fit=domains[-1].pods if domains else 0,
        level=level,
        nodes=len(nodes),
        unschedulable=len(nodes) - len(schedulable),
        mismatched=len(schedulable) - len(matching),
        tainted=len(matching) - len(usable),
        lacking={plain(r): count for r, count in lacking.items()},
        free={plain(r): sum(amounts) for r, amounts in free.items() if r != PODS},
        largest={plain(r): max(amounts, default=0) for r, amounts in free.items() if r != PODS},
        fragmented=all(sum(free[r]) >= amount * ask.count for r, amount in ask.request),
        holders=_holders(state, ((state.workloads[uid], amount) for uid, amount in held.items() if amount)),
        held=plain(counted),
        unavailable_devices=tuple(islice(unavailable, SHOWN)) if plain(counted) == gpu else (),
        pool=constraints.pool,
        in_other_pools=sum(not constraints.shares_pool(node.spec) for node in schedulable),
    )


def _remedies(planner: Planner, outcome: Plan | Refusal, blocker: Workload | None) -> Iterator[Remedy]:
    """Each is proven by planning with that one change."""
    state, workload, demand, queue = planner.state, planner.workload, planner.demand, planner.queue
    holders = [w for q in state.hierarchy.queues.values() if q.tree is queue.tree for w in q.holders]
    rivals = [*holders, blocker] if blocker else holders
    least = blocker.spec.priority if blocker else workload.spec.priority
    for priority in sorted({w.spec.priority + 1 for w in rivals if w.spec.priority >= least})[:_TRIALS]:
        raised = Workload(structs.replace(workload.spec, priority=priority), workload.local)
        if isinstance(Planner(state, raised, demand).decide(), Plan) and not ahead_of(raised, queue):
            yield RaisePriority(priority)
            break
    if blocker or isinstance(outcome, Plan):
        return
    times = {queue.preempts_from(workload.spec), *(w.protected_until() for w in holders)}
    for time in sorted(time for time in times if time > state.now)[:_TRIALS]:
        if isinstance(Planner(state, workload, demand, now=time).decide(), Plan):
            yield WaitUntil(time)
            break
    peaceful = Planner(state, workload, demand)
    peaceful.may_preempt = False
    index = max(range(len(demand.counts)), key=demand.counts.__getitem__)
    if demand.counts[index] > 1 and isinstance(plan := peaceful.largest(index, 1), Plan):
        yield Shrink(demand.pod_sets[index].name, plan.assignment.demand.counts[index])
    if outcome.wait in (Wait.QUOTA, Wait.EXCEEDS_MAX_QUOTA):
        yield from _more_quota(planner)


def _more_quota(planner: Planner) -> Iterator[RaiseQuota]:
    """In each slot take the flavor that lacks least. It is a remedy if one cell is short and nodes are not."""
    assignment, queue = Assignment(planner.demand), planner.queue
    for slot in planner.demand.slots:
        options = [option for option in slot.options if not option.refusal]
        if not options:
            return
        assignment.take(min(options, key=lambda option: len(_short(queue, option, assignment.usage))))
    short = [(cell, need) for cell, need in assignment.usage.items() if need > _available(queue, cell)]
    if len(short) == 1 and not isinstance(place(planner.asks(assignment), {}, planner.state.settings.fit), Unplaced):
        cell, need = short[0]
        yield RaiseQuota(cell, need - min(queue.available(cell), queue.available(cell, PRESENT)))
