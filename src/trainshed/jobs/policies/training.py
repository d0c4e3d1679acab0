"""What an ML policy is given to read."""

from collections.abc import Collection
from dataclasses import dataclass

from trainshed.api import keys
from trainshed.api.objects import Json, annotations_of, dig
from trainshed.jobs.containers import named, upsert, with_container, with_port
from trainshed.jobs.findings import Findings
from trainshed.jobs.gang import Role
from trainshed.jobs.roster import Member, Roster

NODE = "node"
"""The name of the container that trains."""
PORT = 29500

Roles = dict[str, Role]


@dataclass(frozen=True)
class Training:
    """A TrainJob, merged into its runtime."""

    job: Json
    settings: Json
    """The policy's own block of `mlPolicy`."""
    roles: Roles
    trainer: str
    """The role that `spec.trainer` went to."""
    findings: Findings

    @property
    def container(self) -> Json:
        return node_container(self.roles[self.trainer])

    def reserve(self, policy: str, variables: Collection[str]) -> None:
        """Refuse a job that sets the policy's own variables."""
        for i, variable in enumerate(dig(self.job, "spec", "trainer", "env", default=())):
            if variable["name"] in variables:
                message = f"{variable['name']} is set by the runtime's {policy} policy; remove it"
                self.findings.refuse(f"spec.trainer.env[{i}].name", message)

    def note_unused_processes(self, policy: str) -> None:
        if dig(self.job, "spec", "trainer", "numProcPerNode") or keys.NUM_PROC_PER_NODE in annotations_of(self.job):
            self.findings.note("spec.trainer.numProcPerNode", f"has no effect under the runtime's {policy} policy")


def with_trainer(role: Role, trainer: Json) -> Role:
    """The role with the variables and resources of a job's `spec.trainer`, which win name by name."""

    def edit(container: Json) -> Json:
        if env := trainer.get("env"):
            container = container | {"env": upsert(container.get("env"), env)}
        if wanted := trainer.get("resourcesPerNode"):
            container = container | {"resources": _resources(container.get("resources") or {}, wanted)}
        return container

    return with_container(role, NODE, edit)


def _resources(base: Json, wanted: Json) -> Json:
    # For a device both of the runtime's amounts give way: a request for 2 GPUs with a limit of 4 is no valid pod.
    requests, limits = wanted.get("requests") or {}, wanted.get("limits") or {}
    merged = base | wanted
    for side, amounts in (("requests", requests), ("limits", limits)):
        kept = {k: v for k, v in (base.get(side) or {}).items() if "/" not in k or k not in requests | limits}
        merged[side] = kept | amounts
    # Kubernetes takes no request for an extended resource without an equal limit.
    merged["limits"] = {k: v for k, v in merged["requests"].items() if "/" in k} | merged["limits"]
    return {side: amounts for side, amounts in merged.items() if amounts}


def node_container(role: Role) -> Json:
    container = named(role.template["spec"]["containers"], NODE)
    assert container, "the runtime has been checked"
    return container


def with_declared_port(spec: Json, member: Member, roster: Roster) -> Json:
    """On a shared network the usual port is not the one in use, so it is not declared there."""
    usual = roster.gang.policy.ports[member.role.name]
    return spec if roster.is_local else with_port(spec, {"containerPort": usual}, NODE)
