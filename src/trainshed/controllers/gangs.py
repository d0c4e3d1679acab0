"""Runs the gangs: records each step of a job's life, then makes its pods, quota and status match the record."""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from dataclasses import replace as with_fields

from msgspec.structs import replace

from trainshed import jobs
from trainshed.api import keys
from trainshed.api.errors import Invalid
from trainshed.api.kinds import BY_NAME, JOB_KINDS, NODE, POD, WORKLOAD, Kind
from trainshed.api.objects import (
    Json,
    annotations_of,
    condition,
    dig,
    labels_of,
    name_of,
    namespace_of,
    timestamp,
    true_condition,
    uid_of,
    with_annotations,
    with_condition,
    with_metadata,
    with_status,
)
from trainshed.api.placement import Place, placement_of, with_placement
from trainshed.api.pods import grace_of, has_ended
from trainshed.api.record import Attempt, Outcome, Record, State, record_of, with_record
from trainshed.cluster.interface import Change, Cluster, Key
from trainshed.controllers import lifecycle, stalls, teams
from trainshed.controllers.events import Recorder
from trainshed.controllers.feasibility import Feasibility
from trainshed.controllers.intake import fault_in
from trainshed.controllers.launch import Launcher, Refused
from trainshed.controllers.lifecycle import Scene
from trainshed.controllers.queues import finalizers_of
from trainshed.controllers.site import Site
from trainshed.controllers.work import WorkQueue
from trainshed.controllers.workloads import (
    FINALIZER,
    check_size,
    gang_of,
    job_of,
    lined_up,
    runtime_in,
    wishes,
    workload_of,
)
from trainshed.jobs import Gang
from trainshed.scheduler.reasons import Wait
from trainshed.translate import status
from trainshed.translate.waits import condition_reason
from trainshed.translate.workloads import is_ours, is_placed

LAST_GRACE = 2
"""Seconds between SIGTERM and SIGKILL for a job that has let its whole notice pass."""

_UNUSUAL_WAITS = tuple(
    map(condition_reason, (Wait.EXCEEDS_MAX_QUOTA, Wait.NO_MATCHING_FLAVOR, Wait.MISCONFIGURED, Wait.NODES))
)


@dataclass
class _Rendered:
    """What is costly to work out again on every pass."""

    source: object
    gang: Gang
    attempt: int | None = None
    pods: list[Json] = field(default_factory=list)
    status: Json | None = None
    """The job's, as last worked out."""


class GangController:
    def __init__(
        self,
        cluster: Cluster,
        site: Site,
        recorder: Recorder,
        clock: Callable[[], float] = time.time,
        kinds: Collection[Kind] = JOB_KINDS,
    ) -> None:
        self._cluster, self._site, self._recorder, self._clock = cluster, site, recorder, clock
        self._launcher, self._feasibility = Launcher(cluster, site), Feasibility(cluster)
        self._queue = WorkQueue(self._reconcile)
        self._rendered: dict[Key, _Rendered] = {}
        self._kinds = {kind.name for kind in kinds}
        self._started = 0.0
        cluster.subscribe(NODE, self._on_node)
        cluster.subscribe(WORKLOAD, self._on_workload)
        cluster.subscribe(POD, self._on_pod)
        for kind in kinds:
            cluster.subscribe(kind, self._on_job)

    async def run(self) -> None:
        self._started = self._clock()
        await self._queue.run()

    def _on_node(self, change: Change) -> None:
        if self._site.is_lost(node := name_of(change.obj)):
            for pod in self._cluster.at_hand(POD):
                if dig(pod, "spec", "nodeName") == node:
                    self._on_pod(Change(POD, pod, pod))

    def _on_workload(self, change: Change) -> None:
        owners = change.obj["metadata"].get("ownerReferences")
        if is_ours(change.obj) and owners and owners[0]["kind"] in self._kinds:
            self._queue.add(Key.of(WORKLOAD, change.obj))

    def _on_pod(self, change: Change) -> None:
        for owner in change.obj["metadata"].get("ownerReferences") or ():
            if owner["kind"] == WORKLOAD.name:
                self._queue.add(Key(WORKLOAD, namespace_of(change.obj), owner["name"]))

    def _on_job(self, change: Change) -> None:
        if workload := workload_of(self._cluster, change.obj):
            rendered = self._rendered.get(key := Key.of(WORKLOAD, workload))
            if not (rendered and change.only_status and change.obj.get("status") == rendered.status):
                self._queue.add(key)

    async def _reconcile(self, key: Key) -> None:
        workload = self._cluster.get(WORKLOAD, key.name, key.namespace)
        if workload is None or FINALIZER not in finalizers_of(workload):
            self._rendered.pop(key, None)
            if workload:
                await self._expire(key, workload)
            return
        before = record_of(workload)
        scene = self._look(key, workload, before)
        record = self._advance(before, scene)
        if scene.gang and record.current and not before.current:
            record, scene = self._open(key, scene.gang, record, scene)
        edited = _following_job(workload, record, scene.gang)
        if scene.gang and not record.result and not status.admission_of(workload):
            edited = self._moved(edited, scene.gang)
            await teams.provide_default_queue(self._cluster, edited)
        if not record.current:
            edited = self._shunning(key, edited, record, scene.now)
        elif not record.current.ending and not is_placed(workload):
            edited = _following_pods(edited, scene.pods.values())
        if edited != workload:
            scene = with_fields(scene, workload=await self._cluster.update(WORKLOAD, edited))
            self._announce(before, record, scene)
        self._wake_at(key, lifecycle.next_deadline(record, scene))
        if record.current and not record.current.ending:
            self._wake_at(key, min(scene.start_by.values(), default=None))
        try:
            await self._drive(key, record, scene)
        except Refused as refusal:
            withdrawn = lifecycle.refused(record, str(refusal), scene)
            await self._cluster.update(WORKLOAD, with_record(scene.workload, withdrawn))
            self._announce(record, withdrawn, scene)
        else:
            await self._settle(record, scene)

    def _advance(self, record: Record, scene: Scene) -> Record:
        return lifecycle.advance(record, scene)

    def _wake_at(self, key: Key, when: float | None) -> None:
        if when is not None:
            self._queue.add_after(key, when - self._clock())

    def _moved(self, workload: Json, gang: Gang) -> Json:
        """A waiting Workload follows its job to another queue, pool or priority."""
        if wishes(gang) == annotations_of(workload).get(keys.WISHES, ""):
            return workload
        try:
            return lined_up(self._cluster, workload, gang)
        except Invalid as error:
            self._recorder.record(gang.job, "NotMoved", f"It stays where it is: {error}", warning=True)
            return workload

    def _shunning(self, key: Key, workload: Json, record: Record, now: float) -> Json:
        """The Workload, kept from the nodes on which it could not start unless that leaves it nowhere to go."""
        shunned = stalls.shunned(record, now)
        if shunned:
            self._wake_at(key, min(shunned.values()))
            elsewhere = with_annotations(workload, {keys.AVOID: ",".join(sorted(shunned))})
            if not self._feasibility.check(elsewhere):
                return elsewhere
        return with_metadata(
            workload, annotations={k: v for k, v in annotations_of(workload).items() if k != keys.AVOID}
        )

    def _look(self, key: Key, workload: Json, record: Record) -> Scene:
        attempt, job = record.current, job_of(self._cluster, workload)
        pods = {name_of(pod): pod for pod in self._pods(workload, attempt)} if attempt else {}
        gang, planned, fault = None, [], ""
        if job:
            try:
                gang = self._gang(key, workload, job)
                planned = self._planned(key, workload, attempt) if attempt else []
            except Exception as error:
                gang, fault = None, fault_in(job, error)
        start_by = {name: at for name, pod in pods.items() if (at := self._site.start_deadline(pod)) is not None}
        lost = self._lost_nodes(workload, pods.values()) if attempt else set()
        return Scene(workload, gang, fault, planned, pods, self._clock(), lost, start_by, self._started)

    def _lost_nodes(self, workload: Json, pods: Collection[Json]) -> set[str]:
        """From the placement, since a node's pods go with it."""
        placement = placement_of(workload)
        nodes = {place.node for places in placement.places.values() for place in places} if placement else set()

        def is_done_with(node: str) -> bool:
            phases = {dig(pod, "status", "phase") for pod in pods if dig(pod, "spec", "nodeName") == node}
            return phases == {"Succeeded"}

        return {node for node in nodes if self._site.is_lost(node) and not is_done_with(node)}

    def _pods(self, workload: Json, attempt: Attempt) -> list[Json]:
        pods = filter(is_ours, self._cluster.owned_by(uid_of(workload), POD))
        return [pod for pod in pods if labels_of(pod).get(keys.ATTEMPT) == str(attempt.number)]

    def _gang(self, key: Key, workload: Json, job: Json) -> Gang:
        source = (job["metadata"]["generation"], labels_of(job), annotations_of(job))
        rendered = self._rendered.get(key)
        if rendered is None or rendered.source != source:
            rendered = self._rendered[key] = _Rendered(source, self._describe(job, workload))
        if rendered.gang.job is not job:
            rendered.gang = with_fields(rendered.gang, job=job)
        return rendered.gang

    def _describe(self, job: Json, workload: Json) -> Gang:
        gang = gang_of(job, workload)
        check_size(gang, workload)
        return gang

    def _planned(self, key: Key, workload: Json, attempt: Attempt) -> list[Json]:
        rendered = self._rendered[key]
        if rendered.attempt != attempt.number:
            rendered.pods = jobs.pods(rendered.gang, self._launcher.launch(workload, attempt))
            rendered.attempt = attempt.number
        return rendered.pods

    def _open(self, key: Key, gang: Gang, record: Record, scene: Scene) -> tuple[Record, Scene]:
        """Render a new attempt's pods, which picks the ports that its record must hold."""
        attempt = replace(record.attempts[-1], ports={})
        self._rendered[key].attempt = None
        planned = self._planned(key, scene.workload, attempt)
        return replace(record, attempts=(*record.attempts[:-1], attempt)), with_fields(scene, planned=planned)

    async def _drive(self, key: Key, record: Record, scene: Scene) -> None:
        """Make the pods and the job's status match the record."""
        attempt = record.current
        if attempt and attempt.ending:
            await self._stop_pods(key, attempt, attempt.ending.at, scene)
        elif attempt and scene.gang and scene.assessment:
            await self._start_pods(scene.gang, attempt, scene.assessment.due, scene)
            if done := [{"name": role, "count": count} for role, count in scene.assessment.done.items() if count]:
                await self._edit_status(scene.workload, lambda workload: with_status(workload, reclaimablePods=done))
        await self._write_job_status(record, scene)

    async def _settle(self, record: Record, scene: Scene) -> None:
        """Give back what the job no longer needs."""
        if scene.gang and record.attempts and not record.current and status.admission_of(scene.workload):
            await self._launcher.dissolve_groups(scene.gang, scene.workload, record.attempts[-1])
        if record.result:
            succeeded, message = record.state is State.SUCCEEDED, record.result.message
            if not true_condition(scene.workload, status.FINISHED):
                await self._edit_status(scene.workload, lambda w: status.finished(w, succeeded, message, scene.now))
            await self._cluster.modify(WORKLOAD, scene.workload, _without_finalizer)
        elif (
            record.current is None
            and status.admission_of(scene.workload)
            and not lifecycle.unused_admission(record, scene.workload)
        ):
            delay = lifecycle.backoff(record)
            gone_at = record.attempts[-1].ended if record.attempts else None
            released = status.released(scene.workload, scene.now, scene.now + delay if delay else None, gone_at=gone_at)
            await self._cluster.update_status(WORKLOAD, released)

    async def _edit_status(self, workload: Json, edit: Callable[[Json], Json]) -> None:
        await self._cluster.modify(WORKLOAD, workload, edit, status=True)

    async def _start_pods(self, gang: Gang, attempt: Attempt, due: list[Json], scene: Scene) -> None:
        placement = placement_of(scene.workload)
        if not due or placement is None:
            return
        if not scene.pods:
            await self._launcher.provide_companions(gang, scene.workload, attempt)
        due = await self._launcher.form_groups(gang, scene.workload, attempt, due)
        await self._launcher.create_pods(gang.job, scene.workload, placement, due)

    async def _stop_pods(self, key: Key, attempt: Attempt, since: float, scene: Scene) -> None:
        for pod in scene.pods.values():
            if has_ended(pod):
                continue
            if not lifecycle.gets_notice(attempt) or scene.lost:
                self._wake_at(key, await self._site.stop(pod, grace_of(pod)))
            elif scene.now >= (deadline := since + grace_of(pod)):
                self._wake_at(key, await self._site.stop(pod, LAST_GRACE))
            else:
                await self._give_notice(pod, deadline)
                self._wake_at(key, deadline)

    async def _give_notice(self, pod: Json, deadline: float) -> None:
        await self._cluster.modify(POD, pod, lambda pod: with_annotations(pod, {keys.NOTICE: timestamp(deadline)}))

    async def _write_job_status(self, record: Record, scene: Scene) -> None:
        if gang := scene.gang:
            pods = self._pods(scene.workload, record.attempts[-1]) if record.attempts else []

            def edit(job: Json) -> Json:
                latest = gang if job is gang.job else with_fields(gang, job=job)
                job = job | {"status": jobs.status(latest, record, pods, scene.now)}
                suspended, cause = true_condition(job, "Suspended"), _unusual_wait(record, scene.workload)
                if suspended and cause:
                    job = with_condition(job, "Suspended", True, suspended["reason"], cause, scene.now)
                self._rendered[Key.of(WORKLOAD, scene.workload)].status = job["status"]
                return job

            await self._cluster.modify(BY_NAME[gang.job["kind"]], gang.job, edit, status=True)

    async def _expire(self, key: Key, workload: Json) -> None:
        expires, job = record_of(workload).expires, job_of(self._cluster, workload)
        if expires is None or job is None:
            return
        if (left := expires - self._clock()) > 0:
            self._queue.add_after(key, left)
        elif jobs.describe(job, runtime_in(workload)).ttl_deletes_job:
            await self._cluster.delete(BY_NAME[job["kind"]], job)
        else:
            await asyncio.gather(*(self._cluster.delete(POD, p) for p in self._cluster.owned_by(uid_of(workload), POD)))

    def _announce(self, before: Record, record: Record, scene: Scene) -> None:
        job = job_of(self._cluster, scene.workload)
        if job is None or record.state is before.state:
            return
        ending = record.result or (record.attempts[-1].ending if record.attempts else None)
        if record.state is State.RUNNING:
            self._recorder.record(job, "Started", f"Attempt {len(record.attempts) - 1} is running")
        elif ending and (record.result or (before.current and not before.current.ending)):
            warning = ending.outcome not in (Outcome.SUCCEEDED, Outcome.CANCELLED, Outcome.HELD)
            self._recorder.record(job, ending.outcome, ending.message or "The job has finished", warning=warning)


def _following_job(workload: Json, record: Record, gang: Gang | None) -> Json:
    """The Workload with its new record, and held or released as the owner has changed the job."""
    spec = workload["spec"]
    if gang and not record.result and gang.suspend != record.suspend:
        spec, record = spec | {"active": not gang.suspend}, replace(record, suspend=gang.suspend)
    return with_record(workload | {"spec": spec}, record)


def _following_pods(workload: Json, pods: Collection[Json]) -> Json:
    """The Workload with the nodes that another scheduler gave it, so that ours knows what evicting it would free."""
    placement = placement_of(workload)
    assert placement is not None
    bound = sorted((placement.of(pod).node, labels_of(pod)[keys.ROLE]) for pod in pods)
    places = {role: tuple(Place(node) for node, its in bound if node and its == role) for role in placement.places}
    return with_placement(workload, replace(placement, places=places))


def _unusual_wait(record: Record, workload: Json) -> str:
    """Why a job is not running, unless it is merely waiting its turn: that would cost a write for every job."""
    reserved = condition(workload, status.QUOTA_RESERVED) or {}
    if record.state is State.QUEUED and reserved.get("reason") in _UNUSUAL_WAITS:
        return str(reserved["message"])
    ending = record.attempts[-1].ending if record.attempts else None
    if ending and ending.outcome is Outcome.WITHDRAWN and record.state is not State.HELD:
        return f"The job will be tried again, after this: {ending.message}"
    return ""


def _without_finalizer(workload: Json) -> Json | None:
    finalizers = finalizers_of(workload)
    return with_metadata(workload, finalizers=[f for f in finalizers if f != FINALIZER]) if finalizers else None
