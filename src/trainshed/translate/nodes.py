"""Nodes, and what the pods of others take from them."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec

from trainshed.api import keys, pods
from trainshed.api.objects import Json, annotations_of, condition, dig, labels_of, name_of, namespace_of
from trainshed.scheduler.specs import PODS, WHOLE_NODE, Amounts, NodeSpec
from trainshed.translate import amounts, constraints, pools
from trainshed.translate.pools import Pools

Closure = Literal["draining", "disabled"]

_TOPOLOGY_REQUESTS = frozenset(
    f"kueue.x-k8s.io/podset-{kind}-topology" for kind in ("required", "preferred", "unconstrained", "slice-required")
)


class Tenant(NamedTuple):
    """A pod that is on a node without the scheduler having placed it."""

    pod: str
    node: str
    requests: Amounts
    devices: tuple[str, ...]


def tenant(pod: Json) -> Tenant | None:
    node = dig(pod, "spec", "nodeName")
    # A pod that asked for a topology is counted already, through its Workload's assignment.
    counted = keys.JOB_UID in labels_of(pod) or not _TOPOLOGY_REQUESTS.isdisjoint(annotations_of(pod))
    if not node or counted or pods.has_ended(pod):
        return None
    requests, devices = pods.requests(pod["spec"]) | {PODS: 1}, _devices(pod)
    if devices:
        requests.pop(keys.GPU, None)
    return Tenant(f"{namespace_of(pod)}/{name_of(pod)}", node, requests, devices)


def out_of_use(obj: Json) -> dict[str, Closure]:
    """By GPU id, or `WHOLE_NODE`."""
    return msgspec.json.decode(annotations_of(obj).get(keys.OUT_OF_USE) or "{}", type=dict[str, Closure])


def node(obj: Json, tenants: Iterable[Tenant] = (), known: Pools | None = None) -> NodeSpec:
    known, closed = known or {}, out_of_use(obj)
    owner, devices = pools.divide(known, obj)
    unavailable = msgspec.json.decode(annotations_of(obj).get(keys.UNAVAILABLE_DEVICES) or "{}", type=dict[str, str])
    unavailable |= {device: closure for device, closure in closed.items() if device != WHOLE_NODE}
    used: Counter[str] = Counter()
    for other in tenants:
        used.update(other.requests)
        unavailable |= dict.fromkeys(other.devices, f"in use by pod {other.pod}")
    # A Node written by hand, as for the simulator, has no conditions.
    ready = (condition(obj, "Ready") or {"status": "True"})["status"] == "True"
    taints = constraints.taints(dig(obj, "spec", "taints"))
    # Not left to tolerations, since a pod may tolerate everything.
    going = any(taint.key == keys.CLOSED for taint in taints)
    return NodeSpec(
        name=name_of(obj),
        allocatable=amounts.parse(dig(obj, "status", "allocatable") or dig(obj, "status", "capacity")),
        labels={keys.HOSTNAME: name_of(obj), **labels_of(obj)},
        taints=tuple(taint for taint in taints if taint.key != keys.CLOSED),
        schedulable=ready and not (going or dig(obj, "spec", "unschedulable") or WHOLE_NODE in closed),
        devices=_devices(obj),
        unavailable_devices=unavailable,
        used_by_others=dict(used),
        pool=pools.spec(known[owner]) if owner else None,
        device_pools={device: pools.spec(known[name]) for device, name in devices.items()},
        disabled=frozenset(what for what, closure in closed.items() if closure == "disabled"),
    )


def _devices(obj: Json) -> tuple[str, ...]:
    return tuple(filter(None, annotations_of(obj).get(keys.DEVICES, "").split(",")))
