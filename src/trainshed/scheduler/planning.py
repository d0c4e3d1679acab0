"""One workload's decision: flavors, nodes and victims together. Planning changes nothing."""

from bisect import bisect_left
from collections.abc import Collection, Sequence

from msgspec import Struct

from trainshed.scheduler import backfill, pools, topology
from trainshed.scheduler.effects import Evict, Preempted, Rule
from trainshed.scheduler.flavors import Assignment, Demand, Grade, Mark, Resume, Slot, assign
from trainshed.scheduler.lines import Shape
from trainshed.scheduler.placement import Ask, Seats, Unplaced, place
from trainshed.scheduler.policies import group_key
from trainshed.scheduler.preemptor import Preemptor, allows, borrowing_reach, reach
from trainshed.scheduler.queues import ClusterQueue
from trainshed.scheduler.quota import PRESENT, Usage
from trainshed.scheduler.reasons import Cap, CapReached, Wait
from trainshed.scheduler.reservations import Reservation, left_by
from trainshed.scheduler.specs import (
    Admission,
    Cell,
    FlavorSpec,
    Place,
    PodSetAssignment,
    Preempt,
    TopologyRequest,
    WorkloadSpec,
)
from trainshed.scheduler.state import State
from trainshed.scheduler.victims import Search, Trial, Victims
from trainshed.scheduler.workloads import Phase, Workload

_ANYWHERE = TopologyRequest(unconstrained=True)


class Plan(Struct):
    assignment: Assignment
    asks: list[Ask]
    seats: Seats
    victims: Victims | None = None
    """None if it can start at once. Empty if it waits only for gangs that are stopping already."""


class Refusal(Struct):
    assignment: Assignment
    wait: Wait
    unplaced: Unplaced | None = None
    cap: CapReached | None = None
    reservation: Reservation | None = None
    least: Refusal | None = None
    """At its smallest count, if it allows partial admission. That is the one that says what it waits for."""

    @property
    def decisive(self) -> Refusal:
        return self.least or self


def _may_preempt_to_borrow(state: State, queue: ClusterQueue) -> bool:
    """Whether a workload that goes beyond its queue's quota could have victims in other queues."""
    borrows_by_force = state.settings.fair_sharing or queue.spec.preemption.while_borrowing is not Preempt.NEVER
    return queue.parent is not None and (borrows_by_force or queue.tree.root.height > 1)


def still_lacks_quota(state: State, shape: Shape) -> bool:
    """A short cut to the most common refusal, in the plainest queues: it would borrow, and its victims are too few."""
    queue, demand = shape.queue, shape.demand
    policy, own = queue.spec.preemption, state.reservations.get(queue)
    if (
        shape.wait is not Wait.QUOTA
        or demand.choices
        or demand.partial
        or queue.line.strict
        or (own and own.workload.shape is shape)
        or (queue.parent and policy.reclaim is not Preempt.ANY)
        or _may_preempt_to_borrow(state, queue)
    ):
        return False
    own_reach = reach(policy.within_queue, shape.members[0].spec.priority)
    for (usage,) in demand.usable:
        for cell, amount in usage.items():
            room = max(queue.available(cell), queue.unused(cell))
            if cell in shape.short and amount > room + queue.by_priority.below(cell, own_reach):
                return True
    return False


class Planner:
    def __init__(self, state: State, workload: Workload, demand: Demand, *, now: int | None = None) -> None:
        self.state = state
        self.workload = workload
        self.spec = workload.spec
        self.demand = demand
        self.queue = demand.queue
        self.now = state.now if now is None else now
        ahead = self.queue.first_say()
        self.may_preempt = self.now >= self.queue.preempts_from(self.spec) and not (ahead and ahead < workload.rank)
        self.lacks: set[Wait] = set()
        """Every kind of shortage that its attempts have met, and found no victims for."""
        self.short: set[Cell] = set()
        self.held_by: list[Reservation] = []
        """Those that its attempts have run into."""
        self._backfill = self._evictable_backfill()
        self.search = Search(state.settings)
        self._searched: dict[tuple[Cell, int], Victims | None] = {}

    def _evictable_backfill(self) -> Collection[Workload]:
        own = self.state.reservations.get(self.queue)
        return backfill.worth_evicting(own, self.state.nodes, self.now) if own and own.workload is self.workload else ()

    def decide(self) -> Plan | Refusal:
        """What a run of attempts comes to, when nothing else is admitted in between."""
        first = outcome = self.attempt()
        for _ in range(self.demand.choices):
            if isinstance(outcome, Plan) or not outcome.assignment.resume:
                break
            outcome = self.attempt(outcome.assignment.resume)
        return outcome if isinstance(outcome, Plan) or isinstance(first, Plan) else first.decisive

    def attempt(self, resume: Resume | None = None) -> Plan | Refusal:
        """Try the full count, with preemption, and then the largest count that partial admission allows."""
        full = self.at(self.demand, resume)
        if isinstance(full, Plan):
            return full
        for index, (pod_set, count) in enumerate(zip(self.spec.pod_sets, self.demand.counts, strict=True)):
            if pod_set.min_count is not None and pod_set.min_count < count:
                best = self.largest(index, pod_set.min_count, resume)
                if isinstance(best, Plan):
                    return best
                full.least = best
        return full

    def largest(self, index: int, least: int, resume: Resume | None = None) -> Plan | Refusal:
        """The plan for the most pods of one pod set, by binary search; or else why even `least` is refused."""
        counts = self.demand.counts
        outcomes: dict[int, Plan | Refusal] = {}

        def works(count: int) -> bool:
            fewer = (*counts[:index], count, *counts[index + 1 :])
            outcomes[count] = self.at(Demand(self.spec, fewer, self.queue, self.state.catalog), resume)
            return isinstance(outcomes[count], Plan)

        fewer_by = bisect_left(range(counts[index], least - 1, -1), True, key=works)
        return outcomes[max(least, counts[index] - fewer_by)]

    def at(self, demand: Demand, resume: Resume | None = None) -> Plan | Refusal:
        """Plan for exactly these counts. If a gang that needs nodes fails in one flavor, the others get their turn."""
        if demand.uncovered:
            return Refusal(Assignment(demand), Wait.NO_MATCHING_FLAVOR)
        if cap := self.cap(demand):
            self.lacks.add(Wait.CAP)
            return Refusal(Assignment(demand), Wait.CAP, cap=cap)

        def has_nodes(slot: Slot, flavor: FlavorSpec) -> bool:
            asks = [ask for index in slot.pod_sets if (ask := self._ask(demand, index, [flavor]))]
            return not isinstance(place(asks, {}, self.state.settings.fit), Unplaced)

        banned: set[tuple[int, int]] = set()
        first = outcome = self.complete(assign(demand, self._mark, has_nodes, resume, banned))
        while demand.choices and isinstance(outcome, Refusal) and (ban := _next_ban(outcome, banned)):
            banned.add(ban)
            outcome = self.complete(assign(demand, self._mark, has_nodes, resume, banned))
        if isinstance(outcome, Plan):
            return outcome
        if banned:
            first.assignment.resume = None
        return first

    def complete(self, assignment: Assignment) -> Plan | Refusal:
        """Find nodes and victims for these flavors."""
        if slot := assignment.stuck:
            return Refusal(assignment, self._why_stuck(slot, assignment.usage))
        asks: list[Ask] = []
        unplaced = None
        if not assignment.short:
            asks = self.asks(assignment)
            found = place(asks, {}, self.state.settings.fit) if asks else {}
            if not isinstance(found, Unplaced):
                return self._around_reservations(Plan(assignment, asks, found))
            unplaced = found
            self.lacks.add(Wait.NODES)
        preemptor = self._preemptor(assignment.usage, assignment.short)
        victims = self._for_quota(preemptor)
        if victims is None:
            self.lacks.add(Wait.QUOTA)
            return Refusal(assignment, Wait.QUOTA)
        if unplaced and not (self.state.nodes.planned or self._may_have_victims(assignment.usage)):
            return Refusal(assignment, Wait.NODES, unplaced)
        seats: Seats = {}
        if asks := asks or self.asks(assignment):
            placed = self.search.for_nodes(preemptor, victims, asks, self.state.nodes.planned, self.may_preempt)
            if placed is None:
                self.lacks.add(Wait.NODES)
                found = unplaced or place(asks, {}, self.state.settings.fit)
                return Refusal(assignment, Wait.NODES, found if isinstance(found, Unplaced) else Unplaced(asks[0], {}))
            victims, seats = placed
        if victims.rules and self.state.settings.spare_work and not self.queue.line.rebalances:
            victims, seats = self.search.for_least_loss(victims, seats, asks, self.state.nodes.planned)
        if victims.rules or self._has_claim(assignment.usage):
            return self._around_reservations(Plan(assignment, asks, seats, victims))
        wait = Wait.NODES if unplaced else Wait.QUOTA
        self.lacks.add(wait)
        return Refusal(assignment, wait, unplaced)

    def _may_have_victims(self, usage: Usage) -> bool:
        queue = self.queue
        return (
            bool(self._backfill)
            or queue.within(usage)
            or _may_preempt_to_borrow(self.state, queue)
            or queue.holds_below(reach(queue.spec.preemption.within_queue, self.spec.priority))
        )

    def _around_reservations(self, plan: Plan) -> Plan | Refusal:
        """The plan, on other nodes if those are reserved; or a refusal, if it might delay a gang ahead of it."""
        if not self.state.reservations or self.workload.entitled:
            return plan
        workload, queue, usage = self.workload, self.queue, plan.assignment.usage
        ahead = [each for each in self.state.reservations.values() if each.is_ahead_of(workload, queue)]
        if plan.victims is None and any(each.loses_nodes_to(plan.asks, plan.seats) for each in ahead):
            elsewhere = place(plan.asks, left_by(ahead), self.state.settings.fit)
            if not isinstance(elsewhere, Unplaced):
                plan = Plan(plan.assignment, plan.asks, elsewhere)
        gpus = plan.assignment.demand.total(self.state.settings.gpu)
        for each in ahead:
            if each.outlasts(workload, self.now):
                continue
            if not each.is_too_wide(gpus, self.now) and each.could_evict(self.spec, queue, usage):
                continue
            if each.yields_to(queue, usage):
                delays = (
                    not plan.victims and each.queue.within(each.usage) and each.loses_nodes_to(plan.asks, plan.seats)
                )
            else:
                delays = each.loses_quota_to(queue, usage) or each.loses_nodes_to(plan.asks, plan.seats)
            if delays:
                self.held_by.append(each)
                self.lacks |= {Wait.RESERVED, Wait.QUOTA, Wait.NODES}
                return Refusal(plan.assignment, Wait.RESERVED, reservation=each)
        return plan

    def again(self, assignment: Assignment) -> Plan | Refusal:
        """Plan in the same flavors, now that other heads have had their turn."""
        self._searched.clear()
        self._backfill = self._evictable_backfill()
        assignment.short = [cell for cell, amount in assignment.usage.items() if not self._fits_now(cell, amount)]
        return self.complete(assignment)

    def replace(self, plan: Plan) -> Plan | None:
        """A plan without victims on the nodes that are left, if it can still start at once."""
        if not all(self._fits_now(cell, amount) for cell, amount in plan.assignment.usage.items()):
            return None
        asks = self.asks(plan.assignment)
        seats = place(asks, {}, self.state.settings.fit)
        if isinstance(seats, Unplaced):
            return None
        outcome = self._around_reservations(Plan(plan.assignment, asks, seats))
        return outcome if isinstance(outcome, Plan) else None

    def _preemptor(self, usage: Usage, short: list[Cell]) -> Preemptor:
        spared = self.state.displaced.get(self.spec.uid, ())
        return Preemptor(self.spec, self.queue, usage, short, self.now, spared, self._backfill)

    def quota_victims(self, usage: Usage) -> Victims | None:
        """Who would have to go for it to have this quota, whatever the nodes. None if nobody's going would do."""
        self._searched.clear()
        short = [cell for cell, amount in usage.items() if amount > self.queue.available(cell)]
        if not all(usage[cell] <= self.queue.ceiling(cell) and self._may_search(cell, usage[cell]) for cell in short):
            return None
        return self._for_quota(self._preemptor(usage, short))

    def _for_quota(self, preemptor: Preemptor) -> Victims | None:
        if self.queue.fits(preemptor.usage):
            return Victims({})
        if not self.may_preempt:
            return None
        queue, usage = self.queue, preemptor.usage
        if len(preemptor.short) == 1 and queue.tree.root.height <= 1:
            # A cell that the queue has to spare changes nobody's rights, so the search made for the mark will do.
            usage = {cell: v for cell, v in usage.items() if cell in preemptor.short or not self._spare(cell, v)}
        if len(usage) > 1:
            return self.search.for_quota(preemptor)
        (request,) = usage.items()
        if request not in self._searched:
            self._searched[request] = self.search.for_quota(preemptor)
        return self._searched[request]

    def _spare(self, cell: Cell, amount: int) -> bool:
        return amount <= min(self.queue.unused(cell), self.queue.unused(cell, PRESENT))

    def _fits_now(self, cell: Cell, amount: int) -> bool:
        queue = self.queue
        return amount <= queue.available(cell) and (not queue.tree.evicting or amount <= queue.available(cell, PRESENT))

    def _mark(self, cell: Cell, amount: int) -> Mark:
        queue = self.queue
        if self._fits_now(cell, amount):
            return Grade.FIT, queue.distance(cell, amount)
        if amount > queue.ceiling(cell):
            return Grade.NO_FIT, 0
        self.short.add(cell)
        if not self._may_search(cell, amount):
            self.lacks.add(Wait.QUOTA)
            return Grade.NO_FIT, 0
        victims = self._for_quota(self._preemptor({cell: amount}, [cell]))
        if victims is None or not (victims.rules or self._has_claim({cell: amount})):
            self.lacks.add(Wait.QUOTA)
            return Grade.NO_CANDIDATES, queue.distance(cell, amount)
        with Trial() as trial:
            for victim, rule in victims.rules.items():
                trial.remove(victim, rule)
            grade = Grade.PREEMPT if Rule.IN_QUEUE in victims.rules.values() else Grade.RECLAIM
            return grade, queue.distance(cell, amount)

    def _may_search(self, cell: Cell, amount: int) -> bool:
        queue, policy = self.queue, self.queue.spec.preemption
        return (
            amount <= queue.quota[cell]
            or bool(self._backfill)
            or policy.while_borrowing is not Preempt.NEVER
            or (self.state.settings.fair_sharing and policy.reclaim is not Preempt.NEVER)
            or ((cover := queue.cover({cell: amount})) is not None and cover.parent is not None)
        )

    def _has_claim(self, usage: Usage) -> bool:
        """Whether room that is being vacated is held for it: only if it could have had it vacated itself."""
        queue, spec, policy = self.queue, self.spec, self.queue.spec.preemption
        if self.workload.entitled:
            return True
        within_rights = self.state.settings.fair_sharing or queue.cover(usage) not in (None, queue.path[-1])
        return self.may_preempt and any(
            allows(policy.within_queue, spec, other.spec)
            if other.queue is queue
            else allows(policy.reclaim, spec, other.spec)
            and (within_rights or other.spec.priority < borrowing_reach(policy, spec.priority))
            for other in queue.tree.evicting
        )

    def _why_stuck(self, slot: Slot, taken: Usage) -> Wait:
        wait = Wait.NO_MATCHING_FLAVOR
        for option in slot.options:
            if not option.refusal:
                if all(v + taken.get(cell, 0) <= self.queue.ceiling(cell) for cell, v in option.usage.items()):
                    return Wait.QUOTA
                wait = Wait.EXCEEDS_MAX_QUOTA
        return wait

    def cap(self, demand: Demand, ahead: Sequence[tuple[WorkloadSpec, int]] = ()) -> CapReached | None:
        """`ahead` are workloads of its queue that count as running too, each with its GPUs."""
        queue, limits, user = self.queue, self.queue.spec.limits, self.spec.user
        if limits.max_running is not None and (used := len(queue.holders) + len(ahead)) >= limits.max_running:
            return CapReached(Cap.RUNNING, limits.max_running, used, 1)
        if limits.max_running_per_user is not None:
            used = queue.jobs_by_user[user] + sum(spec.user == user for spec, _ in ahead)
            if used >= limits.max_running_per_user:
                return CapReached(Cap.RUNNING_PER_USER, limits.max_running_per_user, used, 1)
        if limits.max_gpus_per_user is not None and (gpus := demand.total(self.state.settings.gpu)):
            used = queue.gpus_by_user[user] + sum(held for spec, held in ahead if spec.user == user)
            if used + gpus > limits.max_gpus_per_user:
                return CapReached(Cap.GPUS_PER_USER, limits.max_gpus_per_user, used, gpus)
        if queue.spec.policy and (gpus := demand.total(self.state.settings.gpu)):
            more = sum(held for spec, held in ahead if group_key(spec) == group_key(self.spec))
            if over := queue.line.over_cap(self.spec, gpus + more):
                return CapReached(Cap.GPUS_PER_GROUP, *over, gpus)
        return None

    def asks(self, assignment: Assignment) -> list[Ask]:
        return [
            ask
            for index in range(len(self.spec.pod_sets))
            if (ask := self._ask(assignment.demand, index, [flavor for _, flavor in assignment.chosen(index)]))
        ]

    def _ask(self, demand: Demand, index: int, flavors: list[FlavorSpec]) -> Ask | None:
        constraints = demand.constraints(index, flavors)
        if constraints is None:
            return None
        wish = (self.spec.pod_sets[index].topology or _ANYWHERE) if constraints.levels else None
        request = pools.request_in(constraints.pool, demand.request(index), self.spec, self.state.settings.gpu)
        return Ask(index, demand.counts[index], request, self.state.nodes.selection(constraints), wish)

    def admission(self, plan: Plan) -> Admission:
        """Without GPU ids, which a gang gets when it starts."""
        demand = plan.assignment.demand
        levels = {ask.index: ask.selection.constraints.levels for ask in plan.asks}
        pod_sets = []
        for index, pod_set in enumerate(demand.pod_sets):
            totals, nodes = demand.totals[index], plan.seats.get(index, ())
            chosen = plan.assignment.chosen(index)
            flavors = {r: flavor.name for slot, flavor in chosen for r in slot.resources if r in totals}
            domains = topology.assignment(levels[index], nodes) if levels.get(index) else None
            places = tuple(Place(node.name) for node in nodes)
            pod_sets.append(PodSetAssignment(pod_set.name, demand.counts[index], flavors, totals, places, domains))
        return Admission(self.queue.name, tuple(pod_sets), self.state.now)

    def evictions(self, plan: Plan) -> list[Evict]:
        """Of the victims that run: one that was only promised its room just loses the promise."""
        if not plan.victims:
            return []
        nodes = {node for nodes in plan.seats.values() for node in nodes}
        evictions = []
        for victim, choice in plan.victims.choices().items():
            if victim.phase is Phase.RUNNING:
                cells = tuple(cell for cell in plan.assignment.short if cell in victim.usage)
                shared = tuple(node.name for node in victim.nodes if node in nodes)
                cause = Preempted(self.spec.uid, self.queue.name, plan.victims.rules[victim], choice, cells, shared)
                evictions.append(Evict(victim.uid, cause))
        return evictions


def _next_ban(refusal: Refusal, banned: set[tuple[int, int]]) -> tuple[int, int] | None:
    """A flavor that may be to blame, if another could take its place."""
    assignment = refusal.assignment
    if not (refusal.unplaced or assignment.demand.placed):
        return None
    for number, (slot, chosen) in enumerate(zip(assignment.demand.slots, assignment.options, strict=False)):
        others = (o for o in slot.options if o is not chosen and not o.refusal and (number, o.position) not in banned)
        if (not refusal.unplaced or refusal.unplaced.ask.index in slot.pod_sets) and any(others):
            return number, chosen.position
    return None
