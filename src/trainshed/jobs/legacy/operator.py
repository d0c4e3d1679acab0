"""The operators' conventions: pod names and labels, restart policies, and status."""

from collections.abc import Mapping
from dataclasses import dataclass

from trainshed.api import keys
from trainshed.api.objects import Json, condition, labels_of
from trainshed.api.record import Record, State
from trainshed.jobs import conditions
from trainshed.jobs.conditions import Condition
from trainshed.jobs.exits import Exit, Retry, Ruling
from trainshed.jobs.gang import Gang, Marks, Role
from trainshed.jobs.mpirun import LAUNCHER
from trainshed.jobs.roster import Member, Roster

_PREFIX = "training.kubeflow.org/"
_FIRST_SIGNAL_CODE = 128


@dataclass(frozen=True, kw_only=True)
class Operator:
    name: str
    kind: str
    controller: str
    titles: Mapping[str, str]
    """Each role's name as manifests and statuses spell it."""
    restarts: Mapping[str, str]
    expendable: tuple[str, ...] = ()
    """The roles whose failures the job survives."""
    subdomain: str | None = None
    """Without one, each pod has a Service of its own."""
    domain: str = ""
    """What follows a host name in the addresses that the operator hands out."""

    def hostname(self, role: Role, index: int) -> str:
        return f"{self.name}-{LAUNCHER}" if role.name == LAUNCHER else f"{self.name}-{role.name}-{index}"

    def dns_name(self, hostname: str) -> str:
        return hostname + self.domain

    def marks(self, member: Member, attempt: int) -> Marks:
        labels = {f"{_PREFIX}job-name": self.name, f"{_PREFIX}operator-name": self.controller, **_identity(member)}
        if self.controller == "mpi-operator":
            return Marks(labels | {f"{_PREFIX}job-role": member.role.name}, env={"K_MPI_JOB_ROLE": member.role.name})
        return Marks(labels | {f"{_PREFIX}job-role": "master"} if member.rank == 0 else labels)

    def companions(self, roster: Roster) -> list[Json]:
        if roster.is_local:
            return []
        if self.subdomain:
            return [roster.headless_service(self.subdomain, {})]
        return [roster.headless_service(member.hostname, _identity(member)) for member in roster.members]

    def rule(self, role: Role, exit: Exit) -> Ruling | None:
        if role.name in self.expendable:
            return None
        restart, code = self.restarts[role.name], exit.code
        if exit.is_disruption:
            retry = Retry.FREE
        elif restart == "Never" or (restart == "ExitCode" and code is not None and code < _FIRST_SIGNAL_CODE):
            retry = Retry.NEVER
        else:
            retry = Retry.COUNTED
        return Ruling(retry, f"{self.kind}Failed")

    def status(self, gang: Gang, record: Record, pods: list[Json], now: float) -> Json:
        written = conditions.written(gang.job, self._conditions(gang.job, record), now)
        by_role: dict[str, list[Json]] = {role.name: [] for role in gang.roles}
        for pod in pods:
            by_role[labels_of(pod)[keys.ROLE]].append(pod)
        return {
            "conditions": [c | {"lastUpdateTime": c["lastTransitionTime"]} for c in written],
            "replicaStatuses": {self.titles[role]: conditions.count_pods(p, record) for role, p in by_role.items()},
            # The operators set it when they first see a job, however long its pods then wait.
            "startTime": gang.job["metadata"].get("creationTimestamp"),
            "completionTime": conditions.end_time(gang.job, record, now) if record.state.is_final else None,
        }

    def _conditions(self, job: Json, record: Record) -> list[Condition]:
        """The one that says how the job stands comes last, since kubectl and the clients read that one."""

        def holds(name: str, message: str) -> Condition:
            return Condition(name, True, self.kind + name, message)

        wanted = [holds("Created", "The job is accepted")]
        suspension = conditions.suspension(record)
        ending = record.attempts[-1].ending if record.attempts else None
        if record.state is State.SUCCEEDED:
            current = holds("Succeeded", "The job succeeded")
        elif record.state.is_final:
            current = conditions.failure(record, f"{self.kind}Failed")
        elif suspension and ending and ending.spends_retry and record.state is not State.HELD:
            current = holds("Restarting", ending.message or "The gang restarts")
        elif suspension:
            current = holds("Suspended", suspension[1])
        elif record.state is State.STARTING:
            return wanted
        else:
            return [*wanted, holds("Running", "The job is running")]
        if condition(job, "Running"):
            wanted.append(current._replace(type="Running", holds=False))
        return [*wanted, current]


def _identity(member: Member) -> dict[str, str]:
    return {f"{_PREFIX}replica-type": member.role.name, f"{_PREFIX}replica-index": str(member.number)}
