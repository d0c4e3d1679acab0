"""The Workload that stands for a job in its queue, and the ways from one to the other."""

import msgspec

from trainshed import jobs
from trainshed.api import keys, pods
from trainshed.api.errors import Cause, Invalid
from trainshed.api.kinds import BATCH_JOB, PRIORITY_CLASS, RESOURCE_FLAVOR, WORKLOAD, WORKLOAD_PRIORITY_CLASS, Kind
from trainshed.api.objects import Json, annotations_of, dig, name_of, namespace_of, reference_to, uid_of
from trainshed.api.record import Record, with_record
from trainshed.cluster.interface import Cluster
from trainshed.jobs import Gang, handoff

FINALIZER = "trainshed.dev/pods"
"""Keeps a deleted job's Workload, and so its quota and GPUs, until its last process is gone."""


class Missing(Invalid):
    """A job names an object that does not exist."""


def workload_of(cluster: Cluster, job: Json) -> Json | None:
    return next(iter(cluster.owned_by(uid_of(job), WORKLOAD)), None)


def job_of(cluster: Cluster, workload: Json) -> Json | None:
    return cluster.owner(workload, workload["metadata"]["ownerReferences"][0])


def runtime_in(workload: Json) -> Json | None:
    """The runtime as it was when the job was submitted."""
    return msgspec.json.decode(annotations_of(workload).get(keys.RUNTIME, "null"), type=Json | None)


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


def queueing(cluster: Cluster, gang: Gang) -> Json:
    """The fields of a Workload's spec that follow the job's labels."""
    spec: Json = {"queueName": gang.queue, "priority": 0}
    for kind, name, field in (
        (WORKLOAD_PRIORITY_CLASS, gang.priority_class, f"metadata.labels[{keys.PRIORITY_CLASS}]"),
        (PRIORITY_CLASS, gang.pod_priority_class, "priorityClassName"),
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
    spec = queueing(cluster, gang) | {"active": True, "podSets": jobs.pod_sets(gang)}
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
    # The pods of a Job are made by Kubernetes, so we could not make them a group.
    if cluster.has_schedulers and job["kind"] != BATCH_JOB.name:
        workload = handoff.with_handoff(workload, handoff.choose(gang, runtime))
    return with_record(workload, Record(suspend=gang.suspend))
