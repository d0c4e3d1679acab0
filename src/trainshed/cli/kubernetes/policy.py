"""The embedded server's checks, without those that are about its own machine."""

from collections.abc import Collection

from trainshed import jobs
from trainshed.api import keys, kinds
from trainshed.api.kinds import BATCH_JOB, JOB_KINDS, Kind
from trainshed.api.objects import Json, labels_of, namespace_of, with_metadata
from trainshed.cli.kubernetes.rehearsal import Rehearsal
from trainshed.controllers import teams
from trainshed.controllers.workloads import (
    Destination,
    destination,
    find_runtime,
    handoff_for,
    pool_notes,
)
from trainshed.jobs import Gang, handoff
from trainshed.operator import info
from trainshed.server.identity import User
from trainshed.server.policy import ServerPolicy
from trainshed.translate.setup import SETUP_KINDS

RUNTIMES = (kinds.CLUSTER_TRAINING_RUNTIME, kinds.TRAINING_RUNTIME)
REFERENCES = (*SETUP_KINDS, *RUNTIMES, kinds.WORKLOAD_PRIORITY_CLASS, kinds.PRIORITY_CLASS)
"""What a job is checked against."""

_NO_CHECKPOINTS = (
    "this cluster has no checkpoint volume, so TRAINSHED_CHECKPOINT_DIR is not set; "
    "to resume after a preemption, the job must save to storage of its own"
)


class ClusterPolicy(ServerPolicy):
    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__(rehearsal)
        self._rehearsal, self._hidden = rehearsal, rehearsal.hidden

    def admit(self, user: User, kind: Kind, new: Json, old: Json | None) -> tuple[Json, list[str]]:
        """Only a new job is given an owner, and only about a job is there anything to note."""
        owned, notes = super().admit(user, kind, new, old)
        if kind not in JOB_KINDS:
            return new, []
        if old:
            return new, notes
        return (_queued(owned, self._queue_for(owned)) if kind is BATCH_JOB else owned), notes

    def _queue_for(self, job: Json) -> str:
        if self._hidden.intersection(REFERENCES):
            return labels_of(job).get(keys.POOL, teams.DEFAULT_QUEUE)
        return destination(self._store, jobs.describe(with_metadata(job, uid="new"), None)).queue

    def _check_new_job(self, user: User, job: Json) -> list[str]:
        notes = [_NO_CHECKPOINTS] if info.lacks_checkpoints(self._store) else []
        if hidden := self._hidden.intersection(REFERENCES):
            notes.append(f"{may_not_list(hidden)}, so whether the job can ever start was not checked")
        if (named := jobs.runtime_key(job)) and named[0] in hidden:
            return notes
        runtime = find_runtime(self._store, job)
        gang = jobs.describe(with_metadata(job, uid="new"), runtime)
        if not hidden:
            self._check_queue(user, gang)
            notes += pool_notes(self._store, gang)
            self._check_size(gang, runtime)
        target = Destination(gang.queue, None) if hidden else destination(self._store, gang)
        return [*handoff.notes(gang, handoff_for(self._store, gang, runtime, target)), *notes]

    def _check_queue(self, user: User, gang: Gang) -> None:
        """The default queue's LocalQueue is the operator's to make, and most users may not."""
        if teams.lacks_default_queue(self._store, gang.queue, namespace := namespace_of(gang.job)):
            self._rehearsal.load(kinds.LOCAL_QUEUE, [teams.local_queue(gang.queue, namespace)])
        super()._check_queue(user, gang)

    def _check_edited_job(self, user: User, job: Json, old: Json) -> list[str]:
        return [] if self._hidden.intersection(REFERENCES) else super()._check_edited_job(user, job, old)

    def _check_pool(self, pool: Json) -> None:
        """The operator reports what the user cannot see."""
        if not self._hidden.intersection(SETUP_KINDS):
            super()._check_pool(pool)

    def _provide(self, kind: Kind, old: Json | None, new: Json) -> None:
        """Only imagined: these are the operator's to write."""
        self._rehearsal.load(kind, [new])


def may_not_list(some: Collection[Kind]) -> str:
    return f"you may not list {', '.join(sorted(kind.plural for kind in some))}"


def _queued(job: Json, queue: str) -> Json:
    """Kubernetes itself would start any other Job at once, outside every queue."""
    labels = {keys.QUEUE_NAME: queue, **labels_of(job)}
    return with_metadata(job, labels=labels) | {"spec": job["spec"] | {"suspend": True}}
