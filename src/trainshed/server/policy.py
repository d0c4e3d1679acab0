"""The checks on a write that need more than the one document: owners, references, and what could never run."""

from collections.abc import Callable

from trainshed import jobs
from trainshed.api import keys, references
from trainshed.api.errors import Cause, Forbidden, Invalid
from trainshed.api.kinds import (
    CLUSTER_QUEUE,
    CLUSTER_TRAINING_RUNTIME,
    COHORT,
    JOB_KINDS,
    LOCAL_QUEUE,
    NAMESPACE,
    NODE,
    POD,
    RESOURCE_POOL,
    TRAINING_RUNTIME,
    VOLUME_CLAIM,
    WORKLOAD,
    Kind,
)
from trainshed.api.objects import (
    Json,
    annotations_of,
    labels_of,
    name_of,
    namespace_of,
    with_annotations,
    with_metadata,
)
from trainshed.cluster.store import Store
from trainshed.controllers import teams
from trainshed.controllers.feasibility import Feasibility
from trainshed.controllers.pools import writes
from trainshed.controllers.workloads import (
    destination,
    find,
    find_runtime,
    gang_of,
    lined_up,
    new_workload,
    pool_notes,
    wishes,
    workload_of,
)
from trainshed.jobs import Gang
from trainshed.jobs.defaults import with_defaults
from trainshed.node import support
from trainshed.server import pools
from trainshed.server.access import Access
from trainshed.server.backlog import Backlog
from trainshed.server.identity import User
from trainshed.server.seed import BUILT_IN_NAMESPACES
from trainshed.translate import status

_QUEUE_FIELD = f"metadata.labels[{keys.QUEUE_NAME}]"
_NOT_MADE_BY_HAND = {
    POD: "a Pod is not run by itself here, outside any queue; submit it as a batch/v1 Job",
    NODE: "this server has one node, the machine that it runs on",
}


class ServerPolicy:
    def __init__(self, store: Store, is_admin: Callable[[str], bool] = lambda _: True) -> None:
        self._store, self._access = store, Access(store, is_admin)
        self._feasibility, self._backlog = Feasibility(store), Backlog(store)
        self._provided_for: object = None

    def authorize(self, user: User, verb: str, kind: Kind, obj: Json | None, subresource: str = "") -> None:
        if (verb == "create" and kind in _NOT_MADE_BY_HAND) or (verb == "delete" and kind is NODE):
            raise Forbidden(_NOT_MADE_BY_HAND[kind])
        self._access.authorize(user, verb, kind, obj, subresource)

    def visible(self, user: User, kind: Kind, obj: Json) -> Json | None:
        return self._access.visible(user, kind, obj)

    def admit(self, user: User, kind: Kind, new: Json, old: Json | None) -> tuple[Json, list[str]]:
        new = _with_owner(user, new, old)
        self._access.check_write(user, kind, new, old)
        notes: list[str] = []
        if kind in JOB_KINDS:
            notes = self._check_edited_job(user, new, old) if old else self._check_new_job(user, new)
        elif kind in (TRAINING_RUNTIME, CLUSTER_TRAINING_RUNTIME):
            jobs.check_runtime(new)
            notes = support.notes(new)
        elif kind is VOLUME_CLAIM:
            notes = support.notes(new)
        elif kind is CLUSTER_QUEUE:
            teams.check_guarantee(self._store, new)
        elif kind is RESOURCE_POOL:
            self._check_pool(new)
            notes = pools.embedded_notes(new)
        elif kind is COHORT:
            references.check_cohort_tree(new, lambda name: self._store.get(COHORT, name))
        elif kind in (WORKLOAD, POD, NODE):
            _check_bookkeeping(new, old or {}, but=(keys.POOL,) if kind is NODE else ())
        return new, notes

    def admit_delete(self, user: User, kind: Kind, obj: Json) -> None:
        if kind is NAMESPACE and name_of(obj) in BUILT_IN_NAMESPACES:
            raise Forbidden(f'the namespace "{name_of(obj)}" is the server\'s own, and cannot be deleted')

    def _check_new_job(self, user: User, job: Json) -> list[str]:
        self._backlog.check_room()
        runtime = find_runtime(self._store, job)
        gang = jobs.describe(with_metadata(job, uid="new"), runtime)
        self._check_queue(user, gang)
        specs = _pod_specs(with_defaults(gang, destination(self._store, gang).setting("taskDefaults")))
        if causes := support.refusals(specs):
            raise Invalid(job["kind"], name_of(job), causes)
        self._check_size(gang, runtime)
        return [*gang.notes, *pool_notes(self._store, gang), *support.notes(job), *support.review(specs)]

    def _check_size(self, gang: Gang, runtime: Json | None) -> None:
        if hopeless := self._feasibility.check(new_workload(self._store, gang, runtime)):
            raise _invalid(gang.job, "spec.trainer" if "trainer" in gang.job["spec"] else "spec", hopeless)

    def _check_edited_job(self, user: User, job: Json, old: Json) -> list[str]:
        workload = workload_of(self._store, old)
        if workload is None:
            return []
        before, gang = (gang_of(version, workload) for version in (old, job))
        if wishes(gang) == wishes(before):
            return []
        if status.admission_of(workload):
            message = "queue, pool and priority can change only while the job waits"
            raise _invalid(job, "metadata.labels", message)
        self._check_queue(user, gang)
        if hopeless := self._feasibility.check(lined_up(self._store, workload, gang)):
            raise _invalid(job, "metadata.labels", hopeless)
        return pool_notes(self._store, gang)

    def _check_pool(self, pool: Json) -> None:
        pools.check(self._store, pool)

    def _provide_pools(self) -> None:
        """A pool's queues are made a moment after it, which is too late for a job that is applied with it."""

        def facts() -> list[list[Json]]:
            return [self._store.all(kind) for kind in (RESOURCE_POOL, NAMESPACE, CLUSTER_QUEUE)]

        if self._store.all(RESOURCE_POOL) and facts() != self._provided_for:
            for kind, old, new in writes(self._store):
                if new:
                    self._provide(kind, old, new)
            self._provided_for = facts()

    def _provide(self, kind: Kind, old: Json | None, new: Json) -> None:
        (self._store.replace if old else self._store.insert)(kind, new)

    def _check_queue(self, user: User, gang: Gang) -> None:
        job, store = gang.job, self._store
        self._provide_pools()
        queue = destination(store, gang).queue
        if teams.lacks_default_queue(store, queue, namespace_of(job)):
            store.insert(LOCAL_QUEUE, teams.local_queue(queue, namespace_of(job)))
        fix = f"make it with `trainshed queue create {queue} --gpus N`"
        local = find(store, job, _QUEUE_FIELD, LOCAL_QUEUE, queue, fix)
        if not store.get(CLUSTER_QUEUE, behind := local["spec"]["clusterQueue"]):
            message = f'queue "{queue}" leads to ClusterQueue "{behind}", which does not exist; apply that first'
            raise _invalid(job, _QUEUE_FIELD, message)


def _with_owner(user: User, new: Json, old: Json | None) -> Json:
    owner = annotations_of(old).get(keys.OWNER, user.name) if old else user.name
    if old and annotations_of(new).get(keys.OWNER, owner) != owner:
        raise _invalid(new, f"metadata.annotations[{keys.OWNER}]", f"is {owner}, and never changes")
    return with_annotations(new, {keys.OWNER: owner})


def _check_bookkeeping(new: Json, old: Json, but: tuple[str, ...]) -> None:
    """The controllers and the node trust what they wrote on these objects."""
    for field, read in (("labels", labels_of), ("annotations", annotations_of)):
        before, after = read(old), read(new)
        for key in sorted(before.keys() | after.keys()):
            if key.startswith("trainshed.dev/") and key not in (keys.OWNER, *but) and before.get(key) != after.get(key):
                raise _invalid(new, f"metadata.{field}[{key}]", "is the server's to write; leave it as it is")


def _pod_specs(gang: Gang) -> dict[str, Json]:
    """One pod of each role as it would run here, by the path of its template's spec."""
    fields = {role.name: f"{role.template_field}.spec" for role in gang.roles}
    sample = jobs.Launch(0, dict.fromkeys(fields, 1), ports=lambda _, usual: usual)
    return {fields[labels_of(pod)[keys.ROLE]]: pod["spec"] for pod in jobs.pods(gang, sample)}


def _invalid(obj: Json, field: str, message: str) -> Invalid:
    return Invalid(obj["kind"], name_of(obj), [Cause(field, message)])
