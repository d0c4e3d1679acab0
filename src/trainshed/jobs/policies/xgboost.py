"""XGBoost: where the workers find the tracker, which the job's own code starts in the first pod."""

from dataclasses import dataclass

from trainshed.api.objects import Json
from trainshed.jobs.containers import gpus_of, with_env
from trainshed.jobs.gang import Policy
from trainshed.jobs.policies.training import NODE, PORT, Roles, Training, with_declared_port
from trainshed.jobs.roster import Member, Roster

_RESERVED = ("DMLC_TRACKER_URI", "DMLC_TRACKER_PORT", "DMLC_TASK_ID", "DMLC_NUM_WORKER")


@dataclass(frozen=True, kw_only=True)
class XGBoost(Policy):
    trainer: str
    workers_per_node: int

    def equip(self, spec: Json, member: Member, roster: Roster) -> Json:
        if member.role.name != self.trainer:
            return spec
        nodes = roster.of(self.trainer)
        values = (roster.host(nodes[0]), roster.port(nodes[0]), member.number, len(nodes) * self.workers_per_node)
        return with_declared_port(with_env(spec, dict(zip(_RESERVED, values, strict=True)), [NODE]), member, roster)


def read(training: Training) -> tuple[Policy, Roles]:
    training.reserve("xgboost", _RESERVED)
    training.note_unused_processes("xgboost")
    workers = gpus_of(training.container) or 1
    return XGBoost(ports={training.trainer: PORT}, trainer=training.trainer, workers_per_node=workers), training.roles
