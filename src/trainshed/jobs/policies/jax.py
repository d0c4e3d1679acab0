"""JAX: what `jax.distributed.initialize` needs. A job may set any of it itself."""

from dataclasses import dataclass

from trainshed.api.objects import Json
from trainshed.jobs.containers import with_default_env
from trainshed.jobs.gang import Policy
from trainshed.jobs.policies.training import NODE, PORT, Roles, Training, with_declared_port
from trainshed.jobs.roster import Member, Roster


@dataclass(frozen=True, kw_only=True)
class Jax(Policy):
    trainer: str

    def equip(self, spec: Json, member: Member, roster: Roster) -> Json:
        if member.role.name != self.trainer:
            return spec
        nodes = roster.of(self.trainer)
        variables = {
            "JAX_NUM_PROCESSES": len(nodes),
            "JAX_PROCESS_ID": member.number,
            "JAX_COORDINATOR_ADDRESS": roster.endpoint(nodes[0]),
        }
        return with_declared_port(with_default_env(spec, variables, [NODE]), member, roster)


def read(training: Training) -> tuple[Policy, Roles]:
    training.note_unused_processes("jax")
    return Jax(ports={training.trainer: PORT}, trainer=training.trainer), training.roles
