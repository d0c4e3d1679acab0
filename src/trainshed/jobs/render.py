"""The objects that one attempt of a gang consists of."""

import hashlib

from trainshed.api import keys
from trainshed.api.objects import Json, annotations_of, labels_of
from trainshed.jobs.containers import with_env
from trainshed.jobs.gang import Gang
from trainshed.jobs.loopback import Localizer
from trainshed.jobs.roster import Launch, Member, Roster


def pods(gang: Gang, launch: Launch) -> list[Json]:
    """Every pod of the attempt, of all stages, in the order of ranks. They share parts, so none may be changed."""
    roster = Roster(gang, launch)
    specs = {role.name: role.template["spec"] for role in gang.roles}
    if roster.is_local:
        localizer = Localizer(roster)
        specs = {name: localizer.spec(spec) for name, spec in specs.items()}
    # The uid keeps these names apart from those of a deleted job of the same name, whose pods may linger.
    digest = hashlib.sha256(gang.job["metadata"].get("uid", "").encode()).hexdigest()[:5]
    return [_pod(roster, m, f"{m.hostname}-{digest}-{launch.attempt}", specs[m.role.name]) for m in roster.members]


def companions(gang: Gang, launch: Launch) -> list[Json]:
    """What must exist before the pods. Claims and `immutable` Secrets are to be created once, and never updated."""
    roster = Roster(gang, launch)
    return gang.dialect.companions(roster) + gang.policy.companions(roster)


def _pod(roster: Roster, member: Member, name: str, spec: Json) -> Json:
    gang, attempt, template = roster.gang, roster.launch.attempt, member.role.template
    marks = gang.dialect.marks(member, attempt)
    spec = with_env(gang.policy.equip(spec, member, roster), {"TRAINSHED_ATTEMPT": attempt, **marks.env})
    # A rank that restarted alone would find the others in the middle of a step.
    spec |= {"hostname": member.hostname, "restartPolicy": "Never", "terminationGracePeriodSeconds": gang.grace}
    if gang.dialect.subdomain:
        spec["subdomain"] = gang.dialect.subdomain
    ours = {keys.ROLE: member.role.name, keys.ATTEMPT: str(attempt), keys.RANK: str(member.rank)}
    metadata = {
        "name": name,
        "namespace": roster.namespace,
        "labels": {**labels_of(template), **marks.labels, **roster.labels, **ours},
        "annotations": {**annotations_of(template), **marks.annotations, keys.SLOT: str(member.slot)},
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
