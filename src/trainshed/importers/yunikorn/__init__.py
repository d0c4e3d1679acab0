"""YuniKorn's queues.yaml, by itself or in its ConfigMap."""

from collections import Counter
from collections.abc import Sequence

from trainshed.importers.files import read_configuration
from trainshed.importers.objects import DEFAULT, with_namespaces
from trainshed.importers.report import Imported, Report
from trainshed.importers.yunikorn import limits, properties
from trainshed.importers.yunikorn.config import Partition, SchedulerConfig
from trainshed.importers.yunikorn.placement import read_routes
from trainshed.importers.yunikorn.quotas import queue_objects
from trainshed.importers.yunikorn.tree import Queue, read_tree


def convert(data: bytes, source: str, gpus: int | None = None, namespaces: Sequence[str] = (DEFAULT,)) -> Imported:
    """Raises Refused. Each of `namespaces` gets a LocalQueue for every leaf."""
    report = Report(source)
    config = report.read(SchedulerConfig, read_configuration(data, "queues.yaml", report))
    if config is None:
        raise report.refusal()
    partition = _partition(config, report)
    root = read_tree(partition, report)
    routes = read_routes(partition.placement_rules, root, report)
    _review(partition, root, report)
    found = list(queue_objects(root, routes, partition.preemption.enabled, gpus, namespaces, report))
    return report.finish(with_namespaces(found))


def _partition(config: SchedulerConfig, report: Report) -> Partition:
    names = [str(partition.name).lower() or DEFAULT for partition in config.partitions]
    chosen = names.index(DEFAULT) if DEFAULT in names else 0
    for name, count in Counter(names).items():
        if count > 1:
            report.refuse(f"partition {name}", "is given twice; rename or remove one of the two")
        elif name != names[chosen]:
            fix = f"move its queues into {names[chosen]} if they are in use"
            report.note(f"partition {name}", f"is not carried over: on Kubernetes, YuniKorn uses only one; {fix}")
    return config.partitions[chosen]


def _review(partition: Partition, root: Queue, report: Report) -> None:
    if partition.node_sort_policy.type == "fair" or partition.node_sort_policy.resource_weights:
        fix = "to spread them, make a ResourcePool with the fitting policy Worst"
        report.note("nodesortpolicy", f"is not carried over: pods are packed onto the fullest nodes; {fix}")
    if partition.preemption.quota_preemption_enabled:
        report.note(
            "preemption.quotapreemptionenabled", "lowering a quota stops nothing; cancel the jobs that should go"
        )
    if partition.user_group_resolver:
        report.note("usergroupresolver", "is not carried over: queues know nothing of groups; give each a namespace")
    for queue in root.subtree():
        properties.review(queue, report)
        if queue.config.child_template:
            report.note(queue.at("childtemplate"), "no queue is made on demand; list the queues, with these settings")
        if queue.parent and queue.config.parent and not queue.children:
            report.note(queue.at("parent"), "it has no queues below it, so no job can use its quota; add some")
    limits.review(root, report)
