"""Who may do and see what. Whatever shows or changes anything on a user's behalf asks here."""

from collections.abc import Callable, Iterator

from trainshed import jobs
from trainshed.api import keys, kinds, submission
from trainshed.api.errors import Forbidden
from trainshed.api.kinds import BY_NAME, JOB_KINDS, Kind
from trainshed.api.objects import Json, annotations_of, dig, labels_of, name_of, namespace_of, owner_of, with_metadata
from trainshed.cluster.interface import Cluster, Key
from trainshed.controllers import teams
from trainshed.controllers.intake import final_condition
from trainshed.controllers.workloads import destination, find_runtime, runtime_in, workload_of
from trainshed.jobs import Gang
from trainshed.server import grants, outlines
from trainshed.server.identity import User

SYSTEM_NAMESPACES = ("kubeflow-system", submission.PROFILES)

_COMPANIONS = (kinds.SECRET, kinds.CONFIG_MAP, kinds.VOLUME_CLAIM)
_WRITTEN_BY_USERS = (*JOB_KINDS, *_COMPANIONS, kinds.SERVICE, kinds.TRAINING_RUNTIME)
_OUTLINED = (*JOB_KINDS, kinds.WORKLOAD, kinds.POD, kinds.SERVICE, kinds.VOLUME_CLAIM, kinds.RESOURCE_POOL)
_BOOKKEEPING = frozenset(
    {keys.OWNER, keys.JOB_NAME, keys.JOB_UID, keys.ROLE, keys.ATTEMPT, keys.RANK, keys.SLOT}
    | {keys.DEVICES, keys.NOTICE, keys.STOP, keys.HANDOFF}
)


def controls(user: User, obj: Json) -> bool:
    """Whether the user may change a job, and read its logs, commands, variables and progress."""
    return user.admin or owner_of(obj) == user.name


def shown_job(user: User, job: Json) -> Json:
    """A row or a detail from `views`, as this user may see it."""
    return job if user.admin or job["owner"] == user.name else outlines.of_job(job)


def require_admin(user: User, action: str) -> None:
    if not user.admin:
        raise Forbidden(f"only an administrator may {action}")


class Access:
    def __init__(self, cluster: Cluster, is_admin: Callable[[str], bool]) -> None:
        self._cluster, self._is_admin = cluster, is_admin

    def authorize(self, user: User, verb: str, kind: Kind, obj: Json | None, subresource: str = "") -> None:
        """See `registry.Policy`. This comes before a patch is applied, so no patch can probe what is hidden."""
        if verb in ("get", "list", "watch"):
            if obj and subresource == "log" and not controls(user, obj):
                raise _anothers(obj, "read its log")
        elif subresource or kind not in _WRITTEN_BY_USERS:
            require_admin(user, f"{verb} {kind.plural}/{subresource}".rstrip("/"))
        elif obj and not controls(user, obj):
            raise _anothers(obj, "change it")
        elif obj and verb == "update" and _is_secret_from(user, obj):
            raise Forbidden(f'Secret "{name_of(obj)}" is {owner_of(obj)}\'s; an administrator may only delete it')

    def visible(self, user: User, kind: Kind, obj: Json) -> Json | None:
        if _is_secret_from(user, obj):
            return None
        if owner_of(obj) == user.name:
            return obj
        if kind is kinds.TRAINING_RUNTIME and not self._is_admin(owner_of(obj)):
            # Kubeflow's SDK would choose it over the cluster's runtime of that name.
            if self._cluster.get(kinds.CLUSTER_TRAINING_RUNTIME, name_of(obj)):
                return None
            return obj if user.admin else outlines.of_object(obj)
        if user.admin:
            return obj
        if kind is kinds.EVENT or (kind is kinds.CONFIG_MAP and not self._is_admin(owner_of(obj))):
            return None
        return outlines.of_object(obj) if kind in _OUTLINED else obj

    def check_write(self, user: User, kind: Kind, new: Json, old: Json | None) -> None:
        """Raises Forbidden if the document, which has its owner, reaches for what the user may not have."""
        if kind in JOB_KINDS and not old:
            self._check_runtime_owner(new)
        if user.admin:
            return
        if namespace_of(new) in SYSTEM_NAMESPACES:
            raise Forbidden(f'the namespace "{namespace_of(new)}" is the server\'s own; use "default"')
        self._check_references(user, new, old or {})
        if kind in JOB_KINDS:
            self._check_job(user, new, old)
        elif kind is kinds.TRAINING_RUNTIME:
            self._check_runtime(user, new)
        elif kind is kinds.SECRET and name_of(new).startswith(submission.secret_name("")):
            raise Forbidden(f'Secrets named "{submission.secret_name("...")}" are the server\'s; choose another name')
        elif kind in _COMPANIONS and not old:
            self._check_unpromised(user, Key.of(kind, new))

    def _check_runtime_owner(self, job: Json) -> None:
        """A runtime holds commands, which would run as whoever names it. That goes for administrators too."""
        named = jobs.runtime_key(job)
        if named and named[0] is kinds.TRAINING_RUNTIME and (runtime := self._cluster.get(*named, namespace_of(job))):
            author = owner_of(runtime)
            if author != owner_of(job) and not self._is_admin(author):
                raise Forbidden(
                    f'TrainingRuntime "{named[1]}" is {author}\'s, and its commands would run as you; '
                    "use your own, or an administrator's"
                )

    def _check_references(self, user: User, new: Json, old: Json) -> None:
        for reference in _added("ownerReferences", new, old):
            target = self._cluster.owner(new, reference)
            if target is None or owner_of(target) != user.name:
                raise Forbidden(f'ownerReferences names {reference["kind"]} "{reference["name"]}", which is not yours')
        if _added("finalizers", new, old):
            require_admin(user, "add a finalizer, which would keep the object from being deleted")

    def _check_job(self, user: User, job: Json, old: Json | None) -> None:
        gang, before = self._gang(job, old), old and self._gang(old, old)
        # An owner whose grant was withdrawn can still cancel or hold the job.
        if not before or _claims(gang) != _claims(before):
            self._check_grants(user, gang)
        for role in gang.roles:
            if ours := _BOOKKEEPING & {*labels_of(role.template), *annotations_of(role.template)}:
                raise Forbidden(f"{role.template_field}.metadata sets {min(ours)}, which is the server's; remove it")
        for key in () if old else _companions(gang):
            found = self._cluster.get(key.kind, key.name, key.namespace)
            if found and owner_of(found) != user.name:
                raise Forbidden(
                    f'the job needs a {key.kind.name} "{key.name}", and {owner_of(found)} has one; rename the job'
                )

    def _check_grants(self, user: User, gang: Gang) -> None:
        """What is missing is left for the other checks to name."""
        get, target = self._cluster.get, destination(self._cluster, gang)
        local = get(kinds.LOCAL_QUEUE, target.queue, namespace_of(gang.job))
        implied = target.queue if target.queue == teams.DEFAULT_QUEUE or target.scheduler else ""
        queue = get(kinds.CLUSTER_QUEUE, local["spec"]["clusterQueue"] if local else implied)
        lender = queue and get(kinds.RESOURCE_POOL, name_of(queue))  # A job may name one pool, and another's queue.
        for place in filter(None, (queue, target.pool, lender)):
            grants.check_place(user, place)
        if priority := get(kinds.WORKLOAD_PRIORITY_CLASS, gang.priority_class or ""):
            grants.check_priority(user, priority, queue)
        if priority := get(kinds.PRIORITY_CLASS, gang.pod_priority_class or ""):
            grants.check_priority(user, priority, None)

    def _check_runtime(self, user: User, runtime: Json) -> None:
        if self._cluster.get(kinds.CLUSTER_TRAINING_RUNTIME, name_of(runtime)):
            raise Forbidden(f'"{name_of(runtime)}" is the name of a ClusterTrainingRuntime; choose another')
        # It could be edited between the check of a job and the moment when the job takes its copy.
        for job in dig(runtime, "spec", "template", "spec", "replicatedJobs", default=()):
            named = dig(job, "template", "spec", "template", "spec", "priorityClassName", default="")
            if priority := self._cluster.get(kinds.PRIORITY_CLASS, named):
                grants.check_priority(user, priority, None)

    def _check_unpromised(self, user: User, key: Key) -> None:
        """A job's companions are made when it starts, and are named after it."""
        for kind in JOB_KINDS:
            for job in self._cluster.at_hand(kind, key.namespace):
                may_need_it = name_of(job) in key.name and owner_of(job) != user.name and not final_condition(job)
                if may_need_it and key in _companions(self._gang(job, job)):
                    raise Forbidden(f"{owner_of(job)}'s job {name_of(job)} needs that name; choose another")

    def _gang(self, job: Json, stored: Json | None) -> Gang:
        workload = workload_of(self._cluster, stored) if stored else None
        runtime = runtime_in(workload) if workload else find_runtime(self._cluster, job)
        return jobs.describe(with_metadata(job, uid="new"), runtime)


def _is_secret_from(user: User, obj: Json) -> bool:
    return obj["kind"] == kinds.SECRET.name and owner_of(obj) != user.name and bool(owner_of(obj) or not user.admin)


def _anothers(obj: Json, action: str) -> Forbidden:
    owner = owner_of(obj)
    return Forbidden(f'{obj["kind"]} "{name_of(obj)}" is {owner}\'s; only {owner} or an administrator may {action}')


def _added(field: str, new: Json, old: Json) -> list[Json]:
    return [e for e in dig(new, "metadata", field, default=()) if e not in dig(old, "metadata", field, default=())]


def _claims(gang: Gang) -> tuple[str | None, ...]:
    return *map(labels_of(gang.job).get, (keys.QUEUE_NAME, keys.POOL)), gang.priority_class, gang.pod_priority_class


def _companions(gang: Gang) -> Iterator[Key]:
    launch = jobs.Launch(0, {role.name: 1 for role in gang.roles}, lambda _, usual: usual)
    for companion in jobs.companions(gang, launch):
        if (kind := BY_NAME[companion["kind"]]) in _COMPANIONS:
            yield Key.of(kind, companion)
