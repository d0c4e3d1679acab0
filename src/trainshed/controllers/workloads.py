"""The Workload that stands for a job in its queue, and the ways from one to the other."""

from typing import Any, NamedTuple

import msgspec

from trainshed import jobs
from trainshed.api import keys, pods
from trainshed.api.errors import Cause, Invalid
from trainshed.api.kinds import (
    BATCH_JOB,
    LOCAL_QUEUE,
    PRIORITY_CLASS,
    RESOURCE_FLAVOR,
    RESOURCE_POOL,
    WORKLOAD,
    WORKLOAD_PRIORITY_CLASS,
    Kind,
)
from trainshed.api.objects import (
    Json,
    annotations_of,
    dig,
    is_deleting,
    labels_of,
    name_of,
    namespace_of,
    reference_to,
    uid_of,
    with_metadata,
)
from trainshed.api.record import Record, with_record
from trainshed.cluster.interface import Cluster
from trainshed.controllers.pools import pools_of
from trainshed.jobs import Gang, handoff
from trainshed.jobs.defaults import with_defaults
from trainshed.translate import pools

FINALIZER = "trainshed.dev/pods"
"""Keeps a deleted job's Workload, and so its quota and GPUs, until its last process is gone."""

_POOL_FIELD = f"metadata.labels[{keys.POOL}]"
_SHARE = (keys.GROUP, keys.WEIGHT, keys.MAX_SLOTS)


class Missing(Invalid):
    """A job names an object that does not exist."""


def workload_of(cluster: Cluster, job: Json) -> Json | None:
    return next(iter(cluster.owned_by(uid_of(job), WORKLOAD)), None)


def job_of(cluster: Cluster, workload: Json) -> Json | None:
    return cluster.owner(workload, workload["metadata"]["ownerReferences"][0])


def runtime_in(workload: Json) -> Json | None:
    """The runtime as it was when the job was submitted."""
    return msgspec.json.decode(annotations_of(workload).get(keys.RUNTIME, "null"), type=Json | None)


def gang_of(job: Json, workload: Json) -> Gang:
    """With the runtime and the task defaults that the job was submitted with."""
    defaults = msgspec.json.decode(annotations_of(workload).get(keys.TASK_DEFAULTS, "null"), type=Json | None)
    return with_defaults(jobs.describe(job, runtime_in(workload)), defaults)


def find_runtime(cluster: Cluster, job: Json) -> Json | None:
    """The runtime that a job names, as it is now, with no more metadata than matters."""
    if (key := jobs.runtime_key(job)) is None:
        return None
    runtime = find(cluster, job, "spec.runtimeRef.name", *key)
    return runtime | {"metadata": {k: v for k, v in runtime["metadata"].items() if k in ("name", "labels")}}


def find(cluster: Cluster, job: Json, field: str, kind: Kind, name: str, fix: str = "apply it first") -> Json:
    """An object that a job names in a field. Raises Missing, with the choices, if there is none."""
    if found := cluster.get(kind, name, namespace_of(job)):
        return found
    where = f" in namespace {namespace_of(job)}" if kind.namespaced else ""
    choices = sorted(map(name_of, cluster.all(kind, namespace_of(job))))
    options = f"use one of {', '.join(choices[:20])}, or {fix}" if choices else fix
    raise Missing(job["kind"], name_of(job), [Cause(field, f'there is no {kind.name} "{name}"{where}; {options}')])


class Destination(NamedTuple):
    queue: str
    pool: Json | None

    def setting(self, field: str) -> Any:
        return dig(self.pool or {}, "spec", field)

    @property
    def scheduler(self) -> Json:
        """A pool's policy holds only in its own queue."""
        return self.setting("scheduler") if self.pool and name_of(self.pool) == self.queue else {}


def destination(cluster: Cluster, gang: Gang) -> Destination:
    """The pool that the job names, or else the one whose queue it names, or else the default for its sort."""
    job, namespace = gang.job, namespace_of(gang.job)
    known = {name: pool for name, pool in pools_of(cluster).items() if not is_deleting(pool)}
    if name := labels_of(job).get(keys.POOL):
        find(cluster, job, _POOL_FIELD, RESOURCE_POOL, name)
        if name not in known or not pools.is_open_to(known[name], namespace):
            problem = f"is not open to namespace {namespace}" if name in known else "is faulty, or being deleted"
            cause = Cause(_POOL_FIELD, f"pool {name} {problem}; choose another from `trainshed pools`")
            raise Missing(job["kind"], name_of(job), [cause])
        return Destination(labels_of(job).get(keys.QUEUE_NAME) or name, known[name])
    if known and keys.QUEUE_NAME not in labels_of(job):
        has_gpus = any(pods.requests(role.template["spec"]).get(keys.GPU) for role in gang.roles)
        defaults = (p for p in known.values() if ("Compute" if has_gpus else "Aux") in p["spec"].get("defaultFor", ()))
        # A default for some namespaces goes before the one for all.
        for pool in sorted(defaults, key=lambda pool: "namespaces" not in pool["spec"]):
            if pools.is_open_to(pool, namespace):
                return Destination(name_of(pool), pool)
    behind = dig(cluster.get(LOCAL_QUEUE, gang.queue, namespace) or {}, "spec", "clusterQueue", default=gang.queue)
    return Destination(gang.queue, known.get(behind))


def _marks(job: Json) -> dict[str, str]:
    return {**annotations_of(job), **labels_of(job)}


def wishes(gang: Gang) -> str:
    """All that the job says about where it waits."""
    named = map(_marks(gang.job).get, (keys.QUEUE_NAME, keys.POOL, *_SHARE))
    return ",".join(word or "" for word in (gang.priority_class or gang.pod_priority_class, *named)).rstrip(",")


def lined_up(cluster: Cluster, workload: Json, gang: Gang) -> Json:
    """The Workload in the queue and pool that the job now asks for, at its priority and with its share."""
    target = destination(cluster, gang)
    ours = {keys.WISHES: wishes(gang), keys.POOL: target.pool and name_of(target.pool), keys.HANDOFF: None}
    ours |= {key: _marks(gang.job).get(key) for key in _SHARE}
    annotations = {key: value for key, value in {**annotations_of(workload), **ours}.items() if value}
    spec = {key: value for key, value in workload["spec"].items() if key != "priorityClassRef"}
    workload = with_metadata(workload, annotations=annotations) | {"spec": spec | _queueing(cluster, gang, target)}
    return handoff.with_handoff(workload, handoff_for(cluster, gang, runtime_in(workload), target))


def handoff_for(cluster: Cluster, gang: Gang, runtime: Json | None, target: Destination) -> handoff.Handoff | None:
    if not cluster.has_schedulers or _kubernetes_makes_pods(cluster, gang):
        return None
    own, theirs = handoff.choose(gang, runtime), target.setting("gangScheduler")
    # A job that asks for its pool's scheduler keeps its own settings for it.
    return own if theirs in (None, own and own.scheduler) else handoff.choose(gang, runtime, handoff.Handoff(theirs))


def _kubernetes_makes_pods(cluster: Cluster, gang: Gang) -> bool:
    """Then we can neither add to them nor make them a group."""
    return cluster.has_schedulers and gang.job["kind"] == BATCH_JOB.name


def pool_notes(cluster: Cluster, gang: Gang) -> list[str]:
    """What the job says that the policy of its pool has no use for."""
    target, said = destination(cluster, gang), _marks(gang.job)
    policy = target.scheduler.get("type", "")
    heeded = {"FairShare": _SHARE, "RoundRobin": (keys.GROUP,)}.get(policy, ())
    where = f"pool {target.queue}, whose policy is {policy}" if policy else f"queue {target.queue}, which is no pool's"
    notes = [f"{key} has no effect in {where}" for key in _SHARE if key in said and key not in heeded]
    if heeded and gang.priority_class and keys.GROUP not in said:
        notes.append(f"its priority has no effect in {where}: there it only orders the jobs of one group")
    for field in filter(target.setting, ("taskDefaults", "gangScheduler")):
        if _kubernetes_makes_pods(cluster, gang):
            notes.append(f"its pool's {field} has no effect: Kubernetes itself makes a Job's pods")
    return notes


def _queueing(cluster: Cluster, gang: Gang, target: Destination) -> Json:
    spec: Json = {"queueName": target.queue, "priority": 0}
    for kind, name, field in (
        (WORKLOAD_PRIORITY_CLASS, gang.priority_class, f"metadata.labels[{keys.PRIORITY_CLASS}]"),
        (PRIORITY_CLASS, gang.pod_priority_class, "priorityClassName"),
        (WORKLOAD_PRIORITY_CLASS, target.scheduler.get("defaultPriority"), _POOL_FIELD),
    ):
        if name:
            spec["priority"] = find(cluster, gang.job, field, kind, name)["value"]
            spec["priorityClassRef"] = {"group": kind.group, "kind": kind.name, "name": name}
            break
    return spec


def check_size(gang: Gang, workload: Json) -> None:
    """Raises Invalid if the job was edited into another size where nothing could refuse the edit."""
    queued = {s["name"]: (s["count"], pods.requests(s["template"]["spec"])) for s in workload["spec"]["podSets"]}
    if queued != {role.name: (role.count, pods.requests(role.template["spec"])) for role in gang.roles}:
        cause = Cause("spec", "asks for other pods than when it was queued; delete the job and submit it again")
        raise Invalid(gang.job["kind"], name_of(gang.job), [cause])


def flavored(cluster: Cluster, spec: Json, workload: Json, role: str) -> Json:
    """A pod spec's node selector and tolerations, with those of the flavors that its role was granted."""
    selector, tolerations = dict(spec.get("nodeSelector") or {}), list(spec.get("tolerations") or ())
    granted = dig(workload, "status", "admission", "podSetAssignments", default=())
    for name in sorted({name for a in granted if a["name"] == role for name in a.get("flavors", {}).values()}):
        flavor = dig(cluster.get(RESOURCE_FLAVOR, name) or {}, "spec", default={})
        selector |= flavor.get("nodeLabels") or {}
        tolerations += [toleration for toleration in flavor.get("tolerations") or () if toleration not in tolerations]
    return {"nodeSelector": selector, "tolerations": tolerations}


def new_workload(cluster: Cluster, gang: Gang, runtime: Json | None) -> Json:
    job = gang.job
    annotations = {key: value for key, value in annotations_of(job).items() if key == keys.OWNER}
    if runtime:
        annotations[keys.RUNTIME] = msgspec.json.encode(runtime).decode()
    defaults = None if _kubernetes_makes_pods(cluster, gang) else destination(cluster, gang).setting("taskDefaults")
    if defaults:
        annotations[keys.TASK_DEFAULTS] = msgspec.json.encode(defaults).decode()
    spec: Json = {"active": True, "podSets": jobs.pod_sets(with_defaults(gang, defaults))}
    if gang.time_limit:
        spec["maximumExecutionTimeSeconds"] = gang.time_limit
    metadata = {
        "name": f"{job['kind'].lower()}-{name_of(job)}-{uid_of(job)[-5:]}",
        "namespace": namespace_of(job),
        "labels": {keys.JOB_NAME: name_of(job), keys.JOB_UID: uid_of(job)},
        "annotations": annotations,
        "ownerReferences": [reference_to(job)],
        "finalizers": [FINALIZER],
    }
    workload = {"apiVersion": WORKLOAD.api_version, "kind": WORKLOAD.name, "metadata": metadata, "spec": spec}
    return with_record(lined_up(cluster, workload, gang), Record(suspend=gang.suspend))
