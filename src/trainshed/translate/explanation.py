"""What `trainshed why` and `trainshed run --dry-run` say."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import assert_never

from msgspec import Struct, structs

from trainshed.api import duration, keys
from trainshed.api.objects import Json, timestamp
from trainshed.scheduler import effects, reasons
from trainshed.scheduler.reasons import AwaitingMachines, Wait
from trainshed.scheduler.reports import Outlook
from trainshed.scheduler.specs import Admission, Cell, ResourceGroup
from trainshed.translate import evictions, status, words
from trainshed.translate.waits import Speaker

_IN_LINE = (Wait.QUOTA, Wait.NODES, Wait.BEHIND, Wait.RESERVED, Wait.CAP)


class Explanation(Struct, frozen=True):
    summary: str
    lines: list[str]
    """The whole answer, beginning with the summary."""
    starts: bool = False
    """Whether it runs, or would start with no more to wait for than its victims."""
    preempts: list[str] = []
    """The names of the jobs that it would preempt."""
    outlook: Outlook | None = None
    """The scheduler's own answer, which names workloads by uid."""
    names: dict[str, str] = {}
    """The job that each of those uids stands for."""
    estimated_start: str | None = None


def plain(*lines: str) -> Explanation:
    return Explanation(lines[0], list(lines))


def holding(workload: Json, admission: Admission, speaker: Speaker) -> Explanation:
    outlook = Outlook(admission=admission, cluster_queue=admission.cluster_queue)
    if status.eviction_reason(workload) and status.admission_of(workload):
        summary = f"Stopping. {status.message_of(workload, status.EVICTED)}"
        return Explanation(summary, [summary], outlook=outlook)
    summary = f"Admitted by queue {admission.cluster_queue}{_where(admission, speaker)}."
    return Explanation(summary, [summary], starts=True, outlook=outlook)


def waiting(outlook: Outlook, speaker: Speaker, priorities: Mapping[str, int], *, preview: bool = False) -> Explanation:
    """`priorities` are the values of the WorkloadPriorityClasses, by name."""
    victims = [speaker.name(evict.uid) for evict in outlook.evictions]
    if outlook.admission and (preview or victims or outlook.reason is None):
        lines = list(_start(outlook, outlook.admission, speaker, "It would start" if preview else "About to start"))
    else:
        lines = list(_wait(outlook, speaker, priorities))
    return Explanation(lines[0], lines, outlook.admission is not None, victims, outlook, speaker.names)


def awaits_ends(outlook: Outlook) -> bool:
    """Whether it waits for other jobs to end, which brings no machine any nearer."""
    return outlook.wait in _IN_LINE and not isinstance(outlook.reason, AwaitingMachines)


def with_estimate(told: Explanation, speaker: Speaker, known: Mapping[str, int | None]) -> Explanation:
    uid = speaker.spec.uid
    start = known.get(uid)
    if start is not None:
        line = f"Estimated start: in {duration.render(start - speaker.now)}, by time limits and reported progress."
    elif uid in known:
        line = "No estimated start: it waits for jobs that have no time limit and report no progress."
    else:
        line = "No estimated start: there are too many jobs to work one out."
    return structs.replace(told, lines=[*told.lines, line], estimated_start=None if start is None else timestamp(start))


def _wait(outlook: Outlook, speaker: Speaker, priorities: Mapping[str, int]) -> Iterator[str]:
    reason = outlook.reason
    assert reason is not None
    account = speaker.account(reason)
    yield account.summary
    yield from account.details
    named_already = isinstance(reason, reasons.Behind) and outlook.ahead == (reason.uid,)
    if outlook.position and outlook.wait in _IN_LINE and not named_already:
        yield f"Ahead of it in the queue: {speaker.jobs(outlook.ahead, outlook.position)}."
    if outlook.reserved:
        yield "It has a reservation: room is kept for it as it comes free."
    remedies = [line for remedy in outlook.remedies for line in _remedy(remedy, speaker, priorities)]
    yield from [*remedies, *_move_guarantee(reason, speaker)] or filter(None, [account.fix or _patience(outlook)])


def _patience(outlook: Outlook) -> str:
    """For when no change to the job or its queue is known to help."""
    reason = outlook.reason
    held = outlook.wait is Wait.QUOTA or (isinstance(reason, reasons.NoNodes) and reason.holders)
    return "It can start when enough of that is freed: as jobs end, or are held or cancelled." if held else ""


def _start(outlook: Outlook, admission: Admission, speaker: Speaker, opening: str) -> Iterator[str]:
    where = f"in queue {admission.cluster_queue}{_where(admission, speaker)}"
    if outlook.evictions:
        yield f"{opening} {where}, by preempting {speaker.jobs(evict.uid for evict in outlook.evictions)}."
    elif isinstance(outlook.reason, reasons.AwaitingVictims):
        yield f"{opening} {where}, after {speaker.jobs(outlook.reason.victims)}, already stopping."
    else:
        yield f"{opening} now {where}."
    for evict in outlook.evictions[: reasons.SHOWN]:
        if isinstance(evict.cause, effects.Preempted):
            why = evictions.rule(evict.cause, speaker.queue_of(evict.uid), speaker.setup)
            yield f"It may preempt {speaker.name(evict.uid)} because {why}."
    asked = {pod_set.name: pod_set.count for pod_set in speaker.spec.pod_sets}
    for granted in admission.pod_sets:
        if granted.count < asked[granted.name] - speaker.spec.reclaimable.get(granted.name, 0):
            yield f"It gets {granted.count} of its {asked[granted.name]} {granted.name} pods."


def _where(admission: Admission, speaker: Speaker) -> str:
    usage: Counter[Cell] = Counter()
    for pod_set in admission.pod_sets:
        usage.update({Cell(flavor, r): pod_set.usage.get(r, 0) for r, flavor in pod_set.flavors.items()})
    shown = [cell for cell in +usage if cell.resource == keys.GPU] or list(+usage)
    held = words.listed(speaker.quota(usage[cell], cell) for cell in shown)
    nodes = words.listed(dict.fromkeys(place.node for pod_set in admission.pod_sets for place in pod_set.places))
    return (f" with {held}" if held else "") + (f" on {nodes}" if nodes else "")


def _remedy(remedy: reasons.Remedy, speaker: Speaker, priorities: Mapping[str, int]) -> Iterator[str]:
    match remedy:
        case reasons.RaiseQuota(cell, by):
            # A pool's quota is its machines, and cannot be raised.
            if not speaker.policy and (cell.resource != keys.GPU or not _in_shared_cohort(speaker)):
                yield _raise_quota(cell, by, speaker)
        case reasons.RaisePriority(to):
            enough = sorted((value, name) for name, value in priorities.items() if value >= to)
            if enough and speaker.spec.placed:
                yield f"It would start if submitted with --priority {enough[0][1]}."
            elif not speaker.spec.placed:  # A job's priority can only be that of a class.
                yield f"It would start at priority {to}."
        case reasons.Shrink(pod_set, count):
            if speaker.spec.placed and len(speaker.spec.pod_sets) == 1:
                yield f"It would start if submitted with --nodes {count}."
            else:
                yield f"It would start with {words.count(count, f'{pod_set} pod')}."
        case reasons.WaitUntil(at):
            yield f"It can preempt its way in after {duration.render(at - speaker.now)} more."
        case _:
            assert_never(remedy)


def _raise_quota(cell: Cell, by: int, speaker: Speaker) -> str:
    queue = speaker.setup.cluster_queue(speaker.queue)
    total = by + _nominal(queue.groups if queue else (), cell)
    sentence = f"It would start if queue {speaker.queue} were guaranteed {speaker.quota(total, cell)}"
    if cell.resource != keys.GPU or speaker.flavor(cell):
        return f"{sentence}: raise the ClusterQueue's nominalQuota."
    return f"{sentence}: trainshed queue set {speaker.queue} --gpus {total}"


def _in_shared_cohort(speaker: Speaker) -> bool:
    queue = speaker.setup.cluster_queue(speaker.queue)
    return queue is not None and queue.cohort == keys.SHARED


def _move_guarantee(reason: reasons.Reason, speaker: Speaker) -> Iterator[str]:
    """Quota in the shared cohort adds up to the GPUs that exist, so it can be moved but not raised."""
    shared = speaker.setup.cohort(keys.SHARED)
    if shared is None or not _in_shared_cohort(speaker) or not isinstance(reason, reasons.NoQuota):
        return
    match reason.refusals:
        case [reasons.QuotaShortfall(cell, need) as short] if cell.resource == keys.GPU:
            total = short.used + need
            if not short.nominal < total <= short.ceiling:
                return
            lacking = total - short.nominal - _nominal(shared.groups, cell)
            first = f"lower other queues' guarantees by {lacking}, then " if lacking > 0 else ""
            yield (
                f"With a guarantee of {words.amount(total, keys.GPU)}, queue {speaker.queue} could take them from "
                f"other queues: {first}trainshed queue set {speaker.queue} --gpus {total}"
            )


def _nominal(groups: tuple[ResourceGroup, ...], cell: Cell) -> int:
    entries = (entry for group in groups for entry in group.flavors if entry.flavor == cell.flavor)
    return sum(entry.resources[cell.resource].nominal for entry in entries if cell.resource in entry.resources)
