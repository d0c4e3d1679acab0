"""Who may use a queue, and how much each may run: ACLs, `maxapplications` and `limits`."""

from collections.abc import Iterator

from trainshed.api import keys
from trainshed.importers.report import Report
from trainshed.importers.yunikorn.config import EVERYONE, Limit, amounts
from trainshed.importers.yunikorn.tree import Queue

_OPEN = "every user of a namespace that has its LocalQueue may submit; keep that in the right namespaces only"
_SHARED = "applies to each queue below by itself, not to their total; lower the values there if the total matters"


def caps(leaf: Queue) -> dict[str, str]:
    """The ClusterQueue's annotations. The strictest limit on the way to the root holds."""
    limits = [limit for queue in leaf.lineage() for limit in queue.config.limits if EVERYONE in limit.users]
    found = {
        keys.MAX_RUNNING_JOBS: [most] if (most := leaf.config.max_applications) else [],
        keys.MAX_JOBS_PER_USER: [limit.max_applications for limit in limits if limit.max_applications],
        keys.MAX_GPUS_PER_USER: [
            n for limit in limits if (n := amounts(limit.max_resources).get(keys.GPU)) is not None
        ],
    }
    return {key: str(min(values)) for key, values in found.items() if values}


def review(root: Queue, report: Report) -> None:
    closed = []
    for queue in root.subtree():
        config = queue.config
        if config.max_applications and sum(c.config.max_applications for c in queue.children) > config.max_applications:
            report.note(queue.at("maxapplications"), _SHARED)
        for index, limit in enumerate(config.limits):
            _review_limit(queue, limit, queue.at(f"limits[{index}]"), report)
        for setting, fault in _against_yunikorn(queue):
            report.note(queue.at(setting), f"YuniKorn would refuse this: {fault}")

        acls = [str(acl) for above in queue.lineage() for acl in (above.config.submit_acl, above.config.admin_acl)]
        is_open = any(EVERYONE in acl.split() for acl in acls)
        if str(config.submit_acl).strip() and not is_open:
            report.note(queue.at("submitacl"), f"is not carried over: {_OPEN}")
        if str(config.admin_acl).strip():
            advice = "queues have no administrators of their own" + ("; use RBAC" if is_open else f", and {_OPEN}")
            report.note(queue.at("adminacl"), f"is not carried over: {advice}")
        if queue.is_leaf and not "".join(acls).strip():
            closed.append(queue.path)
    if closed:
        which = closed[0] + (f" and {len(closed) - 1} more" if len(closed) > 1 else "")
        report.note(f"queue {which}: submitacl", f"is absent, so YuniKorn lets nobody in; here {_OPEN}")


def _review_limit(queue: Queue, limit: Limit, at: str, report: Report) -> None:
    named = [str(user) for user in limit.users if user != EVERYONE]
    for noun, who in (("users", named), ("groups", [str(group) for group in limit.groups])):
        if who:
            fix = 'every user gets the limit for users: ["*"], if any; give them a queue with its own max'
            report.note(f"{at}.{noun}", f"the limit for {', '.join(who)} is not carried over: {fix}")
    if EVERYONE in limit.users:
        for key in limit.max_resources:
            if key != keys.GPU:
                report.note(
                    f"{at}.maxresources[{key}]", f"is not carried over: cap a user's {keys.GPU} or jobs instead"
                )
        if len(queue.leaves()) > 1:
            report.note(at, _SHARED)


def _against_yunikorn(queue: Queue) -> Iterator[tuple[str, str]]:
    """Limits that contradict each other. They stop no import, since the strictest is taken."""
    for noun in ("users", "groups"):
        seen: set[str] = set()
        for index, limit in enumerate(queue.config.limits):
            for who in map(str, getattr(limit, noun)):
                if who in seen:
                    yield f"limits[{index}].{noun}", f"{who} has two limits; keep one"
                elif EVERYONE in seen:
                    yield f"limits[{index}].{noun}", f'{who} comes after "*"; move "*" to the end'
                seen.add(who)
                if (above := _limit_above(queue, noun, who)) and _is_looser(limit, above[1]):
                    yield f"limits[{index}]", f"{who} may use more here than in {above[0].path}; lower this limit"
        if noun == "groups" and seen == {EVERYONE}:
            yield "limits", 'the group "*" needs a named group before it; add one, or use the queue\'s max'
    for index, limit in enumerate(queue.config.limits):
        too_many = 0 < queue.config.max_applications < limit.max_applications
        if too_many or _exceeds(amounts(limit.max_resources), queue.max):
            yield f"limits[{index}]", "it is above the queue's own maximum; lower it"


def _limit_above(queue: Queue, noun: str, who: str) -> tuple[Queue, Limit] | None:
    ancestors = list(queue.lineage())[1:]
    found = (
        (a, lim) for name in (who, EVERYONE) for a in ancestors for lim in a.config.limits if name in getattr(lim, noun)
    )
    return next(found, None)


def _is_looser(limit: Limit, above: Limit) -> bool:
    too_many = above.max_applications and not 0 < limit.max_applications <= above.max_applications
    return bool(too_many) or _exceeds(amounts(limit.max_resources), amounts(above.max_resources))


def _exceeds(wanted: dict[str, int], most: dict[str, int]) -> bool:
    return any(amount > most.get(resource, amount) for resource, amount in wanted.items())
