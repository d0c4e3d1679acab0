"""What a runtime's JobSet template means. No JobSet is ever created: its pods are made directly."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from trainshed.api import keys
from trainshed.api.kinds import VOLUME_CLAIM
from trainshed.api.objects import Json, annotations_of, dig, labels_of, name_of, with_annotations, with_metadata
from trainshed.api.record import Record, State
from trainshed.jobs import conditions
from trainshed.jobs.batch import job_marks, job_ruling
from trainshed.jobs.conditions import Condition
from trainshed.jobs.containers import all_containers, named, upsert
from trainshed.jobs.exits import Exit, Retry, Ruling, exit_of, is_ready
from trainshed.jobs.findings import Findings
from trainshed.jobs.gang import Dependency, Gang, Goal, Marks, Role
from trainshed.jobs.roster import Member, Roster

_PREFIX = "jobset.sigs.k8s.io/"
_JOB_INDEX = f"{_PREFIX}job-index"
_RUNTIME = "spec.runtimeRef"


def roles(spec: Json, job_name: str) -> dict[str, Role]:
    in_order = dig(spec, "startupPolicy", "startupPolicyOrder") == "InOrder"
    found: dict[str, Role] = {}
    for replicated in spec["replicatedJobs"]:
        name, job = replicated["name"], replicated["template"]["spec"]
        after = [Dependency(d["name"], d["status"] == "Complete") for d in replicated.get("dependsOn") or ()]
        if in_order:
            after = [Dependency(earlier, complete=False) for earlier in found]
        replicas = dig(replicated, "replicas", default=1)
        count = replicas * dig(job, "parallelism", default=1)
        found[name] = Role(
            name=name,
            count=count,
            min_count=count,
            replicas=replicas,
            after=tuple(after),
            template=job["template"] | {"spec": _pod_spec(spec, job, job_name)},
            count_field=f"replicatedJobs[{name}].template.spec.parallelism",
            template_field=f"replicatedJobs[{name}].template.spec.template",
        )
    return found


def goals(spec: Json, staffed: tuple[Role, ...], decisive: tuple[str, ...], findings: Findings) -> tuple[Goal, ...]:
    names = dig(spec, "successPolicy", "targetReplicatedJobs") or decisive
    targets = [role for role in staffed if not names or role.name in names]
    if not targets:
        findings.refuse(_RUNTIME, "its successPolicy names only jobs without pods, so this job could never succeed")
    if dig(spec, "successPolicy", "operator") != "Any":
        return (Goal(tuple(role.name for role in targets)),)
    return tuple(
        Goal((role.name,), range(first, first + role.group_size))
        for role in targets
        for first in range(0, role.count, role.group_size)
    )


def _claims(spec: Json, job_name: str) -> Iterator[tuple[str, Json, bool]]:
    """Each claim's name, its template, and whether it outlives the job."""
    for policy in spec.get("volumeClaimPolicies") or ():
        for template in policy.get("templates") or ():
            yield f"{name_of(template)}-{job_name}", template, dig(policy, "retentionPolicy", "whenDeleted") == "Retain"


def _pod_spec(spec: Json, job: Json, job_name: str) -> Json:
    pod: Json = job["template"]["spec"]
    mounted = {mount["name"] for container in all_containers(pod) for mount in container.get("volumeMounts") or ()}
    if claimed := [
        {"name": name_of(template), "persistentVolumeClaim": {"claimName": name}}
        for name, template, _ in _claims(spec, job_name)
        if name_of(template) in mounted and not named(pod.get("volumes"), name_of(template))
    ]:
        pod = pod | {"volumes": upsert(pod.get("volumes"), claimed)}
    # A Job's pods start together and never restart alone, so its deadline is theirs.
    if deadline := job.get("activeDeadlineSeconds"):
        pod = pod | {"activeDeadlineSeconds": min(deadline, pod.get("activeDeadlineSeconds") or deadline)}
    return pod


@dataclass(frozen=True)
class JobSet:
    name: str
    spec: Json
    jobs: dict[str, Json]
    """The Job spec of each replicated job."""

    @classmethod
    def of(cls, job: Json, spec: Json, findings: Findings) -> Self:
        jobs = {replicated["name"]: replicated["template"]["spec"] for replicated in spec["replicatedJobs"]}
        for name, job_spec in jobs.items():
            for field in ("successPolicy", "backoffLimitPerIndex", "maxFailedIndexes"):
                if job_spec.get(field) is not None:
                    findings.refuse(_RUNTIME, f'{field} in the Job template of "{name}" is not supported; remove it')
            if job_spec.get("completions") not in (None, dig(job_spec, "parallelism", default=1)):
                findings.note(_RUNTIME, f'completions of "{name}" has no effect, as under Trainer: each pod runs once')
        actions = {rule["action"] for rule in dig(spec, "failurePolicy", "rules", default=())}
        in_place = dig(spec, "failurePolicy", "restartStrategy") == "InPlaceRestart"
        if in_place or actions & {"RestartJob", "RestartJobAndIgnoreMaxRestarts"}:
            findings.note(_RUNTIME, "its failurePolicy restarts the whole gang, never one Job and never in place")
        if spec.get("coordinator"):
            findings.note(_RUNTIME, "its coordinator has no effect: pods get no coordinator label")
        return cls(name_of(job), spec, jobs)

    @property
    def retries(self) -> int:
        limits = [dig(self.spec, "failurePolicy", "maxRestarts"), *(j.get("backoffLimit") for j in self.jobs.values())]
        return max(limit or 0 for limit in limits)

    @property
    def subdomain(self) -> str:
        return str(dig(self.spec, "network", "subdomain") or self.name)

    def hostname(self, role: Role, index: int) -> str:
        replica, within = divmod(index, role.group_size)
        return f"{self.name}-{role.name}-{replica}-{within}"

    def dns_name(self, hostname: str) -> str:
        return f"{hostname}.{self.subdomain}"

    def marks(self, member: Member, attempt: int) -> Marks:
        role = member.role
        replica, within = divmod(member.number, role.group_size)
        ours = {
            f"{_PREFIX}jobset-name": self.name,
            f"{_PREFIX}replicatedjob-name": role.name,
            f"{_PREFIX}replicatedjob-replicas": str(role.replicas),
            f"{_PREFIX}restart-attempt": str(attempt),
            _JOB_INDEX: str(replica),
        }
        job = job_marks(f"{self.name}-{role.name}-{replica}", within)
        return Marks({**ours, **job.labels}, {**ours, **job.annotations}, job.env)

    def companions(self, roster: Roster) -> list[Json]:
        found = []
        if not roster.is_local:
            early = dig(self.spec, "network", "publishNotReadyAddresses", default=True)
            found.append(roster.headless_service(self.subdomain, {}, before_ready=early))
        for name, template, retained in _claims(self.spec, self.name):
            claim = roster.companion(VOLUME_CLAIM, name, spec=template.get("spec") or {})
            claim = with_metadata(claim, labels={**labels_of(template), **roster.labels})
            found.append(
                with_annotations(claim, {**annotations_of(template), **({keys.RETAIN: "true"} if retained else {})})
            )
        return found

    def rule(self, role: Role, exit: Exit) -> Ruling:
        retry, reason = job_ruling(self.jobs[role.name], exit)
        policy = self.spec.get("failurePolicy")
        if policy is None or retry is Retry.FREE:
            return Ruling(retry, "FailedJobs")
        message = _job_message(reason, exit)
        action = next((r["action"] for r in policy.get("rules") or () if _matches(r, role, reason, message)), "")
        if action == "FailJobSet":
            return Ruling(Retry.NEVER, "FailJobSetFailurePolicyAction")
        return Ruling(Retry.FREE if action.endswith("IgnoreMaxRestarts") else Retry.COUNTED, "ReachedMaxRestarts")

    def status(self, gang: Gang, record: Record, pods: list[Json], now: float) -> Json:
        # The SDK reads a job as Running only while it has no conditions at all, so `Suspended` goes, not turns False.
        wanted = []
        if suspension := conditions.suspension(record):
            wanted = [Condition("Suspended", True, *suspension)]
        elif record.state is State.SUCCEEDED:
            wanted = [Condition("Complete", True, "AllJobsCompleted", "The job succeeded")]
        elif record.state.is_final:
            wanted = [conditions.failure(record, "FailedJobs")]
        jobs: dict[str, dict[str, list[Json]]] = defaultdict(lambda: defaultdict(list))
        for pod in pods:
            jobs[labels_of(pod)[keys.ROLE]][labels_of(pod)[_JOB_INDEX]].append(pod)
        counts = [_count_jobs(role, jobs[role.name], record, suspension is not None) for role in gang.roles]
        return {"conditions": conditions.written(gang.job, wanted, now), "jobsStatus": counts}


def _job_message(reason: str, exit: Exit) -> str:
    """The message of a failed Job's condition, as far as a rule's patterns are likely to look at it."""
    if reason == "DeadlineExceeded":
        return "Job was active longer than specified deadline"
    if reason == "BackoffLimitExceeded":
        return "Job has reached the specified backoff limit"
    pod = f"{exit.pod['metadata']['namespace']}/{name_of(exit.pod)}"
    if not exit.codes:
        return f"Pod {pod} has condition DisruptionTarget matching FailJob rule"
    return f"Container {next(iter(exit.codes))} for pod {pod} failed with exit code {exit.code} matching FailJob rule"


def _matches(rule: Json, role: Role, reason: str, message: str) -> bool:
    return (
        role.name in (rule.get("targetReplicatedJobs") or [role.name])
        and reason in (rule.get("onJobFailureReasons") or [reason])
        and any(re.search(pattern, message) for pattern in rule.get("onJobFailureMessagePatterns") or [""])
    )


def _count_jobs(role: Role, jobs: dict[str, list[Json]], record: Record, suspended: bool) -> Json:
    """An entry of `jobsStatus`, which counts Jobs rather than pods."""
    counts = dict.fromkeys(("ready", "active", "succeeded", "failed", "suspended"), 0)
    if suspended:
        return {"name": role.name, **counts, "suspended": role.replicas}
    for pods in jobs.values():
        exits = [exit for pod in pods if (exit := exit_of(pod))]
        if not all(exit.succeeded for exit in exits):
            counts["failed"] += conditions.has_failed(record)
        elif len(exits) == role.group_size:
            counts["succeeded"] += 1
        elif not record.state.is_final:
            counts["active"] += 1
            counts["ready"] += len(exits) + sum(map(is_ready, pods)) == role.group_size
    return {"name": role.name, **counts}
