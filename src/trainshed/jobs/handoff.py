"""Leaving the choice of nodes to a site's own gang scheduler: the group objects and pod marks that each one reads.

A group is one stage of one attempt. Pods that wait for others do not exist yet, so a group that counted them would
never be complete; and the pods of an earlier attempt, kept for their logs, must not count towards a later one.
"""

import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import msgspec

from trainshed.api import keys, pods, quantity
from trainshed.api.kinds import Kind
from trainshed.api.objects import Json, annotations_of, dig, labels_of, name_of, with_annotations, with_metadata
from trainshed.jobs.gang import Gang, Role
from trainshed.jobs.roster import job_namespace
from trainshed.jobs.yunikorn import DEFAULT_TIMEOUT, GROUP, GROUPS, PARAMETERS, QUEUE, STYLE, TIMEOUT

POD_GROUPS = {
    "coscheduling": Kind("PodGroup", "podgroups", "scheduling.x-k8s.io", ("v1alpha1",)),
    "volcano": Kind("PodGroup", "podgroups", "scheduling.volcano.sh", ("v1beta1",)),
}

_VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"
_COSCHEDULING_TIMEOUT = 60
_PLACEHOLDER_FIELDS = ("nodeSelector", "tolerations", "affinity", "topologySpreadConstraints")
_UNTRUE_NOTES = ("podGroupPolicy", "YuniKorn's queue")


class Handoff(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    scheduler: Literal["coscheduling", "volcano", "yunikorn"]
    scheduler_name: str | None = None
    """As it is installed. By default the pods' own, or else the usual one."""
    queue: str | None = None
    """The other scheduler's."""
    timeout: int | None = None
    """Seconds for which it may hold a part of the gang."""
    network_topology: Json | None = None


def choose(gang: Gang, runtime: Json | None, override: Handoff | None = None) -> Handoff | None:
    """Who is to place the gang, if not we. An administrator's `override` wins over what the job asks for."""
    if override:
        return override
    policy = dig(runtime or {}, "spec", "podGroupPolicy", default={})
    if (settings := policy.get("coscheduling")) is not None:
        return Handoff("coscheduling", timeout=settings.get("scheduleTimeoutSeconds"))
    if (settings := policy.get("volcano")) is not None:
        holders = (gang.job, *(role.template for role in gang.roles), dig(runtime, "spec", "template"))
        queue = next(filter(None, (annotations_of(holder).get(_VOLCANO_QUEUE) for holder in holders)), None)
        return Handoff("volcano", queue=queue, network_topology=settings.get("networkTopology"))
    if any(role.template["spec"].get("schedulerName") == "yunikorn" for role in gang.roles):
        return Handoff("yunikorn", timeout=gang.start_timeout)
    return None


def handoff_of(workload: Json) -> Handoff | None:
    return msgspec.json.decode(annotations_of(workload).get(keys.HANDOFF, "null"), type=Handoff | None)


def with_handoff(obj: Json, handoff: Handoff | None) -> Json:
    return with_annotations(obj, {keys.HANDOFF: msgspec.json.encode(handoff).decode()}) if handoff else obj


def notes(gang: Gang, handoff: Handoff | None) -> list[str]:
    """The gang's notes, without those about settings that the other scheduler does honour."""
    return [note for note in gang.notes if not (handoff and any(words in note for words in _UNTRUE_NOTES))]


@dataclass(frozen=True)
class _Stage:
    name: str
    """Valid as an object's name and as a label's value."""
    roles: tuple[Role, ...]


class Groups:
    """One attempt of a gang, as the other scheduler is to see it."""

    def __init__(self, handoff: Handoff, gang: Gang, attempt: int) -> None:
        self._handoff, self._gang = handoff, gang
        self.kind = POD_GROUPS.get(handoff.scheduler)
        together: dict[frozenset[object], list[Role]] = {}
        for role in gang.roles:
            together.setdefault(frozenset(role.after), []).append(role)
        # YuniKorn's application ids are shared by all namespaces, so the name alone would not do.
        digest = hashlib.sha256(gang.job["metadata"].get("uid", "").encode()).hexdigest()[:10]
        stem = f"{name_of(gang.job)[:40].rstrip('-')}-{digest}-{attempt}"
        self._stages = [
            _Stage(f"{stem}-{number}" if number else stem, tuple(roles))
            for number, roles in enumerate(together.values())
        ]
        self.names = [stage.name for stage in self._stages]
        self._stage_of = {role.name: stage for stage in self._stages for role in stage.roles}

    def objects(self, planned: list[Json]) -> list[Json]:
        """The PodGroups that must exist before these pods do."""
        wanted = {self._stage_of[labels_of(pod)[keys.ROLE]].name for pod in planned}
        return [self._pod_group(self.kind, stage) for stage in self._stages if self.kind and stage.name in wanted]

    def mark(self, pod: Json) -> Json:
        handoff, role = self._handoff, labels_of(pod)[keys.ROLE]
        stage, labels, annotations = self._stage_of[role], dict[str, str](), dict[str, str]()
        if handoff.scheduler == "coscheduling":
            labels["scheduling.x-k8s.io/pod-group"] = stage.name
        elif handoff.scheduler == "volcano":
            annotations = {"scheduling.k8s.io/group-name": stage.name, "volcano.sh/task-spec": role}
        else:
            labels = {"yunikorn.apache.org/app-id": stage.name} | ({QUEUE: handoff.queue} if handoff.queue else {})
            annotations = {
                GROUP: role,
                GROUPS: msgspec.json.encode([_task_group(member) for member in stage.roles]).decode(),
                # Under the Soft style, its pods would start one by one after the timeout.
                PARAMETERS: f"{TIMEOUT}={handoff.timeout or DEFAULT_TIMEOUT} {STYLE}=Hard",
            }
        pod = with_annotations(with_metadata(pod, labels={**labels_of(pod), **labels}), annotations)
        named = self._scheduler_name()
        return with_handoff(pod | {"spec": pod["spec"] | ({"schedulerName": named} if named else {})}, handoff)

    def _scheduler_name(self) -> str | None:
        """One for the whole gang. Coscheduling has no usual one: it is often built into the default scheduler."""
        scheduler = self._handoff.scheduler
        written = (role.template["spec"].get("schedulerName") for role in self._gang.roles)
        own = next((name for name in written if name not in (None, "default-scheduler")), None)
        usual = {"coscheduling": own, "volcano": own or "volcano", "yunikorn": "yunikorn"}[scheduler]
        return self._handoff.scheduler_name or usual

    def _pod_group(self, kind: Kind, stage: _Stage) -> Json:
        handoff, job, total = self._handoff, self._gang.job, Counter[str]()
        for role in stage.roles:
            total.update({name: each * role.min_count for name, each in pods.requests(role.template["spec"]).items()})
        spec: Json = {"minMember": sum(role.min_count for role in stage.roles), "minResources": _rendered(total)}
        if handoff.scheduler == "coscheduling":
            spec["scheduleTimeoutSeconds"] = _COSCHEDULING_TIMEOUT if handoff.timeout is None else handoff.timeout
        else:
            optional = {"priorityClassName": self._gang.pod_priority_class, "networkTopology": handoff.network_topology}
            spec |= {"minTaskMember": {role.name: role.min_count for role in stage.roles}}
            spec |= {"queue": handoff.queue or "default"} | {key: value for key, value in optional.items() if value}
        metadata = {"name": stage.name, "namespace": job_namespace(job), "labels": {keys.JOB_NAME: name_of(job)}}
        return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata, "spec": spec}


def _task_group(role: Role) -> Json:
    """Its placeholders must fit wherever the real pods do, and nowhere else."""
    spec = role.template["spec"]
    group = {"name": role.name, "minMember": role.min_count, "minResource": _rendered(pods.requests(spec))}
    return group | {field: spec[field] for field in _PLACEHOLDER_FIELDS if spec.get(field)}


def _rendered(amounts: dict[str, int]) -> dict[str, str]:
    return {resource: quantity.render(amount, resource) for resource, amount in amounts.items()}
