"""A pool's task defaults, laid under what a job says itself."""

import math
from dataclasses import replace

from trainshed.api import duration, keys, kinds, patches
from trainshed.api.objects import Json, annotations_of, dig
from trainshed.jobs.containers import edit_containers, with_container
from trainshed.jobs.gang import Gang
from trainshed.jobs.policies.training import NODE

_GRACE = "terminationGracePeriodSeconds"
_SHARED_MEMORY = {"name": "trainshed-shared-memory", "mountPath": "/dev/shm"}


def with_defaults(gang: Gang, defaults: Json | None) -> Gang:
    """The job and its runtime win, but for the runtime's image: every runtime has one, and the pool knows better."""
    if not defaults:
        return gang
    roles = [replace(r, template=r.template | {"spec": _pod_spec(r.template["spec"], defaults)}) for r in gang.roles]
    job, grace = gang.job, gang.grace
    if "image" in defaults and job["kind"] == kinds.TRAIN_JOB.name and not dig(job, "spec", "trainer", "image"):
        roles[0] = with_container(roles[0], NODE, lambda container: container | {"image": defaults["image"]})
    has_grace = keys.GRACE in annotations_of(job) or any(_GRACE in role.template["spec"] for role in roles)
    if "grace" in defaults and not has_grace:
        grace = math.ceil(duration.parse(defaults["grace"]))
    return replace(gang, roles=tuple(roles), grace=grace)


def _pod_spec(spec: Json, defaults: Json) -> Json:
    volumes, mounts = list(defaults.get("volumes", ())), list(defaults.get("volumeMounts", ()))
    if "sharedMemory" in defaults:
        source = {"medium": "Memory", "sizeLimit": defaults["sharedMemory"]}
        volumes.append({"name": _SHARED_MEMORY["name"], "emptyDir": source})
        mounts.append(_SHARED_MEMORY)

    def edit(container: Json) -> Json:
        usual = _only(defaults, "image", "imagePullPolicy", "workingDir", "securityContext")
        container = patches.merge(usual, container) if usual else container
        return _under(_under(container, "env", defaults.get("env")), "volumeMounts", mounts, "mountPath")

    spec = _only(defaults, "hostNetwork") | edit_containers(spec, edit)
    return _under(_under(spec, "volumes", volumes), "imagePullSecrets", defaults.get("imagePullSecrets"))


def _only(defaults: Json, *fields: str) -> Json:
    return {field: defaults[field] for field in fields if field in defaults}


def _under(owner: Json, field: str, defaults: list[Json] | None, key: str = "name") -> Json:
    """The defaults go first, so that the job's own variables can refer to them."""
    own = owner.get(field) or []
    missing = [item for item in defaults or () if item[key] not in {entry[key] for entry in own}]
    return owner | {field: [*missing, *own]} if missing else owner
