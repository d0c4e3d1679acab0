"""JAXJob: workers alone, the first of which is the coordinator."""

from dataclasses import dataclass

from trainshed.api.objects import Json
from trainshed.jobs.findings import Findings
from trainshed.jobs.gang import Gang, Goal, Policy
from trainshed.jobs.legacy.replicas import Layout, Replicas, with_variables
from trainshed.jobs.roster import Member, Roster

_LAYOUT = Layout(field="jaxReplicaSpecs", roles=("Worker",), container="jax", port_name="jaxjob-port", port=6666)
_VARIABLES = ("COORDINATOR_ADDRESS", "COORDINATOR_PORT", "NUM_PROCESSES", "PROCESS_ID")


@dataclass(frozen=True, kw_only=True)
class _Jax(Policy):
    def equip(self, spec: Json, member: Member, roster: Roster) -> Json:
        first = roster.members[0]
        values = (roster.host(first), roster.port(first), len(roster.members), member.rank)
        return with_variables(spec, dict(zip(_VARIABLES, values, strict=True)), _LAYOUT, member, roster)


def read(job: Json, findings: Findings) -> Gang:
    replicas = Replicas(job, _LAYOUT, findings)
    replicas.note_replaced(_VARIABLES)
    return replicas.gang(_Jax(ports=replicas.ports()), Goal((replicas.require("Worker"),)))
