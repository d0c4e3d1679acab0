"""Prometheus metrics, under Kueue's names where they mean the same. They name queues, never users or jobs."""

import math
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate

from aiohttp import web
lazy from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, ProcessCollector, generate_latest
lazy from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
lazy from prometheus_client.utils import floatToGoString

from trainshed.api import quantity
from trainshed.api.kinds import CLUSTER_QUEUE, WORKLOAD
from trainshed.api.objects import Json, dig, name_of, seconds_of, true_condition
from trainshed.cluster.interface import Change, Cluster
from trainshed.server import views
from trainshed.translate import status

WAIT_BUCKETS = (1, *(2.5 * 2**n for n in range(13)), math.inf)
"""Kueue's."""

_BY_CLASS = ("cluster_queue", "priority_class")
_COUNTERS = {
    "quota_reserved_workloads": ("Workloads that were given quota.", _BY_CLASS),
    "admitted_workloads": ("Workloads that were admitted.", _BY_CLASS),
    "finished_workloads": ("Admitted workloads that finished.", _BY_CLASS),
    "evicted_workloads": ("Workloads that were evicted.", (*_BY_CLASS, "reason")),
}
_BY_CELL = ("cluster_queue", "cohort", "flavor", "resource")
_QUOTAS = {"nominalQuota": "nominal_quota", "borrowingLimit": "borrowing_limit", "lendingLimit": "lending_limit"}
_COUNTS = {"reservingWorkloads": "reserving_active_workloads", "admittedWorkloads": "admitted_active_workloads"}
_USES = {"flavorsReservation": "resource_reservation", "flavorsUsage": "resource_usage"}

_Sample = tuple[str, dict[str, str], float]


class Metrics:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._counts: defaultdict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
        self._waits: defaultdict[tuple[str, ...], list[int]] = defaultdict(lambda: [0] * len(WAIT_BUCKETS))
        self._waited: defaultdict[tuple[str, ...], float] = defaultdict(float)
        cluster.subscribe(WORKLOAD, self._on_workload)

    async def handle(self, _: web.Request) -> web.Response:

        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _on_workload(self, change: Change) -> None:
        new, old = change.obj, change.old
        if old is None or change.deleted or (admission := status.admission_of(new)) is None:
            return
        labels = (admission["clusterQueue"], dig(new, "spec", "priorityClassRef", "name", default=""))
        if status.admission_of(old) is None:
            for name in ("quota_reserved_workloads", "admitted_workloads"):
                self._counts[name][labels] += 1
            queued = status.since(old, status.REQUEUED) or seconds_of(new["metadata"]["creationTimestamp"])
            waited = max(0, time.time() - queued)
            self._waits[labels][bisect_left(WAIT_BUCKETS, waited)] += 1
            self._waited[labels] += waited
        elif true_condition(new, status.FINISHED):
            self._counts["finished_workloads"][labels] += not true_condition(old, status.FINISHED)
        elif (reason := status.eviction_reason(new)) and not status.eviction_reason(old):
            self._counts["evicted_workloads"][(*labels, reason.partition("DueTo")[0])] += 1

    def collect(self) -> Iterator[Metric]:

        for name, (meaning, label_names) in _COUNTERS.items():
            counter = CounterMetricFamily(f"kueue_{name}", meaning, labels=label_names)
            for labels, count in self._counts[name].items():
                counter.add_metric(labels, count)
            yield counter
        waits = HistogramMetricFamily("kueue_admission_wait_time_seconds", "Time in the queue.", labels=_BY_CLASS)
        for labels, counts in self._waits.items():
            buckets = zip(map(floatToGoString, WAIT_BUCKETS), accumulate(counts), strict=True)
            waits.add_metric(labels, list(buckets), self._waited[labels])
        yield waits
        gauges: dict[str, GaugeMetricFamily] = {}
        for name, named, value in self._gauges():
            meaning = name.partition("_")[2].replace("_", " ").capitalize() + "."
            gauges.setdefault(name, GaugeMetricFamily(name, meaning)).add_sample(name, named, value)
        yield from gauges.values()

    def _gauges(self) -> Iterator[_Sample]:
        for queue in self._cluster.all(CLUSTER_QUEUE):
            yield from ((f"kueue_{name}", labels, value) for name, labels, value in _queue_gauges(queue))
        for node in views.nodes(self._cluster):
            unavailable = sum(bool(device["unavailable"]) for device in node["devices"])
            for name, value in (("", node["gpus"]), ("used_", node["used_gpus"]), ("unavailable_", unavailable)):
                yield f"trainshed_node_{name}gpus", {"node": node["name"]}, value


def _queue_gauges(queue: Json) -> Iterator[_Sample]:
    named, cohort = {"cluster_queue": name_of(queue)}, dig(queue, "spec", "cohortName", default="")

    def cell(name: str, flavor: Json, resource: Json, amount: str) -> _Sample:
        labels = dict(zip(_BY_CELL, (name_of(queue), cohort, flavor["name"], resource["name"]), strict=True))
        return f"cluster_queue_{name}", labels, float(quantity.number(resource[amount]))

    yield "pending_workloads", named, dig(queue, "status", "pendingWorkloads", default=0)
    for field, name in _COUNTS.items():
        yield name, named, dig(queue, "status", field, default=0)
    active = true_condition(queue, "Active") is not None
    for state, holds in (("active", active), ("pending", not active)):
        yield "cluster_queue_status", named | {"status": state}, holds
    if (share := dig(queue, "status", "fairSharing", "weightedShare")) is not None:
        yield "cluster_queue_weighted_share", named | {"cohort": cohort}, share
    for flavor in (flavor for group in dig(queue, "spec", "resourceGroups", default=()) for flavor in group["flavors"]):
        for quota in flavor["resources"]:
            yield from (cell(name, flavor, quota, field) for field, name in _QUOTAS.items() if field in quota)
    for field, name in _USES.items():
        for flavor in dig(queue, "status", field, default=()):
            yield from (cell(name, flavor, resource, "total") for resource in flavor["resources"])
