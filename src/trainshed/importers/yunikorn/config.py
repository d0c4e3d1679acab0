"""The shape of queues.yaml. Queues and placement rules nest, and are read one level at a time."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, field

from trainshed.api import quantity
from trainshed.api.errors import Cause
from trainshed.api.mismatches import shown
from trainshed.api.model import Advice, Faults, Model, checked, matching, unparsable
from trainshed.api.models.meta import Count, key_faults
from trainshed.api.objects import Json

# YuniKorn takes any scalar where it wants text.
Word = str | int
Scalar = str | int | float | bool
Written = Mapping[str, str | int | float]

EVERYONE = "*"


def _amount(key: str, value: str | int | float) -> int:
    return quantity.parse(re.sub(r"(?<=\d)\s+(?=[A-Za-z])", "", str(value).strip()), resource_of(key))


def resource_of(key: str) -> str:
    return "cpu" if key == "vcore" else key


def spelled(resource: str) -> str:
    return "vcore" if resource == "cpu" else resource


def amounts(written: Written) -> dict[str, int]:
    """By Kubernetes' names for the resources."""
    return {resource_of(key): _amount(key, value) for key, value in written.items() if key != "cpu"}


def _amount_faults(written: dict[str, str | int | float]) -> Faults:
    yield from key_faults(written)
    for key, value in written.items():
        yield from unparsable(f"[{key}]", _amount, key, value)
        if key == "cpu":
            yield Advice("[cpu]", "limits nothing, in YuniKorn or here; write vcore")
        elif key == "memory" and str(value).isdecimal() and 0 < len(str(value).lstrip("0")) < 8:
            yield Advice("[memory]", f"is {value} bytes; YuniKorn read that as {value}M before 1.0, so add the unit")
        elif key not in ("vcore", "pods") and not quantity.is_bytes(key) and "/" not in key:
            yield Advice(f"[{key}]", "is no resource that a pod can ask for; use its full name, such as nvidia.com/gpu")


def _acl_faults(acl: Word) -> Faults:
    if len(str(acl).split()) > 2:
        yield Cause("", 'has more than one space; write "user1,user2 group1,group2"')


Amounts = Annotated[dict[str, str | int | float], checked(_amount_faults)]
Acl = Annotated[Word, checked(_acl_faults)]
QueueName = Annotated[str, matching(r"[a-zA-Z0-9_:#/@-]+", 'letters, digits and "_:#/@-"', 64)] | int


class Block(Model, rename=lambda name: name.replace("_", "")):
    pass


class Resources(Block):
    guaranteed: Amounts = field(default_factory=dict)
    max: Amounts = field(default_factory=dict)


class Limit(Block):
    limit: Word = ""
    users: list[Word] = field(default_factory=list)
    groups: list[Word] = field(default_factory=list)
    max_resources: Amounts = field(default_factory=dict)
    max_applications: Count = 0

    def faults(self) -> Faults:
        if not self.users and not self.groups:
            yield Cause("", 'names nobody; add users or groups, such as users: ["*"]')
        if not self.max_resources and not self.max_applications:
            yield Cause("", "limits nothing; add maxresources or maxapplications")


class ChildTemplate(Block):
    max_applications: Count = 0
    properties: dict[str, Scalar] = field(default_factory=dict)
    resources: Resources = field(default_factory=Resources)


class QueueConfig(ChildTemplate, kw_only=True):
    name: QueueName
    parent: bool = False
    admin_acl: Acl = ""
    submit_acl: Acl = ""
    child_template: ChildTemplate | None = None
    limits: list[Limit] = field(default_factory=list)
    queues: list[Json] = field(default_factory=list)


class Filter(Block):
    type: Annotated[str, matching("(?i:allow|deny|)", "allow or deny")] = ""
    users: list[Word] = field(default_factory=list)
    groups: list[Word] = field(default_factory=list)


class RuleConfig(Block):
    name: Annotated[str, matching("(?i:provided|user|fixed|tag)", "provided, user, fixed or tag")]
    create: bool = False
    filter: Filter = field(default_factory=Filter)
    parent: Json | None = None
    value: Word = ""

    def faults(self) -> Faults:
        if self.name.lower() in ("fixed", "tag") and self.value == "":
            yield Cause("value", f"is required in a {shown(self.name)} rule; add it")


class Preemption(Block):
    enabled: bool = True
    quota_preemption_enabled: bool = False


class NodeSortPolicy(Block):
    type: Annotated[str, matching("fair|binpacking|", "fair or binpacking")] = ""
    resource_weights: dict[str, Annotated[float, Meta(ge=0)]] = field(default_factory=dict)


class Partition(Block):
    queues: list[Json]
    name: Word = ""
    placement_rules: list[Json] = field(default_factory=list)
    limits: list[Limit] = field(default_factory=list)
    preemption: Preemption = field(default_factory=Preemption)
    node_sort_policy: NodeSortPolicy = field(default_factory=NodeSortPolicy)
    user_group_resolver: Any = None


class SchedulerConfig(Block):
    partitions: Annotated[list[Partition], Meta(min_length=1)]
    checksum: Scalar = ""
