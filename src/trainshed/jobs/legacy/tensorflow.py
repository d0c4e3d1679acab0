"""TFJob: each pod is told the whole cluster, and its own task in it, through `TF_CONFIG`."""

import json
from dataclasses import dataclass, replace

from trainshed.api.objects import Json
from trainshed.jobs.findings import Findings
from trainshed.jobs.gang import Gang, Goal, Policy
from trainshed.jobs.legacy.replicas import Layout, Replicas, with_variables
from trainshed.jobs.roster import Member, Roster, job_namespace

_LAYOUT = Layout(
    field="tfReplicaSpecs",
    roles=("Chief", "Master", "Worker", "PS", "Evaluator"),
    single=("Chief", "Master"),
    container="tensorflow",
    port_name="tfjob-port",
    port=2222,
)


@dataclass(frozen=True, kw_only=True)
class _TensorFlow(Policy):
    sparse: bool

    def equip(self, spec: Json, member: Member, roster: Roster) -> Json:
        if len(roster.members) == 1:
            return spec
        task = {"type": member.role.name, "index": member.number}
        config = {"cluster": self._cluster(member, roster), "task": task, "environment": "cloud"}
        return with_variables(spec, {"TF_CONFIG": json.dumps(config, separators=(",", ":"))}, _LAYOUT, member, roster)

    def _cluster(self, member: Member, roster: Roster) -> Json:
        if not self.sparse:
            return {role.name: roster.endpoints(role.name) for role in roster.gang.roles}
        cluster: Json = {"ps": roster.endpoints("ps")} if roster.of("ps") else {}
        if member.role.name != "ps":
            cluster[member.role.name] = {str(member.number): roster.endpoint(member)}
        return cluster


def read(job: Json, findings: Findings) -> Gang:
    replicas = Replicas(job, _LAYOUT, findings)
    if {"chief", "master"} <= replicas.roles.keys():
        findings.refuse(replicas.field, "has both a Chief and a Master; keep one")
    leader = replicas.require("Chief", "Master", "Worker")
    replicas.note_replaced(["TF_CONFIG"] if sum(role.count for role in replicas.roles.values()) > 1 else [])
    sparse, domain = bool(job["spec"].get("enableDynamicWorker")), f".{job_namespace(job)}.svc"
    listed = [role for role in replicas.roles.values() if not sparse or role.name == "ps"]
    replicas.check_listing("TF_CONFIG", listed, f'"{domain}:65535",')
    goal = Goal((leader,), None if job["spec"].get("successPolicy") == "AllWorkers" else range(1))
    operator = replace(replicas.operator(), domain=domain, expendable=("worker",) if sparse else ())
    return replicas.gang(_TensorFlow(ports=replicas.ports(), sparse=sparse), goal, operator)
