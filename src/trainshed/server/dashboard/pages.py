"""What each page shows."""

import heapq
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from trainshed.api import keys, kinds, quantity
from trainshed.api.objects import Json, dig, name_of, seconds_of, true_condition, uid_of
from trainshed.api.placement import placement_of
from trainshed.api.pods import requests
from trainshed.cluster.interface import Cluster, Key
from trainshed.controllers import teams
from trainshed.controllers.admission import AdmissionController
from trainshed.controllers.workloads import job_of
from trainshed.server import access, views
from trainshed.server import usage as ledger
from trainshed.server.identity import User
from trainshed.server.pools import listing as pool_listing
from trainshed.translate import status
from trainshed.translate.workloads import is_ours

PAGE = 100
NEXT_UP = 8
COLORS = 8
"""As many as the style sheet has."""
PERIODS = {"day": 86400, "week": 7 * 86400, "month": 30 * 86400}
STEPS = 96

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
LONGEST_LOG = 64 << 10


class Line(NamedTuple):
    """For each Workload that waits, by uid: its place in its queue, and when it should start."""

    positions: Mapping[str, int]
    estimates: Mapping[str, int | None]

    @classmethod
    async def of(cls, admission: AdmissionController) -> Line:
        estimates = await admission.estimates()
        return cls(admission.queue_positions(), estimates)


def _colors(cluster: Cluster) -> dict[str, str]:
    """By the age of the queue, so that a new one changes no other's."""
    queues = sorted(cluster.all(kinds.CLUSTER_QUEUE), key=lambda q: (q["metadata"]["creationTimestamp"], uid_of(q)))
    return defaultdict(lambda: "c0", {name_of(queue): f"c{n % COLORS}" for n, queue in enumerate(queues)})


def _is_active(workload: Json) -> bool:
    return is_ours(workload) and not true_condition(workload, status.FINISHED)


def _active(cluster: Cluster) -> list[Json]:
    return list(filter(_is_active, cluster.at_hand(kinds.WORKLOAD)))


async def _ended(cluster: Cluster) -> list[Key]:
    """The latest first."""
    ours = (workload async for workload in cluster.browse(kinds.WORKLOAD) if is_ours(workload))
    ends = {Key.of(kinds.WORKLOAD, w): at async for w in ours if (at := status.since(w, status.FINISHED))}
    return sorted(ends, key=ends.__getitem__, reverse=True)


def _in_order(workloads: list[Json], line: Line) -> list[Json]:
    """Those that run, then the head of each queue, then the second of each, and last those on hold."""

    def place(workload: Json) -> tuple[float, int, str]:
        position = 0 if status.admission_of(workload) else line.positions.get(uid_of(workload), math.inf)
        return position, -workload["spec"].get("priority", 0), workload["metadata"]["creationTimestamp"]

    return sorted(workloads, key=place)


def _rows(cluster: Cluster, user: User, workloads: list[Json], line: Line, now: float) -> list[Json]:
    def row(job: Json, workload: Json) -> Json:
        start = line.estimates.get(uid_of(workload))
        standing = {"position": line.positions.get(uid_of(workload)), "starts_in_s": start and start - now}
        return access.shown_job(user, views.job_row(job, workload, now)) | standing

    return [row(job, workload) for workload in workloads if (job := job_of(cluster, workload))]


def overview(cluster: Cluster, user: User, line: Line, now: float) -> Json:
    colors, queues = _colors(cluster), views.queues(cluster)
    ours = {uid_of(workload): workload for workload in cluster.at_hand(kinds.WORKLOAD) if is_ours(workload)}
    waiting = {uid: position for uid, position in line.positions.items() if uid in ours}
    running = [w for uid, w in ours.items() if uid not in waiting and status.admission_of(w) and _is_active(w)]
    last = max(heapq.nsmallest(NEXT_UP, waiting.values()), default=0)
    next_up = _in_order([ours[uid] for uid, position in waiting.items() if position <= last], line)[:NEXT_UP]
    held: defaultdict[str, list[tuple[str | None, Json]]] = defaultdict(list)
    for workload in running:
        if (placement := placement_of(workload)) and (rows := _rows(cluster, user, [workload], line, now)):
            holder = rows[0] | {"color": colors[dig(workload, "status", "admission", "clusterQueue")]}
            for pod_set in workload["spec"]["podSets"]:
                unnamed = [None] * requests(pod_set["template"]["spec"]).get(keys.GPU, 0)
                for place in placement.places.get(pod_set["name"], ()):
                    held[place.node] += [(device, holder) for device in place.devices or unnamed]
    nodes = [node | {"gpus": _gpus(node, held[node["name"]])} for node in views.nodes(cluster)]
    return {
        "nodes": nodes,
        "gpus": sum(len(node["gpus"]) for node in nodes),
        "busy": sum(gpu.job is not None for node in nodes for gpu in node["gpus"]),
        "running": len(running),
        "waiting": len(waiting),
        "next_up": _rows(cluster, user, next_up, line, now),
        "tree": _cohort_tree(cluster, queues, colors),
        "scale": max((max(queue["guaranteed_gpus"], queue["used_gpus"]) for queue in queues), default=0) or 1,
    }


class Gpu(NamedTuple):
    number: int
    job: Json | None
    unavailable: str | None


def _gpus(node: Json, held: list[tuple[str | None, Json]]) -> list[Gpu]:
    if node["devices"]:
        holders = dict(held)
        return [Gpu(n, holders.get(d["id"]), d["unavailable"]) for n, d in enumerate(node["devices"])]
    # Kubernetes tells only how many a pod has. What is in use beyond our own pods is another scheduler's.
    return [
        Gpu(n, held[n][1], None) if n < len(held) else Gpu(n, None, "in use by others" * (n < node["used_gpus"]))
        for n in range(node["gpus"])
    ]


def _cohort_tree(cluster: Cluster, queues: list[Json], colors: dict[str, str]) -> list[Json]:
    cohorts = {name_of(cohort): cohort for cohort in cluster.all(kinds.COHORT)}
    parents = {name: dig(cohort, "spec", "parentName") for name, cohort in cohorts.items()}
    named = {*parents.values(), *(queue["cohort"] for queue in queues)} - {None}
    parents = dict.fromkeys(named) | parents

    def branches(parent: str | None) -> list[Json]:
        below = [cohort(name) for name in sorted(parents) if parents[name] == parent]
        members = [queue | {"color": colors[queue["name"]]} for queue in queues if queue["cohort"] == parent]
        return [*members, *(branch for branch in below if branch["members"])]

    def cohort(name: str) -> Json:
        members, own = branches(name), teams.guarantee(cohorts.get(name, {}))
        totals = {field: sum(member[field] for member in members) for field in ("guaranteed_gpus", "used_gpus")}
        return totals | {"name": name, "members": members, "guaranteed_gpus": totals["guaranteed_gpus"] + own}

    def lendable(branch: Json) -> int:
        holder = cluster.get(kinds.COHORT if "members" in branch else kinds.CLUSTER_QUEUE, branch["name"]) or {}
        limit = sum(quantity.parse(q.get("lendingLimit", 2**31), keys.GPU) for q in teams.gpu_quotas(holder))
        idle = max(0, branch["guaranteed_gpus"] - branch["used_gpus"])
        return int(min(idle, limit) if teams.gpu_quotas(holder) else idle)

    def lend(branch: Json, outward: float) -> None:
        """Borrowing draws first on what nobody is guaranteed, and then on each idle guarantee in proportion."""
        branch["lent_gpus"], members = round(outward, 1), branch.get("members", [])
        idle, own = list(map(lendable, members)), teams.guarantee(cohorts.get(branch["name"], {}))
        borrowed = sum(max(0, member["used_gpus"] - member["guaranteed_gpus"]) for member in members)
        for member, spare in zip(members, idle, strict=True):
            lend(member, spare and min(spare, spare * max(0, borrowed + outward - own) / sum(idle)))

    roots = branches(None)
    for root in roots:
        lend(root, 0)
    return roots


async def jobs(cluster: Cluster, user: User, line: Line, ended: bool, page: int, now: float) -> Json:
    found = await _ended(cluster) if ended else [Key.of(kinds.WORKLOAD, w) for w in _in_order(_active(cluster), line)]
    last = max(1, math.ceil(len(found) / PAGE))
    page = min(page, last)
    listed = (cluster.get(key.kind, key.name, key.namespace) for key in found[(page - 1) * PAGE : page * PAGE])
    shown = _rows(cluster, user, list(filter(None, listed)), line, now)
    return {"jobs": shown, "total": len(found), "ended": ended, "number": page, "last": last}


def job(detail: Json, pod_name: str | None, now: float) -> Json:
    submitted, attempts = seconds_of(detail["submitted"]), detail["attempts"]
    whole = max(1.0, (seconds_of(detail["finished"]) if detail["finished"] else now) - submitted)

    def bar(attempt: Json) -> Json:
        start, end = seconds_of(attempt["started"]), seconds_of(attempt["ended"]) if attempt["ended"] else now
        left = min(100 * (start - submitted) / whole, 99.4)
        return attempt | {"left": left, "width": max(100 * (end - start) / whole, 0.6), "seconds": end - start}

    pods = {pod["name"]: pod for attempt in attempts for pod in attempt["pods"]}
    latest = next((attempt for attempt in reversed(attempts) if attempt["pods"]), None)
    usual = latest and (pods.get(latest["failed_pod"]) or latest["pods"][0])
    return {"job": detail, "attempts": list(map(bar, attempts)), "whole": whole, "pod": pods.get(pod_name) or usual}


def as_shown_by_a_terminal(data: bytes) -> str:
    """Without colours, and with only the last drawing of a progress bar."""
    lines = _ESCAPES.sub("", data[-LONGEST_LOG:].decode(errors="replace")).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def pools(cluster: Cluster, user: User) -> Json:
    def with_history(row: Json) -> Json:
        pool = cluster.get(kinds.RESOURCE_POOL, row["name"]) or {}
        # Events are their owner's to see, here as in the REST API.
        events = cluster.owned_by(uid_of(pool), kinds.EVENT) if user.admin else []
        return row | {
            "machines": dig(pool, "status", "provisioner", "machines", default=[]),
            "events": sorted(events, key=lambda event: event["lastTimestamp"], reverse=True)[:20],
        }

    return {"pools": list(map(with_history, pool_listing(cluster))), "nodes": views.nodes(cluster)}


async def usage(cluster: Cluster, period: str, now: float) -> Json:
    period = period if period in PERIODS else "day"
    since, colors = now - PERIODS[period], _colors(cluster)
    step = PERIODS[period] / STEPS
    spans = await ledger.spans(cluster, since, now, now)
    levels: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * STEPS)
    for span in spans:
        for n, seconds in span.split(since, step):
            levels[span.queue][min(n, STEPS - 1)] += span.gpus * seconds / step
    bars, heights = [], [0.0] * STEPS
    for queue, level in sorted(levels.items()):
        for n, gpus in enumerate(level):
            heights[n] += gpus
            bars += [{"step": n, "top": heights[n], "gpus": gpus, "queue": queue, "color": colors[queue]}] * (gpus > 0)
    return {
        "period": period,
        "periods": PERIODS,
        "steps": STEPS,
        "bars": bars,
        "ceiling": max(teams.capacity(cluster), math.ceil(max(heights)), 1),
        "rows": [row | {"color": colors[row["queue"]]} for row in ledger.totals(spans)],
    }
