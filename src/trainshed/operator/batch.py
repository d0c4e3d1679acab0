"""Queues `batch/v1` Jobs, whose pods are Kubernetes' own Job controller's to make.

As under Kueue, a Job is resumed when it is admitted and suspended again when it must stop. Its pods are born behind
a scheduling gate, which we lift as we pin each to its place, so it takes just the room that was planned for it.
"""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace as with_fields

from msgspec.structs import replace

from trainshed import jobs
from trainshed.api import keys
from trainshed.api.errors import NotFound
from trainshed.api.kinds import BATCH_JOB, POD, WORKLOAD
from trainshed.api.objects import Json, annotations_of, dig, is_deleting, labels_of, with_metadata, with_status
from trainshed.api.placement import placement_of
from trainshed.api.pods import has_ended
from trainshed.api.record import Attempt, Ending, Outcome, Record, State
from trainshed.cluster.interface import Change, Cluster, Key
from trainshed.cluster.kubernetes.cluster import KubernetesCluster
from trainshed.controllers.events import Recorder
from trainshed.controllers.gangs import GangController
from trainshed.controllers.intake import IntakeController, final_condition
from trainshed.controllers.lifecycle import Scene
from trainshed.controllers.site import Site
from trainshed.controllers.workloads import flavored, job_of, new_workload, pool_notes
from trainshed.jobs import Gang
from trainshed.operator.faults import FAULTY
from trainshed.operator.site import pinned
from trainshed.translate import status
from trainshed.translate.workloads import is_ours

GATE = {"name": "trainshed.dev/placement"}

_INDEX = "batch.kubernetes.io/job-completion-index"
_FOR_THE_JOB_CONTROLLER = (
    *("activeDeadlineSeconds", "backoffLimitPerIndex", "maxFailedIndexes", "suspend", "ttlSecondsAfterFinished"),
)


class BatchIntake(IntakeController):
    """The cluster is to hold only the Jobs that have a queue label."""

    def __init__(self, cluster: Cluster, recorder: Recorder) -> None:
        super().__init__(cluster, recorder, kinds=[BATCH_JOB])

    def _is_new(self, job: Json) -> bool:
        return bool(job["spec"].get("suspend")) and super()._is_new(job)

    def _read(self, job: Json) -> tuple[Json, Iterable[str]]:
        gang = _describe(job)
        return new_workload(self._cluster, gang, None), pool_notes(self._cluster, gang)

    async def _mark(self, key: Key, job: Json, kind: str, reason: str, message: str) -> None:
        """A Job's own conditions are its controller's."""
        await super()._mark(key, job, FAULTY, reason, message)


class BatchController(GangController):
    def __init__(self, cluster: KubernetesCluster, site: Site, recorder: Recorder) -> None:
        super().__init__(cluster, site, recorder, time.time, [BATCH_JOB])
        self._patch = cluster.patch

    def _on_pod(self, change: Change) -> None:
        for workload in self._cluster.owned_by(labels_of(change.obj).get(keys.JOB_UID, ""), WORKLOAD):
            self._on_workload(Change(WORKLOAD, workload, workload))
        if change.old and is_ours(change.old) and not is_ours(change.obj):
            self._on_pod(change._replace(obj=change.old))

    def _describe(self, job: Json, workload: Json) -> Gang:
        return _describe(job)

    def _planned(self, key: Key, workload: Json, attempt: Attempt) -> list[Json]:
        return []

    def _pods(self, workload: Json, attempt: Attempt) -> list[Json]:
        placed = (pod for pod in self._all_pods(workload) if not _is_gated(pod))
        return [pod for pod in placed if labels_of(pod)[keys.ATTEMPT] == str(attempt.number)]

    def _all_pods(self, workload: Json) -> list[Json]:
        return list(filter(is_ours, self._cluster.owned_by(labels_of(workload)[keys.JOB_UID], POD)))

    def _advance(self, record: Record, scene: Scene) -> Record:
        """Whether the Job has ended is for its own controller to say."""
        if scene.gang and not record.result and (final := final_condition(scene.gang.job)):
            ending = Ending(Outcome.SUCCEEDED, scene.now, final=True, exit_code=0)
            if final["type"] == "Failed":
                ending = Ending(Outcome.FAILED, scene.now, final.get("message", ""), final.get("reason", ""), True)
            if attempt := record.current:
                record = replace(record, attempts=(*record.attempts[:-1], replace(attempt, ending=ending)))
            else:
                record = replace(record, result=ending)
        record = super()._advance(record, scene)
        phases = {dig(pod, "status", "phase") for pod in scene.pods.values()}
        started = record.state is State.STARTING and phases and "Pending" not in phases
        return replace(record, state=State.RUNNING) if started else record

    async def _drive(self, key: Key, record: Record, scene: Scene) -> None:
        attempt, job = record.current, job_of(self._cluster, scene.workload)
        if job and not final_condition(job):
            if attempt and not attempt.ending:
                await self._resume(job, scene.workload)
                await self._let_pods_in(attempt, scene)
                return
            if not job["spec"].get("suspend"):
                await self._patch(BATCH_JOB, job, {"spec": {"suspend": True}})
        for pod in scene.pods.values():
            if is_deleting(pod) and not has_ended(pod):
                self._wake_at(key, await self._site.stop(pod, 0))

    async def _resume(self, job: Json, workload: Json) -> None:
        if not job["spec"].get("suspend"):
            return
        (pod_set,), (granted,) = workload["spec"]["podSets"], workload["status"]["admission"]["podSetAssignments"]
        written = pod_set["template"]  # As its owner wrote it, without the flavors of an earlier admission.
        ours = {keys.ROLE: pod_set["name"], keys.ATTEMPT: "0", keys.RANK: "0"}
        template = with_metadata(written, labels={**labels_of(written), **labels_of(workload), **ours})
        gates = [*(gate for gate in dig(written, "spec", "schedulingGates", default=()) if gate != GATE), GATE]
        scheduling = flavored(self._cluster, written["spec"], workload, pod_set["name"]) | {"schedulingGates": gates}

        def resumed(job: Json) -> Json:
            spec = {"suspend": False, "template": template | {"spec": job["spec"]["template"]["spec"] | scheduling}}
            return job | {
                "spec": job["spec"] | spec | ({"parallelism": granted["count"]} if "minCount" in pod_set else {})
            }

        def unstarted(job: Json) -> Json:
            """Only then may its template change."""
            return with_status(status.without(job, FAULTY), startTime=None)

        await self._cluster.modify(BATCH_JOB, job, unstarted, status=True)
        await self._cluster.modify(BATCH_JOB, job, resumed)

    async def _let_pods_in(self, attempt: Attempt, scene: Scene) -> None:
        placement = placement_of(scene.workload)
        assert placement is not None
        (places,) = placement.places.values()
        taken = {int(annotations_of(pod)[keys.SLOT]) for pod in scene.pods.values() if not has_ended(pod)}
        free = (slot for slot in range(len(places)) if slot not in taken)
        waiting = (pod for pod in self._all_pods(scene.workload) if _is_gated(pod) and not is_deleting(pod))
        for pod, slot in zip(waiting, free, strict=False):
            labels = {keys.ATTEMPT: str(attempt.number), keys.RANK: annotations_of(pod).get(_INDEX, str(slot))}
            gates = [gate for gate in pod["spec"]["schedulingGates"] if gate != GATE]
            spec = {"affinity": pinned(pod["spec"], places[slot].node), "schedulingGates": gates}
            with suppress(NotFound):
                await self._patch(
                    POD, pod, {"metadata": {"labels": labels, "annotations": {keys.SLOT: str(slot)}}, "spec": spec}
                )


def _describe(job: Json) -> Gang:
    spec = {key: value for key, value in job["spec"].items() if key not in _FOR_THE_JOB_CONTROLLER}
    return with_fields(jobs.describe(job | {"spec": spec}, None), job=job)


def _is_gated(pod: Json) -> bool:
    return GATE in dig(pod, "spec", "schedulingGates", default=())
