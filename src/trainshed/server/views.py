"""Jobs, queues, nodes and runtimes as people ask about them. `-o json` prints these as they are."""

import json
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

import msgspec

from trainshed.api import keys, pods, quantity
from trainshed.api.errors import BadRequest, NotFound
from trainshed.api.kinds import (
    CLUSTER_QUEUE,
    CLUSTER_TRAINING_RUNTIME,
    JOB_KINDS,
    LOCAL_QUEUE,
    NODE,
    POD,
    TRAINING_RUNTIME,
    WORKLOAD,
)
from trainshed.api.objects import (
    Json,
    annotations_of,
    condition,
    dig,
    labels_of,
    name_of,
    namespace_of,
    seconds_of,
    timestamp,
    true_condition,
    uid_of,
)
from trainshed.api.record import Attempt, Record, State, record_of
from trainshed.cluster.interface import Cluster
from trainshed.controllers import teams
from trainshed.controllers.workloads import workload_of
from trainshed.scheduler.specs import WHOLE_NODE
from trainshed.server import grants
from trainshed.translate import explanation, status
from trainshed.translate.explanation import Explanation
from trainshed.translate.nodes import out_of_use
from trainshed.translate.setup import UNREADABLE

_NOT_TAKEN = (
    "It has not been put in a queue yet. If that lasts on Kubernetes, see whether the operator is running: "
    f"`kubectl get pods -n {keys.SYSTEM_NAMESPACE}`."
)
_RATIONED = ("gpu", "cpu", "memory")


def find_job(cluster: Cluster, namespace: str, name: str) -> Json:
    """By name, or by `kind/name` where jobs of two kinds share one."""
    wanted, _, name = name.rpartition("/")
    kinds = [kind for kind in JOB_KINDS if wanted.lower() in ("", kind.name.lower(), kind.plural)]
    found = [job for kind in kinds if (job := cluster.get(kind, name, namespace))]
    if not found:
        raise NotFound(f'there is no job "{name}" in namespace {namespace}; `trainshed jobs` lists them')
    if len(found) > 1:
        choices = " or ".join(f"{job['kind'].lower()}/{name}" for job in found)
        raise BadRequest(f'more than one job is named "{name}"; say {choices}')
    return found[0]


async def jobs(
    cluster: Cluster, namespace: str, now: float, estimates: Mapping[str, int | None] = {}, *, active: bool = False
) -> list[Json]:
    """`estimates` are when the Workloads that wait should start, by uid."""
    rows = {}

    def add(job: Json) -> None:
        workload = workload_of(cluster, job)
        start = estimates.get(uid_of(workload)) if workload else None
        row = job_row(job, workload, now) | {"estimated_start": None if start is None else timestamp(start)}
        if not (active and row["finished"]):
            rows[row["submitted"], uid_of(job)] = row

    for kind in JOB_KINDS:
        if active:
            for job in cluster.at_hand(kind, namespace):
                add(job)
        else:
            async for job in cluster.browse(kind, namespace):
                add(job)
    return [rows[age] for age in sorted(rows)]


def job_row(job: Json, workload: Json | None, now: float) -> Json:
    record, message = _record_and_message(job, workload)
    workload = workload or {"spec": {"podSets": []}}
    granted = dig(workload, "status", "admission", "podSetAssignments", default=())
    counts = {entry["name"]: entry["count"] for entry in (*workload["spec"]["podSets"], *granted)}
    roles = [(counts[s["name"]], pods.requests(s["template"]["spec"])) for s in workload["spec"]["podSets"]]
    gpus, millicores, memory = (sum(n * each.get(r, 0) for n, each in roles) for r in (keys.GPU, "cpu", "memory"))
    return {
        "name": name_of(job),
        "namespace": namespace_of(job),
        "kind": job["kind"],
        "owner": annotations_of(job).get(keys.OWNER),
        "queue": workload["spec"].get("queueName") or labels_of(job).get(keys.QUEUE_NAME, teams.DEFAULT_QUEUE),
        "pool": annotations_of(workload).get(keys.POOL),
        "priority": dig(workload, "spec", "priorityClassRef", "name", default="normal"),
        "state": record.state,
        "pods": sum(counts.values()),
        "gpu_pods": sum(n for n, each in roles if each.get(keys.GPU)),
        "gpus": gpus,
        "cpus": millicores / 1000,
        "memory": memory,
        "time_limit_s": workload["spec"].get("maximumExecutionTimeSeconds"),
        "preemptions": record.preemptions,
        "retries": record.retries_spent,
        "outcome": record.result and record.result.outcome,
        "exit_code": record.result and record.result.exit_code,
        "submitted": job["metadata"]["creationTimestamp"],
        "started": timestamp(record.attempts[0].started) if record.attempts else None,
        "finished": timestamp(record.result.at) if record.result else None,
        "age_s": round(now - seconds_of(job["metadata"]["creationTimestamp"])),
        "run_time_s": round(sum((a.ended or now) - a.started for a in record.attempts), 3),
        "progress": record.progress,
        "message": message,
    }


def job_detail(cluster: Cluster, job: Json, now: float) -> Json:
    workload = workload_of(cluster, job)
    record, _ = _record_and_message(job, workload)
    made = _pods_of(cluster, job)
    return job_row(job, workload, now) | {
        "uid": uid_of(job),
        "api_version": job["apiVersion"],
        "attempts": [
            _attempt(a, [p for p in made if labels_of(p)[keys.ATTEMPT] == str(a.number)]) for a in record.attempts
        ],
        "version": job_version(cluster, job),
    }


async def why(cluster: Cluster, job: Json, explain: Callable[[Json], Awaitable[Explanation]], now: float) -> Json:
    detail = job_detail(cluster, job, now)
    workload = workload_of(cluster, job)
    if detail["state"] != "Queued" or (workload and status.admission_of(workload)):
        return detail | {"explanation": None}
    told = await explain(workload) if workload else explanation.plain(detail["message"] or _NOT_TAKEN)
    return detail | {"explanation": told}


def job_version(cluster: Cluster, job: Json) -> str:
    parts = (job, workload_of(cluster, job) or job, *_pods_of(cluster, job)[-1:])
    return ".".join(obj["metadata"]["resourceVersion"] for obj in parts)


def _pods_of(cluster: Cluster, job: Json) -> list[Json]:
    made = [pod for pod in cluster.owned_by(uid_of(job), POD) if keys.ATTEMPT in labels_of(pod)]
    return sorted(made, key=lambda pod: (int(labels_of(pod)[keys.ATTEMPT]), int(labels_of(pod)[keys.RANK])))


def _record_and_message(job: Json, workload: Json | None) -> tuple[Record, str]:
    if workload is None:
        if failed := true_condition(job, "Failed"):
            return Record(State.FAILED), failed["message"]
        done = true_condition(job, "Complete") or true_condition(job, "Succeeded")
        # On Kubernetes, a job can be stored before the runtime or priority that it names.
        held_back = true_condition(job, "Suspended") or {}
        return Record(State.SUCCEEDED if done else State.QUEUED), held_back.get("message", "")
    try:
        record = record_of(workload)
    except msgspec.DecodeError as error:
        return Record(State.FAILED), f"its record cannot be read ({error}); delete the job and submit it again"
    if ending := record.result or (record.current and record.current.ending):
        return record, ending.message
    waits = condition(workload, status.QUOTA_RESERVED)
    return record, waits["message"] if record.state is State.QUEUED and waits and waits["status"] == "False" else ""


def _attempt(attempt: Attempt, its_pods: list[Json]) -> Json:
    ending = attempt.ending
    return {
        "number": attempt.number,
        "started": timestamp(attempt.started),
        "ended": attempt.ended and timestamp(attempt.ended),
        "checkpoint_saved": attempt.checkpoint_at and timestamp(attempt.checkpoint_at),
        "outcome": ending and ending.outcome,
        "message": ending and ending.message,
        "exit_code": ending and ending.exit_code,
        "failed_pod": (ending and ending.pod) or None,
        "pods": [_pod(pod) for pod in its_pods],
    }


def _pod(pod: Json) -> Json:
    spec = pod["spec"]
    states = pods.container_statuses(pod)
    return {
        "name": name_of(pod),
        "uid": uid_of(pod),
        "rank": int(labels_of(pod)[keys.RANK]),
        "node": spec.get("nodeName"),
        "devices": pods.devices_of(pod),
        "phase": dig(pod, "status", "phase"),
        "containers": [container["name"] for container in (*spec.get("initContainers", ()), *spec["containers"])],
        "failed_container": next((s["name"] for s in states if dig(s, "state", "terminated", "exitCode")), None),
    }


def queues(cluster: Cluster) -> list[Json]:
    """Counted from the Workloads, because a queue's own status is written a moment later."""
    behind = {(namespace_of(q), name_of(q)): q["spec"]["clusterQueue"] for q in cluster.all(LOCAL_QUEUE)}
    used, running, waiting = Counter[str](), Counter[str](), Counter[str]()
    for workload in cluster.at_hand(WORKLOAD):
        if true_condition(workload, status.FINISHED):
            continue
        if admission := status.admission_of(workload):
            used[admission["clusterQueue"]] += status.gpus_in(admission)
            running[admission["clusterQueue"]] += 1
        else:
            waiting[behind.get((namespace_of(workload), workload["spec"].get("queueName")), "")] += 1
    rows = []
    for queue in sorted(cluster.all(CLUSTER_QUEUE), key=name_of):
        name, guaranteed, active = name_of(queue), 0, condition(queue, "Active")
        with suppress(*UNREADABLE):  # Its Active condition says what is wrong with it.
            guaranteed = teams.guarantee(queue)
        rows.append(
            {
                "name": name,
                "cohort": dig(queue, "spec", "cohortName"),
                "guaranteed_gpus": guaranteed,
                "used_gpus": used[name],
                "borrowed_gpus": max(0, used[name] - guaranteed),
                "running": running[name],
                "waiting": waiting[name],
                "users": grants.listed(queue, keys.USERS),
                "groups": grants.listed(queue, keys.GROUPS),
                "priorities": grants.listed(queue, keys.PRIORITIES),
                "open_to": grants.audience(queue) if grants.is_restricted(queue) else None,
                "local_queues": sorted("/".join(key) for key, target in behind.items() if target == name),
                "message": active["message"] if active and active["status"] == "False" else "",
            }
        )
    return rows


def nodes(cluster: Cluster) -> list[Json]:
    live = [pod for pod in cluster.at_hand(POD) if not pods.has_ended(pod)]
    return [_node(node, [p for p in live if p["spec"].get("nodeName") == name_of(node)]) for node in cluster.all(NODE)]


def _node(node: Json, its_pods: list[Json]) -> Json:
    used = sum((Counter(pods.requests(pod["spec"])) for pod in its_pods), Counter[str]())
    has = {
        name: quantity.parse(amount, name) for name, amount in dig(node, "status", "allocatable", default={}).items()
    }
    holders = {device: labels_of(pod).get(keys.JOB_NAME) for pod in its_pods for device in pods.devices_of(pod)}
    unavailable = json.loads(annotations_of(node).get(keys.UNAVAILABLE_DEVICES, "{}")) | out_of_use(node)
    closure = unavailable.get(WHOLE_NODE, "draining" if dig(node, "spec", "unschedulable") else "ready")
    # A kubelet enforces all three.
    enforced = [name for name in _RATIONED if name in annotations_of(node).get(keys.ENFORCED, name).split(",")]
    return {
        "name": name_of(node),
        "state": closure.title() if true_condition(node, "Ready") else "NotReady",
        "gpus": has.get(keys.GPU, 0),
        "used_gpus": used[keys.GPU],
        "cpus": has.get("cpu", 0) / 1000,
        "used_cpus": used["cpu"] / 1000,
        "memory": has.get("memory", 0),
        "used_memory": used["memory"],
        "enforced": enforced,
        "advisory": [resource for resource in _RATIONED if resource not in enforced],
        "devices": [{"id": d, "job": holders.get(d), "unavailable": unavailable.get(d)} for d in pods.devices_of(node)],
    }


def runtimes(cluster: Cluster) -> list[Json]:
    found = [*cluster.all(CLUSTER_TRAINING_RUNTIME), *cluster.all(TRAINING_RUNTIME)]
    return [_runtime(runtime) for runtime in sorted(found, key=lambda r: (namespace_of(r), name_of(r)))]


def _runtime(runtime: Json) -> Json:
    policy = dig(runtime, "spec", "mlPolicy", default={})
    return {
        "name": name_of(runtime),
        "namespace": namespace_of(runtime) or None,
        "framework": labels_of(runtime).get(keys.FRAMEWORK),
        "policy": next((name for name in policy if name != "numNodes"), "plain"),
        "nodes": policy.get("numNodes", 1),
    }
