"""XGBoostJob, which LightGBM uses too."""

from dataclasses import dataclass

from trainshed.api.objects import Json
from trainshed.jobs.findings import Findings
from trainshed.jobs.gang import Gang, Goal, Policy
from trainshed.jobs.legacy.replicas import Layout, Replicas, with_variables
from trainshed.jobs.roster import Member, Roster

_LAYOUT = Layout(
    field="xgbReplicaSpecs",
    roles=("Master", "Worker"),
    single=("Master",),
    container="xgboost",
    port_name="xgboostjob-port",
    port=9999,
)
_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK")


@dataclass(frozen=True, kw_only=True)
class _XGBoost(Policy):
    def equip(self, spec: Json, member: Member, roster: Roster) -> Json:
        master, workers = roster.members[0], roster.of("worker")
        values = (roster.host(master), roster.port(master), len(roster.members), member.rank)
        variables = dict(zip(_VARIABLES, values, strict=True))
        if workers:
            # On a shared network, workers that all listened on one port would collide.
            variables["WORKER_PORT"] = roster.port(workers[0] if member is master else member)
            variables["WORKER_ADDRS"] = roster.host_list("worker")
        return with_variables(spec, variables, _LAYOUT, member, roster)


def read(job: Json, findings: Findings) -> Gang:
    replicas = Replicas(job, _LAYOUT, findings)
    replicas.note_replaced((*_VARIABLES, "WORKER_PORT", "WORKER_ADDRS"))
    replicas.check_listing("WORKER_ADDRS", [role for role in replicas.roles.values() if role.name == "worker"], ",")
    return replicas.gang(_XGBoost(ports=replicas.ports()), Goal((replicas.require("Master"),)))
