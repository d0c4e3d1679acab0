"""The tree as Cohorts and ClusterQueues."""

from collections.abc import Collection, Iterator, Sequence

from trainshed.api import keys, quantity
from trainshed.api.kinds import CLUSTER_QUEUE, COHORT, RESOURCE_FLAVOR
from trainshed.api.objects import Json
from trainshed.importers import objects
from trainshed.importers.objects import DEFAULT, document, local_queue
from trainshed.importers.report import Report
from trainshed.importers.yunikorn import limits, properties
from trainshed.importers.yunikorn.config import QueueConfig, spelled
from trainshed.importers.yunikorn.placement import Routes
from trainshed.importers.yunikorn.tree import ROOT, Queue

FLAVOR = "yunikorn"
PATH = "yunikorn.apache.org/queue"


def queue_objects(
    root: Queue, routes: Routes, preempts: bool, gpus: int | None, namespaces: Sequence[str], report: Report
) -> Iterator[Json]:
    queues = list(root.subtree())
    resources = dict.fromkeys(
        [*objects.USUAL_RESOURCES, *(r for queue in queues for r in (*queue.guaranteed, *queue.max))]
    )
    names = objects.kubernetes_names(queue.path for queue in queues)
    fallback = routes.fallback
    if fallback is None:
        # Left outside the tree, the built-in queue would hold nodes that no guarantee could take back.
        queues.append(fallback := Queue(DEFAULT, QueueConfig(name=DEFAULT), root))
        fix = "set its stopPolicy to Hold to run none"
        report.note(
            f"queue {ROOT}.{DEFAULT}",
            f"is absent; jobs that name no queue go to `{DEFAULT}`, which only borrows; {fix}",
        )

    def own_name(queue: Queue) -> str:
        return DEFAULT if queue is fallback else names[queue.path]

    yield document(RESOURCE_FLAVOR, FLAVOR)
    spare = {resource: objects.unrationed(resource) for resource in resources} | _spare_gpus(root, gpus, report)
    yield document(COHORT, ROOT, spec={"resourceGroups": objects.resource_groups(FLAVOR, spare, {})})
    for queue in queues:
        if queue.parent is None:
            continue
        spec: Json = {"resourceGroups": _quotas(queue, resources, report)}
        annotations = {PATH: queue.path} if queue.path in names else {}
        if queue.is_leaf:
            preemption, timing = properties.preemption(queue, preempts)
            annotations |= timing | limits.caps(queue)
            spec = {"cohortName": names[queue.parent.path], "namespaceSelector": {}, "preemption": preemption} | spec
        else:
            spec = {"parentName": names[queue.parent.path]} | spec
        yield document(
            CLUSTER_QUEUE if queue.is_leaf else COHORT, own_name(queue), {"annotations": annotations}, spec=spec
        )

    for leaf in root.leaves():
        if (name := names[leaf.path]) != leaf.path:
            report.note(leaf.at("name"), f"cannot be a name here; have jobs ask for {name}")
        yield from (local_queue(name, namespace, own_name(leaf)) for namespace in namespaces)
    yield from (local_queue(DEFAULT, namespace, own_name(leaf)) for namespace, leaf in routes.by_namespace.items())


def _quotas(queue: Queue, resources: Collection[str], report: Report) -> list[Json]:
    total = {resource: queue.guaranteed[resource] for resource in resources}
    if queue.is_leaf and any(total.values()):
        total |= _unmentioned(queue, resources, report)
    # A Cohort's quota adds to its children's, where YuniKorn's includes it.
    nominal = {resource: amount - queue.handed_down[resource] for resource, amount in total.items()}
    borrowing = {resource: most - total[resource] for resource, most in queue.max.items()}
    return objects.resource_groups(FLAVOR, nominal, borrowing)


def _unmentioned(leaf: Queue, resources: Collection[str], report: Report) -> dict[str, int]:
    """Quota for what a guarantee leaves out. YuniKorn overlooks that, but a job that borrows it reclaims nothing."""
    found = {}
    for resource in resources:
        if resource in leaf.guaranteed or quantity.is_device(resource):
            continue
        if capped := next((above for above in leaf.lineage() if above is not leaf and resource in above.max), None):
            why = f"{capped.path} caps {resource}, so jobs that ask for it borrow, and cannot take this guarantee back"
            report.note(leaf.at("resources.guaranteed"), f"{why}; add some {spelled(resource)} to it")
        else:
            found[resource] = leaf.max.get(resource, objects.unrationed(resource))
    return found


def _spare_gpus(root: Queue, gpus: int | None, report: Report) -> dict[str, int]:
    if gpus is None:
        return {}
    if (promised := root.guaranteed[keys.GPU]) > gpus:
        report.note("--gpus", f"the queues are guaranteed {promised} GPUs and there are {gpus}; lower the guarantees")
    return {keys.GPU: max(0, gpus - promised)}
