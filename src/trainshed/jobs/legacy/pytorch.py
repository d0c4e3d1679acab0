"""PyTorchJob, with or without an elastic policy."""

from dataclasses import dataclass, replace

from trainshed.api.objects import Json, dig
from trainshed.jobs.containers import with_default_env
from trainshed.jobs.findings import Findings
from trainshed.jobs.gang import Gang, Goal, Policy
from trainshed.jobs.legacy.replicas import Layout, Replicas, with_variables
from trainshed.jobs.roster import Member, Roster

_LAYOUT = Layout(
    field="pytorchReplicaSpecs",
    roles=("Master", "Worker"),
    single=("Master",),
    restarting=("Master", "Worker"),
    container="pytorch",
    port_name="pytorchjob-port",
    port=23456,
)
_LEADER_VARIABLES = ("MASTER_ADDR", "PET_MASTER_ADDR", "MASTER_PORT", "PET_MASTER_PORT", "RANK", "PET_NODE_RANK")


@dataclass(frozen=True, kw_only=True)
class _PyTorch(Policy):
    processes: str
    elastic: Json | None

    def equip(self, spec: Json, member: Member, roster: Roster) -> Json:
        nodes = len(roster.members)
        variables: dict[str, object] = {"PET_NPROC_PER_NODE": self.processes, "PET_NNODES": nodes}
        if self.elastic is not None:
            variables |= _rendezvous(self.elastic, roster)
        leader = roster.members[0]
        host, port = roster.host(leader), roster.port(leader)
        static = dict(zip(_LEADER_VARIABLES, (host, host, port, port, member.rank, member.rank), strict=True))
        static["WORLD_SIZE"] = nodes * (int(self.processes) if self.processes.isdecimal() else 1)
        if roster.of("master"):
            variables |= static
        elif self.elastic is None:
            # The operator leaves workers without a Master to find each other. The first can stand in for one.
            spec = with_default_env(spec, static)
        return with_variables(spec, variables, _LAYOUT, member, roster)


def read(job: Json, findings: Findings) -> Gang:
    replicas = Replicas(job, _LAYOUT, findings)
    leader, elastic = replicas.require("Master", "Worker"), job["spec"].get("elasticPolicy")
    if elastic is not None:
        _make_elastic(replicas, elastic)
    replicas.note_replaced(
        ("PET_NPROC_PER_NODE", "PET_NNODES", *((*_LEADER_VARIABLES, "WORLD_SIZE") if leader == "master" else ()))
    )
    policy = _PyTorch(ports=replicas.ports(), processes=_processes(job["spec"], findings), elastic=elastic)
    if elastic and elastic.get("rdzvPort"):
        policy = replace(policy, ports={**policy.ports, "worker": elastic["rdzvPort"]})
    return replicas.gang(policy, Goal((leader,), enough=None if elastic is None else 1))


def _processes(spec: Json, findings: Findings) -> str:
    wanted, older = spec.get("nprocPerNode"), dig(spec, "elasticPolicy", "nProcPerNode")
    if older is not None and wanted not in (None, "auto"):
        findings.refuse("spec.elasticPolicy.nProcPerNode", "cannot be combined with spec.nprocPerNode; keep one")
    processes = str(older or wanted or "auto")
    if processes not in ("auto", "cpu", "gpu"):
        findings.whole_number("spec.nprocPerNode", processes, least=1, subject="unless auto, cpu or gpu, ")
    return processes


def _make_elastic(replicas: Replicas, elastic: Json) -> None:
    worker, findings = replicas.roles[replicas.require("Worker")], replicas.findings
    least = dig(elastic, "minReplicas", default=dig(elastic, "maxReplicas", default=worker.count))
    most = dig(elastic, "maxReplicas", default=least)
    if not 1 <= least <= most:
        findings.refuse("spec.elasticPolicy.minReplicas", f"must be from 1 to maxReplicas, which is {most}")
    if most != worker.count:
        findings.note(worker.count_field, f"the job starts with as many workers as fit, from {least} to {most}")
    if elastic.get("metrics"):
        findings.note("spec.elasticPolicy.metrics", "has no effect: a gang keeps the size at which it started")
    replicas.roles[worker.name] = replace(
        worker, count=most, min_count=least, count_field="spec.elasticPolicy.maxReplicas"
    )


def _rendezvous(elastic: Json, roster: Roster) -> dict[str, object]:
    # With the granted size as its maximum, torchrun starts as soon as all are there, and waits for no more.
    sizes = f"{sum(role.min_count for role in roster.gang.roles)}:{len(roster.members)}"
    host, port = elastic.get("rdzvHost"), roster.gang.policy.ports["worker"]
    own = roster.by_hostname.get(host.partition(".")[0]) if host else roster.of("worker")[0]
    endpoint = f"{roster.host(own)}:{roster.port(own, port)}" if own else f"{host}:{port}"
    variables = {
        "PET_NNODES": sizes,
        "PET_RDZV_ENDPOINT": endpoint,
        "PET_RDZV_BACKEND": elastic.get("rdzvBackend") or "c10d",
        "PET_RDZV_ID": elastic.get("rdzvId"),
        "PET_RDZV_CONF": ",".join(f"{c['key']}={c.get('value', '')}" for c in elastic.get("rdzvConf") or ()) or None,
        "PET_MAX_RESTARTS": elastic.get("maxRestarts"),
        # torchrun reads this one as a number.
        "PET_STANDALONE": 1 if elastic.get("standalone") else None,
    }
    return {name: value for name, value in variables.items() if value is not None}
