"""Why a workload waits, in plain words. Conditions, events, `why`, previews and refusals all take them from here."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, assert_never

from trainshed.api import duration, keys, kinds
from trainshed.api.objects import Json, dig, namespace_of, timestamp
from trainshed.scheduler import reasons
from trainshed.scheduler.pools import AUX
from trainshed.scheduler.reasons import Cap, Growth, Holder, Inactivity, QuotaShortfall, Reason, Wait
from trainshed.scheduler.specs import Cell, Policy, WorkloadSpec
from trainshed.translate import words
from trainshed.translate.setup import Setup

_KUEUE_REASONS = {
    Wait.NODES: "TopologyPlacementFailed",
    Wait.BEHIND: "WaitingForQuota",
    Wait.RESERVED: "WaitingForQuota",
    Wait.CAP: "WaitingForQuota",
    Wait.INACTIVE: "Suspended",
    Wait.BACKOFF: "PendingEvaluation",
}


def condition_reason(wait: Wait) -> str:
    """Kueue's clients know only Kueue's reasons, so each of ours goes under the nearest."""
    return _KUEUE_REASONS.get(wait, wait.value)


class Account(NamedTuple):
    summary: str
    """It holds no figure that moves as other jobs come and go, so a condition that carries it stays true."""
    details: tuple[str, ...] = ()
    fix: str = ""
    """What to change, where no amount of waiting would help."""


class Speaker:
    """Words things for one workload: other jobs by name, flavors only where its queue has a choice of them."""

    def __init__(self, spec: WorkloadSpec, setup: Setup, find: Callable[[str], Json | None], now: float) -> None:
        self.spec, self.setup, self.now = spec, setup, now
        self.names: dict[str, str] = {}
        """Every workload that has been mentioned, by uid."""
        self._find = find
        local = setup.local_queue(spec.namespace, spec.queue)
        self.queue = local.cluster_queue if local else spec.queue
        queue = setup.cluster_queue(self.queue)
        self.policy = queue.policy if queue else None
        """Set if its queue is a pool's."""

    def name(self, uid: str) -> str:
        other = self._find(uid)
        if other is None:
            return "a job that is gone"
        prefix = "" if namespace_of(other) == self.spec.namespace else f"{namespace_of(other)}/"
        return self.names.setdefault(uid, prefix + words.job_name(other))

    def queue_of(self, uid: str) -> str:
        """The ClusterQueue that admitted another workload."""
        return str(dig(self._find(uid) or {}, "status", "admission", "clusterQueue", default=""))

    def jobs(self, uids: Iterable[str], total: int = 0) -> str:
        return words.listed(map(self.name, uids), total)

    def flavor(self, cell: Cell) -> str:
        """To follow an amount."""
        queue = self.setup.cluster_queue(self.queue)
        choice = queue and any(len(g.flavors) > 1 and cell.resource in g.resources for g in queue.groups)
        return f" ({cell.flavor})" if choice else ""

    def quota(self, value: int, cell: Cell) -> str:
        return words.amount(value, cell.resource) + self.flavor(cell)

    def account(self, reason: Reason) -> Account:
        match reason:
            case reasons.NoQuota():
                return self._no_quota(reason)
            case reasons.NoNodes():
                return self._no_nodes(reason)
            case reasons.AwaitingMachines():
                return self._machines(reason)
            case reasons.CapReached():
                return self._cap(reason)
            case reasons.QueueInactive():
                return self._queue_inactive(reason)
            case reasons.UncoveredResource(resource=resource):
                return Account(
                    f"It asks for {words.plural(resource)}, for which queue {self.queue} has no quota.",
                    fix=f"Drop that request, or add {resource} to the ClusterQueue's resourceGroups.",
                )
            case reasons.AwaitingVictims(victims):
                held = f"It starts as soon as {self.jobs(victims)} {'has' if len(victims) == 1 else 'have'} stopped."
                return Account("Waiting for preempted jobs to stop. Their room is held for it.", (held,))
            case reasons.Behind(uid, queue):
                return self._behind(uid, queue)
            case reasons.Reserved():
                return self._reserved(reason)
            case reasons.LocalQueueMissing(namespace, name):
                if fault := self.setup.faults.get((kinds.LOCAL_QUEUE, namespace, name)):
                    return Account(f"LocalQueue {name} cannot be read: {fault}.", fix="Correct the LocalQueue.")
                if not name:
                    return Account("It names no queue.", fix="Set its spec.queueName.")
                return Account(
                    f"There is no queue {name} in namespace {namespace}.",
                    fix=f"Choose one from `trainshed queues`, or create it: trainshed queue create {name} --gpus N",
                )
            case reasons.NamespaceNotSelected(namespace, queue):
                return Account(
                    f"Queue {queue} does not take jobs from namespace {namespace}.",
                    fix="Widen the ClusterQueue's namespaceSelector: {} selects every namespace, and no selector none.",
                )
            case reasons.PoolNotListed(pool, queue):
                return Account(
                    f"Queue {queue} has no quota in pool {pool}.",
                    fix=f"Name only one of the two, or add the flavor {pool} to the ClusterQueue.",
                )
            case reasons.Inactive(out_of_time):
                return self._inactive(out_of_time)
            case reasons.NotBefore(at):
                left = f"That is in {duration.render(at - self.now)}."
                return Account(f"Backing off until {timestamp(at)} before its next attempt.", (left,))
        assert_never(reason)

    def _no_quota(self, reason: reasons.NoQuota) -> Account:
        shortfalls = [r for r in reason.refusals if isinstance(r, QuotaShortfall)]
        # That it is kept out of other pools is what its owner asked for.
        wanted = [r for r in reason.refusals if not isinstance(r, reasons.OtherPool)]
        unsuited = tuple(self._unsuited(r) for r in wanted if not isinstance(r, QuotaShortfall))
        too_large = [s for s in shortfalls if s.need > s.ceiling]
        ruled_out = {s.cell.flavor for s in too_large}
        if possible := [s for s in shortfalls if s.cell.flavor not in ruled_out]:
            needs = words.amounts({s.cell.resource: s.need for s in possible})
            details = [line for shortfall in possible for line in self._shortfall(shortfall)]
            details += [f"It can never have more than {self.quota(s.ceiling, s.cell)}." for s in too_large]
            return Account(f"Waiting for quota: it needs {needs} in queue {self.queue}.", (*details, *unsuited))
        if too_large:
            needs = words.amounts({s.cell.resource: s.need for s in too_large})
            most = words.listed(self.quota(s.ceiling, s.cell) for s in too_large)
            if self.policy:
                fix = "Ask for less, or choose another from `trainshed pools`."
                return Account(f"It needs {needs}, but pool {self.queue} has only {most}.", unsuited, fix)
            return Account(
                f"It needs {needs}, but queue {self.queue} can never have more than {most}, borrowing included.",
                unsuited,
                "Ask for less, use another queue, or raise the quota.",
            )
        opening = (f"No flavor of queue {self.queue} suits it.",) if len(unsuited) != 1 else ()
        return Account(
            " ".join((*opening, *unsuited)),
            fix="Change its tolerations, node selector or topology request, or use another queue.",
        )

    def _shortfall(self, short: QuotaShortfall) -> Iterator[str]:
        cell, available = short.cell, max(short.available, 0)
        nominal, used, rest = (words.figure(n, cell.resource) for n in (short.nominal, short.used, available))
        yield (
            f"It is {self.quota(short.need - available, cell)} short: queue {self.queue} is guaranteed {nominal}, "
            f"uses {used} and can get {rest if available else 'no'} more now."
        )
        if short.holders:
            yield f"Held by {self._holders(short.holders, cell.resource)}."
        if short.owners:
            yield f"Held within their own queues' guarantees by {self._holders(short.owners, cell.resource)}."

    def _holders(self, holders: tuple[Holder, ...], resource: str | None) -> str:
        def one(holder: Holder) -> str:
            protected = max((holder.protected_until or 0) - self.now, 0)
            notes = (
                words.amount(holder.amount, resource) if resource else "",
                f"queue {holder.cluster_queue}" if holder.cluster_queue != self.queue else "",
                "higher priority" if holder.priority > self.spec.priority else "",
                "stopping" if holder.evicting else "",
                "about to start" if holder.promised else "",
                f"protected for {duration.render(protected)}" if protected else "",
            )
            return self.name(holder.uid) + (f" ({', '.join(filter(None, notes))})" if any(notes) else "")

        if len(holders) >= reasons.SHOWN:  # The list was cut, so how many more there are is unknown.
            return f"{', '.join(map(one, holders[: words.LISTED]))} and others"
        return words.listed(map(one, holders))

    def _unsuited(self, refusal: reasons.UntoleratedTaint | reasons.LabelsConflict | reasons.TopologyMismatch) -> str:
        match refusal:
            case reasons.UntoleratedTaint(flavor, taint):
                text = f"{taint.key}={taint.value}".rstrip("=")
                return f"It does not tolerate the taint {text}:{taint.effect} of flavor {flavor}."
            case reasons.LabelsConflict(flavor):
                return f"Its node selector or affinity rules out the nodes of flavor {flavor}."
            case reasons.TopologyMismatch(flavor, level=str(level)):
                return f"The topology of flavor {flavor} has no level {level}."
            case reasons.TopologyMismatch(flavor, has_topology=True):
                return f"Flavor {flavor} takes only jobs that ask for a topology."
        return f"It asks for a topology, and flavor {refusal.flavor} has none."

    def _machines(self, reason: reasons.AwaitingMachines) -> Account:
        assert reason.nodes
        pool, present = reason.pool, self._no_nodes(reason.nodes)
        match reason.growth:
            case Growth.STARTING:
                lately = (f"The last launch failed: {reason.error}",) if reason.error else ()
                needs = f"It waits for {words.count(reason.count, 'machine')}."
                return Account(f"Waiting for machines to start in pool {pool}.", (needs, *lately))
            case Growth.FAILING:
                again = f"The next try is in {duration.render(max(reason.retry_at - self.now, 0))}."
                return Account(
                    f"Waiting for machines, but launches in pool {pool} are failing: {reason.error}", (again,)
                )
            case Growth.NO_QUOTA:
                return Account(f"Waiting for quota: the jobs ahead of it take what queue {self.queue} has left.")
            case Growth.AT_MAXIMUM:
                limit = f"Pool {pool} cannot grow enough: it may have {words.count(reason.maximum, 'machine')}."
                return Account(present.summary, (limit, *present.details))
        offered = {r: n for r, n in reason.shape.items() if r in (keys.GPU, *reason.nodes.request)}
        machines = f"{words.count(reason.maximum, 'machine')} with {words.amounts(offered)}"
        return Account(
            f"Pool {pool} can never supply {self._pods(reason.nodes)}: it has at most {machines}.",
            fix="Ask for less, or use another pool.",
        )

    def _pods(self, reason: reasons.NoNodes) -> str:
        pods, each = words.count(reason.count, "pod"), words.amounts(reason.request)
        shape = f"{pods} with {each}{' each' if reason.count > 1 else ''}" if each else pods
        shape += f", together in one {reason.level}" if reason.level else ""
        return shape + (f" ({reason.pod_set})" if len(self.spec.pod_sets) > 1 else "")

    def _no_nodes(self, reason: reasons.NoNodes) -> Account:
        details = [*self._room(reason), *self._ruled_out(reason)]
        if reason.holders:
            counted = None if reason.held in ("pods", AUX) else reason.held
            details.append(f"In use by {self._holders(reason.holders, counted)}.")
        details += [f"GPU {gpu} on {node} is unavailable: {why}." for node, gpu, why in reason.unavailable_devices]
        return Account(f"Waiting for room on the nodes: it needs {self._pods(reason)}.", tuple(details))

    def _room(self, reason: reasons.NoNodes) -> Iterator[str]:
        matching = _usable_nodes(reason)
        if not matching:
            return
        short = _short_resources(reason)
        for resource in short:
            need, free = reason.request[resource] * reason.count, reason.free.get(resource, 0)
            nodes = "the node has" if matching == 1 else "the nodes have"
            if free < need:
                have = words.figure(free, resource) if free > 0 else "none"
                yield f"It is {words.amount(need - max(free, 0), resource)} short: {nodes} {have} free."
            else:
                most = words.figure(reason.largest.get(resource, 0), resource)
                yield f"The free room is fragmented: {words.amount(free, resource)} in all, at most {most} on one node."
        if cap := _aux_cap(reason):
            yield cap
        elif not short and not reason.fragmented:
            yield "The nodes run as many pods as they allow."
        elif not short:
            where = f"the best {reason.level} has" if reason.level else "the nodes have"
            pods = words.count(reason.count, "pod")
            yield f"The free room is fragmented: {where} room for {reason.fit} of its {pods}."

    def _ruled_out(self, reason: reasons.NoNodes) -> Iterator[str]:
        causes = {
            "cordoned or not ready": reason.unschedulable,
            f"outside pool {reason.pool.name}" if reason.pool else "kept for a pool": reason.in_other_pools,
            "without the labels that it needs": reason.mismatched - reason.in_other_pools,
            "with a taint that it does not tolerate": reason.tainted,
        }
        if not reason.nodes:
            yield "There are no nodes."
        elif any(causes.values()):
            parts = words.listed(f"{number} {cause}" for cause, number in causes.items() if number)
            yield f"{'Some nodes are ruled out' if _usable_nodes(reason) else 'No node suits it'}: {parts}."

    def _cap(self, reason: reasons.CapReached) -> Account:
        if reason.cap is Cap.GPUS_PER_GROUP:
            return self._slot_cap(reason)
        user = self.spec.user or "its owner"
        rule, use, key = {
            Cap.RUNNING: (f"runs at most {words.count(reason.limit, 'job')} at once", "Running", keys.MAX_RUNNING_JOBS),
            Cap.RUNNING_PER_USER: (
                f"runs at most {words.count(reason.limit, 'job')} for each user",
                f"Running for {user}",
                keys.MAX_JOBS_PER_USER,
            ),
            Cap.GPUS_PER_USER: (
                f"allows each user {words.amount(reason.limit, keys.GPU)}, and it needs {reason.need}",
                f"{words.amount(reason.used, keys.GPU)} held by {user}",
                keys.MAX_GPUS_PER_USER,
            ),
        }[reason.cap]
        total = 0 if reason.cap is Cap.GPUS_PER_USER else reason.used
        details = (f"{use}: {self.jobs(reason.holders, total)}.",) if reason.holders else ()
        command = f"kubectl annotate --overwrite clusterqueue {self.queue} {key}={reason.used + reason.need}"
        return Account(f"Queue {self.queue} {rule}.", details, f"An administrator can raise the cap: {command}")

    def _slot_cap(self, reason: reasons.CapReached) -> Account:
        who = f"Group {self.spec.share.group}" if self.spec.share.group else "It"
        held = f"{words.amount(reason.used, keys.GPU)} held by {self.jobs(reason.holders)}."
        own = reason.limit == self.spec.share.max_slots
        return Account(
            f"{who} may hold {words.amount(reason.limit, keys.GPU)} of pool {self.queue}, and it needs {reason.need}.",
            (held,) if reason.holders else (),
            f"The cap is the job's annotation {keys.MAX_SLOTS}." if own else "The cap is the pool's maxSlots.",
        )

    def _behind(self, uid: str, queue: str) -> Account:
        if queue == self.queue and self.policy:
            rule = {
                Policy.PRIORITY: "more urgent jobs go first",
                Policy.ROUND_ROBIN: "groups take turns, and each starts its jobs in order",
                Policy.FAIR_SHARE: "those with least of their share go first",
            }[self.policy]
            return Account(f"Waiting its turn in pool {queue}.", (f"{self.name(uid)} has to start first: {rule}.",))
        if queue == self.queue:
            return Account(f"Waiting its turn in queue {queue}.", (f"{self.name(uid)} has to start first.",))
        detail = f"{self.name(uid)}, first in queue {queue}, is waiting for the quota that it would borrow."
        return Account(f"Waiting behind a job of queue {queue}.", (detail,))

    def _reserved(self, reason: reasons.Reserved) -> Account:
        details = [f"The room is reserved for {self.name(reason.uid)} of queue {reason.cluster_queue}."]
        if reason.until is not None and (gap := reason.until - self.now) >= 60:
            details.append(f"With a time limit under {duration.render(gap // 60 * 60)} it could run before that job.")
        return Account("Waiting behind a job that has waited longer, and has a reservation.", tuple(details))

    def _queue_inactive(self, reason: reasons.QueueInactive) -> Account:
        if not reason.local and (fault := self.setup.faults.get((kinds.CLUSTER_QUEUE, "", reason.queue))):
            return Account(f"Queue {reason.queue} cannot be read: {fault}.", fix="Correct the ClusterQueue.")
        kind = "LocalQueue" if reason.local else "ClusterQueue"
        fix = {
            Inactivity.STOPPED: f"An administrator can restart it by setting the {kind}'s stopPolicy to None.",
            Inactivity.TERMINATING: "Use another queue.",
            Inactivity.COHORT_CYCLE: "Correct the cohorts' parentName.",
            Inactivity.CLUSTER_QUEUE_INACTIVE: f"The Active condition of ClusterQueue {self.queue} says why.",
        }.get(reason.why, "Create what is missing, or use another queue.")
        return Account(words.inactive(reason), fix=fix)

    def _inactive(self, out_of_time: bool) -> Account:
        if out_of_time:
            return Account(words.out_of_time(self.spec.max_execution_time or 0))
        if self.spec.deleting:
            return Account("It is being deleted.")
        if self.spec.placed:
            return Account("It is on hold.", fix=f"To queue it again: trainshed release {self.name(self.spec.uid)}")
        return Account("It is deactivated.", fix="To queue it again, set its spec.active to true.")

    def refusal(self, reason: Reason) -> str:
        """Why it could not start even if nothing else ran, and what to do."""
        if not isinstance(reason, reasons.NoNodes):
            account = self.account(reason)
            return " ".join(filter(None, (account.summary, *account.details, account.fix)))
        if _usable_nodes(reason) and (cap := _aux_cap(reason)):
            return f"{cap} Ask for fewer, or choose another pool."
        if _usable_nodes(reason):
            return " ".join((_too_large(reason), *self._ruled_out(reason), "Ask for less, or add nodes."))
        fix = "Change its node selector, affinity or tolerations." if reason.nodes else "Add one first."
        if reason.nodes and reason.in_other_pools == reason.nodes:
            fix = "Choose a pool from `trainshed pools`."
        return " ".join((*self._ruled_out(reason), fix))


def _aux_cap(reason: reasons.NoNodes) -> str:
    if reason.pool is None or reason.free.get(AUX, reason.count) >= reason.count:
        return ""
    return f"Pool {reason.pool.name} runs at most {words.count(reason.pool.max_aux, 'pod')} without GPUs on each node."


def _too_large(reason: reasons.NoNodes) -> str:
    resource = next(iter(_short_resources(reason)), None)
    if resource is None:
        where = f"the largest {reason.level} has" if reason.level else "the nodes have"
        return f"It needs room for {words.count(reason.count, 'pod')}, but {where} room for {reason.fit}."
    each, most = reason.request[resource], reason.largest.get(resource, 0)
    if each > most:
        largest = f"the largest node has {words.figure(most, resource)}" if most else "no node has any"
        return f"Each pod needs {words.amount(each, resource)}, but {largest}."
    need, free = words.amount(each * reason.count, resource), words.figure(reason.free[resource], resource)
    return f"It needs {need}, but the nodes have {free} in all."


def _usable_nodes(reason: reasons.NoNodes) -> int:
    return reason.nodes - reason.unschedulable - reason.mismatched - reason.tainted


def _short_resources(reason: reasons.NoNodes) -> list[str]:
    """Those of which the nodes have too little, in all or on any one; GPUs first."""
    short = (
        resource
        for resource, each in reason.request.items()
        if resource != "pods"
        and (reason.free.get(resource, 0) < each * reason.count or reason.largest.get(resource, 0) < each)
    )
    return sorted(short, key=lambda resource: (resource != keys.GPU, resource))
