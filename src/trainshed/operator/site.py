"""How the controllers address pods that kubelets run."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from trainshed.api import keys
from trainshed.api.errors import NotFound
from trainshed.api.kinds import NODE, POD, WORKLOAD
from trainshed.api.objects import (
    Json,
    annotations_of,
    condition,
    dig,
    is_deleting,
    labels_of,
    namespace_of,
    seconds_of,
    timestamp,
    with_annotations,
)
from trainshed.api.placement import Place
from trainshed.api.pods import grace_of
from trainshed.cluster.kubernetes.cluster import KubernetesCluster
from trainshed.controllers.workloads import flavored
from trainshed.jobs.containers import all_containers, edit_containers, upsert, with_default_env, with_env, with_volume
from trainshed.operator.tokens import AUDIENCE
from trainshed.translate.workloads import is_placed

CONTROL_FOLDER = "/trainshed/control"
CHECKPOINT_FOLDER = "/trainshed/checkpoints"

START_TIMEOUT = 600.0
"""Seconds for a pod to get its image and volumes."""
BIND_TIMEOUT = 60.0
"""Seconds for which kube-scheduler may go on refusing the node that we chose."""
STOP_PATIENCE = 60.0
"""Seconds past its SIGKILL for a pod to be reported ended. Kubernetes takes 50 to notice a silent node."""

_KILL_AT = "trainshed.dev/kill-at"
_UNREACHABLE = ("node.kubernetes.io/unreachable", "NoExecute")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class Equipment(NamedTuple):
    """What every pod is given besides its node."""

    checkpoints: Json | None
    """The source of the volume that holds all jobs' checkpoint folders."""
    report_files: Mapping[str, bytes] | None
    """How pods reach the operator, if they can. Nothing in them is secret."""


class KubernetesSite:
    def __init__(self, cluster: KubernetesCluster, equipment: Equipment, start_timeout: float = START_TIMEOUT) -> None:
        self._cluster, self._equipment, self._start_timeout = cluster, equipment, start_timeout

    def ports(self, known: dict[str, int]) -> None:
        """Each pod has a network of its own."""

    def bind(self, pod: Json, place: Place) -> Json:
        """By affinity and not `nodeName`, so that kube-scheduler still checks the node and provisions volumes."""
        owner = next(owner for owner in pod["metadata"]["ownerReferences"] if owner["kind"] == WORKLOAD.name)
        workload = self._cluster.owner(pod, owner) or {}
        spec = pod["spec"] | flavored(self._cluster, pod["spec"], workload, labels_of(pod)[keys.ROLE])
        pod = pod | {"spec": spec | ({"affinity": pinned(spec, place.node)} if place.node else {})}
        if source := self._equipment.checkpoints:
            pod = _with_checkpoints(pod, source)
        return _with_control(pod, files) if (files := self._equipment.report_files) else pod

    def start_deadline(self, pod: Json) -> float | None:
        if dig(pod, "status", "phase", default="Pending") != "Pending" or is_deleting(pod):
            return None
        # An init container may take as long as it likes. Only the waits between containers are limited.
        sidecars = {c["name"] for c in all_containers(pod["spec"]) if c.get("restartPolicy") == "Always"}
        states = [
            s["state"] for s in dig(pod, "status", "initContainerStatuses", default=()) if s["name"] not in sidecars
        ]
        if any("running" in state for state in states):
            return None
        steps = (pod["metadata"]["creationTimestamp"], *(dig(state, "terminated", "finishedAt") for state in states))
        unbound = (condition(pod, "PodScheduled") or {}).get("reason") == "Unschedulable"
        timeout = min(BIND_TIMEOUT, self._start_timeout) if unbound and is_placed(pod) else self._start_timeout
        return max(map(seconds_of, filter(None, steps))) + timeout

    def is_lost(self, node: str) -> bool:
        """By the taint and not the condition: Kubernetes withholds it when all nodes fall silent together."""
        found = self._cluster.get(NODE, node)
        taints = dig(found or {}, "spec", "taints", default=())
        return found is None or any((taint["key"], taint["effect"]) == _UNREACHABLE for taint in taints)

    async def stop(self, pod: Json, grace: int) -> float | None:
        """A deleted pod takes its log with it, so one that has started is ended through its deadline instead."""
        now, node = time.time(), dig(pod, "spec", "nodeName")
        stamp = pod["metadata"].get("deletionTimestamp") or annotations_of(pod).get(_KILL_AT)
        kill_at = seconds_of(stamp) if stamp else now + grace
        if (node and self.is_lost(node)) or now >= kill_at + STOP_PATIENCE:
            await self._abandon(pod)
            return None
        # At a deadline the kubelet allows the pod's whole grace, which nothing can shorten afterwards.
        states = _container_states(pod)
        if not stamp and (grace >= grace_of(pod) if "running" in states else "terminated" in states):
            marks = {"annotations": {_KILL_AT: timestamp(kill_at)}}
            await self._patch(pod, {"metadata": marks, "spec": {"activeDeadlineSeconds": 1}})
        elif not stamp:
            await self._delete(pod, grace)
        return kill_at + STOP_PATIENCE

    async def _abandon(self, pod: Json) -> None:
        """It is never deleted by force: its processes may live on, and while it exists their GPUs stay taken."""
        await self._delete(pod, 0)
        await self._patch(pod, {"metadata": {"labels": {keys.JOB_UID: None}}})

    async def _delete(self, pod: Json, grace: int) -> None:
        # With no grace at all, the pod would vanish before its processes do.
        await self._cluster.delete(POD, pod, max(grace, 1))

    async def _patch(self, pod: Json, changes: Json) -> None:
        with suppress(NotFound):
            await self._cluster.patch(POD, pod, changes)


def pinned(spec: Json, node: str) -> Json:
    """A pod spec's affinity, narrowed to one node."""
    affinity = spec.get("affinity") or {}
    to_nodes = affinity.get("nodeAffinity") or {}
    this_one = {"key": "metadata.name", "operator": "In", "values": [node]}
    terms = dig(to_nodes, _REQUIRED, "nodeSelectorTerms") or [{}]
    narrowed = [term | {"matchFields": [*(term.get("matchFields") or ()), this_one]} for term in terms]
    return affinity | {"nodeAffinity": to_nodes | {_REQUIRED: {"nodeSelectorTerms": narrowed}}}


def _container_states(pod: Json) -> set[str]:
    """A pod's phase lags behind its containers, so all of them may have exited while it is still Running."""
    statuses = (
        s for group in ("initContainerStatuses", "containerStatuses") for s in dig(pod, "status", group, default=())
    )
    return {state for status in statuses for state in (*status["state"], *status.get("lastState", ()))}


def _with_checkpoints(pod: Json, source: Json) -> Json:
    labels, volume = labels_of(pod), {"name": "trainshed-checkpoints", **source}
    folder = f"{namespace_of(pod)}/{labels[keys.JOB_NAME]}-{labels[keys.JOB_UID]}"
    mount = {"name": volume["name"], "mountPath": CHECKPOINT_FOLDER, "subPath": folder}
    spec = with_default_env(pod["spec"], {"TRAINSHED_CHECKPOINT_DIR": CHECKPOINT_FOLDER})
    spec = edit_containers(spec, lambda c: c | {"volumeMounts": upsert(c.get("volumeMounts"), [mount], "mountPath")})
    return pod | {"spec": spec | {"volumes": upsert(spec.get("volumes"), [volume])}}


def _with_control(pod: Json, files: Mapping[str, bytes]) -> Json:
    """The files travel as annotations, as the notice must. The token is the kubelet's to add."""
    sources = {name: f"trainshed.dev/report-{name}" for name in files}
    items = [
        {"path": name, "fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}
        for name, key in (sources | {"notice": keys.NOTICE}).items()
    ]
    everywhere = [container["name"] for container in all_containers(pod["spec"])]
    parts = [{"downwardAPI": {"items": items}}, {"serviceAccountToken": {"path": "token", "audience": AUDIENCE}}]
    volume = {"name": "trainshed-control", "projected": {"sources": parts}}
    variables = {
        "TRAINSHED_CONTROL_DIR": CONTROL_FOLDER,
        "KUBEFLOW_TRAINER_SERVER_URL": files["url"].decode(),
        "KUBEFLOW_TRAINER_SERVER_CA_CERT": f"{CONTROL_FOLDER}/ca.crt",
        "KUBEFLOW_TRAINER_SERVER_TOKEN": f"{CONTROL_FOLDER}/token",
    }
    pod = pod | {"spec": with_env(with_volume(pod["spec"], volume, CONTROL_FOLDER, everywhere), variables)}
    return with_annotations(pod, {sources[name]: content.decode() for name, content in files.items()})
