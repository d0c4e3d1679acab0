"""Creates an attempt's pods, and before them what they need."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from trainshed import jobs
from trainshed.api import keys
from trainshed.api.errors import AlreadyExists, BadRequest, Conflict, Forbidden, Invalid, NotFound
from trainshed.api.kinds import BY_NAME, CONFIG_MAP, SERVICE, Kind
from trainshed.api.objects import (
    Json,
    annotations_of,
    dig,
    labels_of,
    name_of,
    namespace_of,
    reference_to,
    uid_of,
    with_annotations,
    with_metadata,
)
from trainshed.api.placement import Placement
from trainshed.api.record import Attempt
from trainshed.cluster.interface import Cluster, Key
from trainshed.controllers.site import Site
from trainshed.controllers.workloads import flavored
from trainshed.jobs import Gang, KeyPair, Launch, Role
from trainshed.jobs.handoff import Groups, handoff_of

AT_ONCE = 16
"""Pods of one gang whose creation is under way."""


class Refused(Exception):
    """The cluster will not have one of the attempt's objects, and asking again at once would not change that."""


class Launcher:
    def __init__(self, cluster: Cluster, site: Site) -> None:
        self._cluster, self._site = cluster, site

    def launch(self, workload: Json, attempt: Attempt) -> Launch:
        assignments = dig(workload, "status", "admission", "podSetAssignments", default=())
        counts = {entry["name"]: entry["count"] for entry in (*workload["spec"]["podSets"], *assignments)}
        return Launch(attempt.number, counts, self._site.ports(attempt.ports), _ssh_keys)

    async def provide_companions(self, gang: Gang, workload: Json, attempt: Attempt) -> None:
        launch = self.launch(workload, attempt)
        for companion in jobs.companions(gang, launch):
            owners = () if keys.RETAIN in annotations_of(companion) else (gang.job,)
            # Where pods share one network, no name is looked up in a Service.
            if not await self._create(_owned(companion, workload, *owners)) and launch.ports is None:
                await self._check_namesake(companion, gang.job)

    async def form_groups(self, gang: Gang, workload: Json, attempt: Attempt, due: list[Json]) -> list[Json]:
        """The pods as they are to be created: if another scheduler places them, as members of groups that now exist."""
        if (groups := self._groups(gang, workload, attempt)) is None:
            return due
        for group in groups.objects(due):
            try:
                await self._create(_owned(group, workload, gang.job), groups.kind)
            except NotFound as error:
                fix = "install its scheduler, or take the podGroupPolicy off the runtime"
                raise Refused(f"the cluster has no PodGroups of {group['apiVersion']}; {fix}") from error
        return [groups.mark(pod) for pod in due]

    async def dissolve_groups(self, gang: Gang, workload: Json, attempt: Attempt) -> None:
        """Volcano keeps room in its queue for a group whose pods have yet to run."""
        groups = self._groups(gang, workload, attempt)
        if groups and groups.kind:
            for name in groups.names:
                if found := await self._cluster.fetch(Key(groups.kind, namespace_of(workload), name)):
                    await self._cluster.delete(groups.kind, found)

    def _groups(self, gang: Gang, workload: Json, attempt: Attempt) -> Groups | None:
        def steered(role: Role) -> Role:
            spec = role.template["spec"] | flavored(self._cluster, role.template["spec"], workload, role.name)
            return replace(role, template=role.template | {"spec": spec})

        if (handoff := handoff_of(workload)) is None:
            return None
        return Groups(handoff, replace(gang, roles=tuple(map(steered, gang.roles))), attempt.number)

    async def create_pods(self, job: Json, workload: Json, placement: Placement, due: list[Json]) -> None:
        def bound(pod: Json) -> Json:
            # The Workload owns the pods too, so that deleting the job leaves it to us to stop them.
            return self._site.bind(_owned(pod, workload, job, workload), placement.of(pod))

        # One goes ahead, since a refusal is most often for all of them.
        await self._create(bound(due[0]))
        for start in range(1, len(due), AT_ONCE):
            creations = (self._create(bound(pod)) for pod in due[start : start + AT_ONCE])
            # All must have returned before a failure is acted on, or a pod could appear after its attempt's end.
            for result in await asyncio.gather(*creations, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result

    async def _create(self, obj: Json, kind: Kind | None = None) -> bool:
        """Whether it is new. A pod's name is its attempt's alone, so one that exists is ours from an earlier try."""
        try:
            with suppress(AlreadyExists):
                await self._cluster.create(kind or BY_NAME[obj["kind"]], obj)
                return True
        except (BadRequest, Forbidden, Invalid) as error:
            raise Refused(f"the cluster refused {obj['kind']} {name_of(obj)}: {error}") from error
        return False

    async def _check_namesake(self, companion: Json, job: Json) -> None:
        """A Service selects one job's pods and a hostfile lists them, so another job's would not do."""
        kind = BY_NAME[companion["kind"]]
        if kind not in (SERVICE, CONFIG_MAP):
            return
        found = await self._cluster.fetch(Key.of(kind, companion))
        if found and labels_of(found).get(keys.JOB_UID) == uid_of(job):
            return
        if found is None or (keys.JOB_UID in labels_of(found) and self._is_orphan(found)):
            raise Conflict(f"the {kind.name} of a deleted job of the same name has yet to be collected")
        raise Refused(f'a {kind.name} named "{name_of(found)}" exists already; delete it, or rename the job')

    def _is_orphan(self, obj: Json) -> bool:
        references = obj["metadata"].get("ownerReferences")
        return bool(references) and not any(self._cluster.owner(obj, reference) for reference in references)


def _owned(obj: Json, workload: Json, *owners: Json) -> Json:
    """With the Workload's user, and with these owners, of which the first controls it."""
    if owners:
        references = [reference_to(owner) | {"controller": owner is owners[0]} for owner in owners]
        obj = with_metadata(obj, ownerReferences=references)
    return with_annotations(obj, {key: value for key, value in annotations_of(workload).items() if key == keys.OWNER})


def _ssh_keys() -> KeyPair:
    key, ssh = ec.generate_private_key(ec.SECP256R1()), serialization.PrivateFormat.OpenSSH
    private = key.private_bytes(serialization.Encoding.PEM, ssh, serialization.NoEncryption())
    public = key.public_key().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    return KeyPair(private, public + b"\n")
