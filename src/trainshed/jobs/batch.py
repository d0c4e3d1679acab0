"""Kubernetes' own Job. Its marks and its failure rules hold for the Jobs of a JobSet too."""

import re
from dataclasses import dataclass
from itertools import groupby

from trainshed.api import keys
from trainshed.api.objects import Json, annotations_of, condition, dig, labels_of, name_of, timestamp
from trainshed.api.record import Record, State
from trainshed.jobs import conditions
from trainshed.jobs.conditions import Condition
from trainshed.jobs.exits import Exit, Retry, Ruling, exit_of, is_ready
from trainshed.jobs.findings import Findings, staffed
from trainshed.jobs.gang import DEFAULT_RETRIES, Gang, Goal, Marks, Role
from trainshed.jobs.roster import Member, Roster

_ROLE = "main"
_INDEX = "batch.kubernetes.io/job-completion-index"
_MIN_PARALLELISM = "kueue.x-k8s.io/job-min-parallelism"


def read(job: Json, findings: Findings) -> Gang:
    spec = job["spec"]
    for field in ("backoffLimitPerIndex", "maxFailedIndexes"):
        if spec.get(field) is not None:
            findings.refuse(f"spec.{field}", "is not supported, since a gang restarts whole; use backoffLimit")
    parallelism, completions = dig(spec, "parallelism", default=1), spec.get("completions")
    count = parallelism if completions is None else min(parallelism, completions)
    field = f"metadata.annotations[{_MIN_PARALLELISM}]"
    least = findings.whole_number(field, annotations_of(job).get(_MIN_PARALLELISM), least=1)
    if least and least > parallelism:
        findings.refuse(field, f"is above the parallelism of {parallelism}; lower it")
    role = Role(
        name=_ROLE,
        count=count,
        min_count=min(least or count, count),
        completions=completions,
        template=spec["template"],
        count_field="spec.completions" if parallelism and completions is not None else "spec.parallelism",
        template_field="spec.template",
    )
    return Gang(
        job=job,
        roles=staffed([role], findings),
        goals=(Goal((_ROLE,)), *_early_goals(spec, role.total, findings)),
        dialect=_Job(name_of(job), spec),
        suspend=bool(spec.get("suspend")),
        retries=dig(spec, "backoffLimit", default=DEFAULT_RETRIES),
        deadline=spec.get("activeDeadlineSeconds"),
        ttl=spec.get("ttlSecondsAfterFinished"),
        ttl_deletes_job=True,
    )


def job_marks(job_name: str, index: int | None) -> Marks:
    labels = {"batch.kubernetes.io/job-name": job_name, "job-name": job_name}
    if index is None:
        return Marks(labels)
    return Marks(labels | {_INDEX: str(index)}, {_INDEX: str(index)}, {"JOB_COMPLETION_INDEX": str(index)})


def job_ruling(spec: Json, exit: Exit) -> Ruling:
    rules = dig(spec, "podFailurePolicy", "rules", default=())
    action = next((rule["action"] for rule in rules if _matches(rule, exit)), None)
    if action == "FailJob":
        return Ruling(Retry.NEVER, "PodFailurePolicy")
    if dig(exit.pod, "status", "reason") == "DeadlineExceeded" and spec.get("activeDeadlineSeconds"):
        return Ruling(Retry.NEVER, "DeadlineExceeded")
    free = action == "Ignore" or (action is None and exit.is_disruption)
    return Ruling(Retry.FREE if free else Retry.COUNTED, "BackoffLimitExceeded")


def _matches(rule: Json, exit: Exit) -> bool:
    if wanted := rule.get("onExitCodes"):
        codes = (code for name, code in exit.codes.items() if wanted.get("containerName") in (None, name))
        return any((code in wanted["values"]) == (wanted["operator"] == "In") for code in codes)
    return any(
        (condition(exit.pod, pattern["type"]) or {}).get("status") == pattern.get("status", "True")
        for pattern in rule.get("onPodConditions") or ()
    )


def _early_goals(spec: Json, total: int, findings: Findings) -> list[Goal]:
    goals = []
    for i, rule in enumerate(dig(spec, "successPolicy", "rules", default=())):
        field, text = f"spec.successPolicy.rules[{i}]", rule.get("succeededIndexes")
        indexes = None if text is None else _parse_indexes(text, total)
        if indexes == set():
            findings.refuse(f"{field}.succeededIndexes", f'must list indexes below {total}, as in "0,2-4"')
        elif dig(rule, "succeededCount", default=0) > (listed := len(indexes or range(total))):
            findings.refuse(f"{field}.succeededCount", f"could never be reached by {listed} pods; lower it")
        goals.append(Goal((_ROLE,), indexes, rule.get("succeededCount")))
    return goals


def _parse_indexes(text: str, total: int) -> set[int]:
    """Empty if the text is not a list of indexes below the total."""
    indexes: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if not match or not (first := int(match[1])) <= (last := int(match[2] or first)) < total:
            return set()
        indexes.update(range(first, last + 1))
    return indexes


def _render_indexes(indexes: list[int]) -> str:
    runs = ([index for _, index in run] for _, run in groupby(enumerate(sorted(indexes)), lambda p: p[1] - p[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)


@dataclass(frozen=True)
class _Job:
    name: str
    spec: Json

    @property
    def is_indexed(self) -> bool:
        return self.spec.get("completionMode") == "Indexed"

    @property
    def subdomain(self) -> str | None:
        """As under Kubernetes, the Service that goes with it is the user's to create."""
        return self.spec["template"]["spec"].get("subdomain") or None

    def hostname(self, role: Role, index: int) -> str:
        return f"{self.name}-{index}"

    def dns_name(self, hostname: str) -> str | None:
        return f"{hostname}.{self.subdomain}" if self.subdomain else None

    def marks(self, member: Member, attempt: int) -> Marks:
        return job_marks(self.name, member.number if self.is_indexed else None)

    def companions(self, roster: Roster) -> list[Json]:
        return []

    def rule(self, role: Role, exit: Exit) -> Ruling:
        return job_ruling(self.spec, exit)

    def status(self, gang: Gang, record: Record, pods: list[Json], now: float) -> Json:
        status: Json = conditions.count_pods(pods, record) | {"ready": sum(map(is_ready, pods))}
        wanted = []
        if suspension := conditions.suspension(record):
            wanted = [Condition("Suspended", True, "JobSuspended", suspension[1])]
        elif record.attempts and condition(gang.job, "Suspended"):
            wanted = [Condition("Suspended", False, "JobResumed", "The job was admitted")]
        if record.state is State.SUCCEEDED:
            reason = "CompletionsReached" if status.get("succeeded") == len(pods) else "SuccessPolicy"
            wanted += [
                Condition(name, True, reason, "The job succeeded") for name in ("SuccessCriteriaMet", "Complete")
            ]
            status["completionTime"] = conditions.end_time(gang.job, record, now)
        elif record.state.is_final:
            failed = conditions.failure(record, "BackoffLimitExceeded")
            wanted += [failed._replace(type="FailureTarget"), failed]
        if record.attempts:
            status["startTime"] = timestamp(record.attempts[0].started)
        done = [int(labels_of(pod)[keys.RANK]) for pod in pods if (exit := exit_of(pod)) and exit.succeeded]
        if self.is_indexed and done:
            status["completedIndexes"] = _render_indexes(done)
        return status | {"conditions": conditions.written(gang.job, wanted, now)}
