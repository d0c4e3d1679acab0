"""A partition's tree of queues, held to YuniKorn's rules."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from trainshed.api import quantity
from trainshed.api.objects import Json
from trainshed.importers.report import Report
from trainshed.importers.yunikorn.config import Partition, QueueConfig, amounts, spelled

ROOT = "root"


@dataclass(eq=False)
class Queue:
    path: str
    config: QueueConfig
    parent: Queue | None
    children: list[Queue] = field(default_factory=list)
    max: dict[str, int] = field(default_factory=dict)
    guaranteed: Counter[str] = field(default_factory=Counter)
    """What its whole subtree is guaranteed: its own figure, or else its children's together."""
    handed_down: Counter[str] = field(default_factory=Counter)
    """What its children are guaranteed together."""

    @property
    def is_leaf(self) -> bool:
        return not (self.parent is None or self.config.parent or self.children)

    def at(self, setting: str) -> str:
        return f"queue {self.path}: {setting}"

    def lineage(self) -> Iterator[Queue]:
        """From this queue up to the root."""
        queue: Queue | None = self
        while queue:
            yield queue
            queue = queue.parent

    def subtree(self) -> Iterator[Queue]:
        yield self
        for child in self.children:
            yield from child.subtree()

    def leaves(self) -> list[Queue]:
        return [queue for queue in self.subtree() if queue.is_leaf]


def read_tree(partition: Partition, report: Report) -> Queue:
    top = partition.queues
    has_root = len(top) == 1 and str(top[0].get("name")).lower() == ROOT
    root = _read(top[0] if has_root else {"name": ROOT, "queues": top}, None, 0, report)
    if root is None:
        raise report.refusal()
    if root.config.resources.guaranteed or root.config.resources.max:
        report.refuse(root.at("resources"), "the root is as large as the cluster; remove this, and give --gpus")
    if partition.limits and root.config.limits and partition.limits != root.config.limits:
        report.refuse(root.at("limits"), "differ from the partition's limits; keep one of the two")
    root.config.limits = root.config.limits or partition.limits
    report.settle()
    _add_up(root, {}, report)
    report.settle()
    return root


def _read(block: Json, parent: Queue | None, index: int, report: Report) -> Queue | None:
    name = str(block.get("name") or f"queues[{index}]").lower()
    path = f"{parent.path}.{name}" if parent else ROOT
    config = report.read(QueueConfig, block, f"queue {path}: ")
    if config is None:
        return None
    queue = Queue(path, config, parent)
    queue.children = [child for i, inner in enumerate(config.queues) if (child := _read(inner, queue, i, report))]
    for repeated, count in Counter(child.path for child in queue.children).items():
        if count > 1:
            report.refuse(f"queue {repeated}: name", "is given to two queues, whatever their case; rename one")
    for child in queue.children:
        if (most := config.max_applications) and not 0 < child.config.max_applications <= most:
            report.refuse(child.at("maxapplications"), f"must be from 1 to {most}, since {path} allows {most}")
    return queue


def _add_up(queue: Queue, ceilings: dict[str, Queue], report: Report) -> None:
    """`ceilings` gives, for each resource, the nearest ancestor that has a maximum."""
    written = queue.config.resources
    own, queue.max = amounts(written.guaranteed), amounts(written.max)
    if queue.max and not any(queue.max.values()):
        report.note(queue.at("resources.max"), "is all zeros, which YuniKorn reads as no maximum; add a vcore above 0")
        queue.max = {}

    def check(setting: str, resource: str, amount: int, bound: int, against: str) -> None:
        if amount > bound:
            more, less = (quantity.render(n, resource) for n in (amount, bound))
            message = f"{more} is more than {against}, {less}; lower the one or raise the other"
            report.refuse(queue.at(setting.format(spelled(resource))), message)

    for resource, amount in queue.max.items():
        if above := ceilings.get(resource):
            check("resources.max[{}]", resource, amount, above.max[resource], f"the max of {above.path}")
    for child in queue.children:
        _add_up(child, ceilings | dict.fromkeys(queue.max, queue), report)
        queue.handed_down.update(child.guaranteed)
    own = own if any(own.values()) else {}
    for resource, amount in own.items():
        check("its children's guaranteed {}", resource, queue.handed_down[resource], amount, "its own")
    queue.guaranteed = Counter({**queue.handed_down, **own})
    for resource, amount in queue.max.items():
        setting = "resources.guaranteed[{}]" if resource in own else "its children's guaranteed {}"
        check(setting, resource, queue.guaranteed[resource], amount, "its max")
