"""The scheduling cycle: one head from each queue, all planned against the same state and then visited in order."""

import heapq
from collections.abc import Iterator

from trainshed.scheduler import reserving
from trainshed.scheduler.lines import Shape
from trainshed.scheduler.planning import Plan, Planner, Refusal, still_lacks_quota
from trainshed.scheduler.queues import ClusterQueue, Tree
from trainshed.scheduler.quota import Account, Share, Usage
from trainshed.scheduler.reasons import Wait
from trainshed.scheduler.specs import Preempt
from trainshed.scheduler.state import State
from trainshed.scheduler.victims import Trial
from trainshed.scheduler.workloads import Phase, Rank


def head_of(queue: ClusterQueue) -> Shape | None:
    shape = queue.line.first()
    if shape is None or (shape.parked and not shape.standing) or queue.blocking_promise(shape.members[0]):
        return None
    return shape


def carry_out(state: State, planner: Planner, plan: Plan) -> None:
    workload, admission = planner.workload, planner.admission(plan)
    if plan.victims is None:
        state.start(workload, admission)
        return
    evictions = planner.evictions(plan)
    for victim in plan.victims.rules:
        state.displaced.setdefault(workload.uid, set()).add(victim.uid)
        if victim.phase is Phase.PROMISED:
            state.release(victim)
    for eviction in evictions:
        state.evict(eviction)
    state.promise(workload, admission, entitled=workload.entitled or bool(plan.victims.rules))


class Head:
    def __init__(self, state: State, shape: Shape) -> None:
        self.shape = shape
        self.queue = shape.queue
        self.workload = shape.members[0]
        self.planner = Planner(state, self.workload, shape.demand)
        self.outcome = self.planner.attempt(shape.resume)
        self.assignment = self.outcome.assignment
        self.await_reservations()

    def await_reservations(self) -> None:
        for reservation in self.planner.held_by:
            reservation.held[self.shape] = None

    @property
    def let_go(self) -> bool:
        """A reservation that was in its way has ended or moved since it was planned."""
        return any(self.shape not in reservation.held for reservation in self.planner.held_by)

    @property
    def reserves(self) -> bool:
        """It is short of room, and could not take it back from those who borrowed it in the meantime."""
        return (
            isinstance(self.outcome, Refusal)
            and self.outcome.wait in (Wait.QUOTA, Wait.NODES)
            and not self.assignment.stuck
            and self.queue.spec.preemption.reclaim is not Preempt.ANY
        )


class Cycle:
    def __init__(self, state: State) -> None:
        self.state = state
        self.reserved: list[tuple[Head, Usage]] = []
        self.changed = False
        """Whether a visit has changed what the heads were planned against."""
        self.progressed: set[Tree] = set()
        self.unsettled: dict[Tree, list[Head]] = {}

    def run(self) -> None:
        state = self.state
        trees = list(state.wakeups.stirred)
        heads, hopeless = [], []
        for tree in trees:
            for queue in list(tree.ready):
                if not (shape := head_of(queue)):
                    if not queue.promised:
                        del tree.ready[queue]
                elif still_lacks_quota(state, shape):
                    hopeless.append(shape)
                else:
                    heads.append(Head(state, shape))
        contenders = [head for head in heads if isinstance(head.outcome, Plan)]
        if contenders:
            contenders += [head for head in heads if head.reserves]
            for head in self._order(contenders):
                self._visit(head)
            self._charge_reserved(-1)
        for shape in hopeless:
            self._park(shape, Wait.QUOTA)
        for head in heads:
            if isinstance(head.outcome, Refusal):
                self._refuse(head, head.outcome)
        for tree in trees:
            self._rest_if_calm(tree)

    def _order(self, heads: list[Head]) -> Iterator[Head]:
        if len(heads) == 1 or not self.state.settings.fair_sharing:
            return iter(sorted(heads, key=lambda head: (head.assignment.distance, head.workload.rank)))
        by_tree: dict[Tree, list[Head]] = {}
        for head in heads:
            by_tree.setdefault(head.queue.tree, []).append(head)
        return iter(heapq.merge(*map(_tournament, by_tree.values()), key=lambda head: head.workload.rank))

    def _visit(self, head: Head) -> None:
        if isinstance(head.outcome, Refusal):
            self._reserve(head)
            return
        plan = self._recheck(head, head.outcome) if self.changed else head.outcome
        if plan is None:
            self._skip(head)
            return
        shape = head.shape
        shape.resume, shape.tries, shape.behind = None, 0, None
        probe = self.state.wakeups.probed(shape)
        carry_out(self.state, head.planner, plan)
        if probe:
            self.state.wakeups.requeue(shape, self.state.now)
        self.changed = True
        self.progressed.add(head.queue.tree)

    def _recheck(self, head: Head, plan: Plan) -> Plan | None:
        """The plan as earlier visits have left it. A head that would now need more victims waits for the next cycle."""
        victims = plan.victims.rules if plan.victims else {}
        claimed = any(victim.phase not in (Phase.RUNNING, Phase.PROMISED) for victim in victims)
        if not claimed and not _fits(head, plan):
            return None
        if plan.victims is None:
            return head.planner.replace(plan)
        # Reserved quota is not borrowed, so it must not make anyone a candidate.
        self._charge_reserved(-1)
        again = head.planner.again(head.assignment)
        self._charge_reserved(1)
        return again if isinstance(again, Plan) and _fits(head, again) else None

    def _reserve(self, head: Head) -> None:
        queue, usage = head.queue, {}
        for cell, amount in head.assignment.usage.items():
            if not head.assignment.distance:
                amount = min(amount, queue.unused(cell))
            elif cell in queue.limit:
                amount = min(amount, queue.limit[cell] - queue.used.get(cell, 0))
            usage[cell] = max(0, amount)
        queue.charge(usage, 1)
        self.reserved.append((head, usage))
        self.changed = True

    def _charge_reserved(self, sign: int) -> None:
        for head, usage in self.reserved:
            head.queue.charge(usage, sign)

    def _skip(self, head: Head) -> None:
        shape, tree = head.shape, head.queue.tree
        shape.resume, shape.tries = head.assignment.resume, -1
        shape.behind = next((h.workload for h, _ in self.reserved if h.queue.tree is tree), None)
        self.unsettled.setdefault(tree, []).append(head)

    def _refuse(self, head: Head, refusal: Refusal) -> None:
        shape, tree = head.shape, head.queue.tree
        if head.let_go:
            shape.resume, shape.tries = None, 0
            self.progressed.add(tree)
            return
        resume = head.assignment.resume
        if not shape.resume:
            shape.lacks, shape.short = set(), set()
        shape.lacks |= head.planner.lacks
        shape.short |= head.planner.short
        shape.searched = head.planner.may_preempt
        head.queue.line.scarce |= shape.short
        if shape.resume and shape.tries < 0:
            # It was skipped, not refused, in the flavors that this scan left out.
            shape.resume, shape.tries = None, 0
        elif resume and shape.tries < shape.demand.choices:
            shape.resume, shape.tries = resume, max(0, shape.tries) + 1
        else:
            # A scan that began in the middle has seen too few flavors to say why the workload waits.
            whole = head.planner.attempt() if shape.resume else refusal
            head.await_reservations()
            self._park(shape, (whole if isinstance(whole, Refusal) else refusal).decisive.wait, reserves=head.reserves)
            return
        self.unsettled.setdefault(tree, []).append(head)

    def _park(self, shape: Shape, wait: Wait, *, reserves: bool = False) -> None:
        state, line, tree = self.state, shape.queue.line, shape.queue.tree
        shape.resume, shape.tries, shape.behind = None, 0, None
        if not shape.parked or (wait is Wait.CAP) != (shape.wait is Wait.CAP):
            self.progressed.add(tree)
        if wait is not shape.wait:
            state.unreported.update(dict.fromkeys(shape.members))
        elif line.strict:
            state.unreported[shape.members[0]] = None
        shape.standing = line.strict and (reserves or not state.wakeups.crowded(tree))
        state.wakeups.park(shape, wait, state.now)
        if shape.members[0].reserve_at is not None:
            reserving.consider(state, shape, wait)

    def _rest_if_calm(self, tree: Tree) -> None:
        """A head that a StrictFIFO head keeps from its quota would be skipped for ever; give each flavor a turn."""
        if tree in self.progressed and any(map(head_of, tree.ready)):
            tree.idle_cycles = 0
            return
        heads = self.unsettled.get(tree, [])
        tree.idle_cycles += 1
        if heads and tree.idle_cycles <= 2 * max(head.shape.demand.choices for head in heads) + 1:
            return
        for head in heads:
            shape = head.shape
            shape.resume, shape.tries = None, 0
            if shape.behind and not shape.parked:
                shape.wait = Wait.BEHIND
                self.state.unreported.update(dict.fromkeys(shape.members))
        del self.state.wakeups.stirred[tree]


def _fits(head: Head, plan: Plan) -> bool:
    with Trial() as trial:
        for victim, rule in plan.victims.rules.items() if plan.victims else ():
            trial.remove(victim, rule)
        return head.queue.fits(head.assignment.usage)


def _tournament(heads: list[Head]) -> Iterator[Head]:
    """Fair sharing's order within a tree: a knock-out from the leaves up, played again after each visit."""
    entrants: dict[Account, list[Head]] = {}
    # A queue's own standing does not depend on the others' visits, so the first round is played only once.
    for head in sorted(heads, key=lambda head: _standing(head, head.queue), reverse=True):
        entrants.setdefault(head.queue.parent or head.queue, []).append(head)
    below: dict[Account, dict[Account, None]] = {}
    for cohort in entrants:
        for child, parent in zip(cohort.path, cohort.path[1:], strict=False):
            below.setdefault(parent, {})[child] = None

    def winner(cohort: Account) -> Head | None:
        field = [(head, child) for child in below.get(cohort, ()) if (head := winner(child))]
        field += [(head, head.queue) for head in entrants.get(cohort, [])[-1:]]
        return min(field, key=lambda entrant: _standing(*entrant))[0] if field else None

    while best := winner(heads[0].queue.path[-1]):
        entrants[best.queue.parent or best.queue].pop()
        yield best


def _standing(head: Head, account: Account) -> tuple[bool, Share, Rank]:
    usage = head.assignment.usage
    head.queue.charge(usage, 1)
    standing = account.over(usage), account.share(), head.workload.rank
    head.queue.charge(usage, -1)
    return standing
