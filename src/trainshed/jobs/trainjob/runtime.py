"""Runtimes: which one a job names, what makes one sound, and those that we ship."""

import re
from importlib import resources

import yaml

from trainshed.api import kinds
from trainshed.api.objects import Json, dig, labels_of
from trainshed.jobs.containers import all_containers, named
from trainshed.jobs.findings import Findings
from trainshed.jobs.policies.training import NODE

STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
STEP_CONTAINERS = {
    "trainer": NODE,
    "dataset-initializer": "dataset-initializer",
    "model-initializer": "model-initializer",
}
_POLICIES = ("torch", "mpi", "jax", "xgboost", "flux")
_JOBSET = "spec.template.spec"


def runtime_key(job: Json) -> tuple[kinds.Kind, str] | None:
    """The runtime that a job names. A TrainingRuntime is in the job's namespace."""
    if job["kind"] != kinds.TRAIN_JOB.name:
        return None
    reference = job["spec"]["runtimeRef"]
    namespaced = reference.get("kind") == kinds.TRAINING_RUNTIME.name
    return kinds.TRAINING_RUNTIME if namespaced else kinds.CLUSTER_TRAINING_RUNTIME, reference["name"]


def builtin_runtimes() -> list[Json]:
    files = sorted((resources.files("trainshed.jobs") / "runtimes").iterdir(), key=lambda file: file.name)
    return [yaml.safe_load(file.read_bytes()) for file in files]


def step_of(replicated_job: Json) -> str | None:
    return labels_of(replicated_job["template"]).get(STEP)


def pod_spec_of(replicated_job: Json) -> Json:
    spec: Json = dig(replicated_job, "template", "spec", "template", "spec", default={})
    return spec


def policy_of(runtime: Json) -> tuple[str, Json]:
    """The name and settings of the runtime's ML policy."""
    ml_policy = dig(runtime, "spec", "mlPolicy", default={})
    return next(((name, ml_policy[name]) for name in _POLICIES if ml_policy.get(name) is not None), ("plain", {}))


def check_runtime(runtime: Json) -> None:
    """Raises Invalid for a runtime that no job could run on."""
    findings = Findings(runtime)
    jobset = dig(runtime, "spec", "template", "spec", default={})
    jobs = jobset.get("replicatedJobs") or []
    if not jobs:
        findings.refuse(f"{_JOBSET}.replicatedJobs", "is empty; add a replicated job with a pod template")
    for i, job in enumerate(jobs):
        _check_replicated_job(job, jobs[:i], f"{_JOBSET}.replicatedJobs[{i}]", findings)
    findings.settle()
    _check_jobset(jobset, findings)
    _check_policy(runtime, jobs, findings)
    findings.settle()


def _check_replicated_job(job: Json, earlier: list[Json], field: str, findings: Findings) -> None:
    if named(earlier, job["name"]):
        findings.refuse(f"{field}.name", f'"{job["name"]}" is used twice; rename one')
    if not re.fullmatch("[a-z0-9]([-a-z0-9]*[a-z0-9])?", job["name"]):
        findings.refuse(f"{field}.name", "becomes part of host names; use lower-case letters, digits and '-'")
    for i, dependency in enumerate(job.get("dependsOn") or ()):
        if not named(earlier, dependency["name"]):
            message = f'no replicated job "{dependency["name"]}" comes before this one; list it earlier'
            findings.refuse(f"{field}.dependsOn[{i}].name", message)
    containers, containers_field = pod_spec_of(job).get("containers"), f"{field}.template.spec.template.spec.containers"
    if not containers:
        findings.refuse(containers_field, "is empty; add a container")
    step, label = step_of(job), f"{field}.template.metadata.labels[{STEP}]"
    if step is None:
        return
    if step not in STEP_CONTAINERS:
        findings.refuse(label, f"must be one of {', '.join(STEP_CONTAINERS)}")
    elif any(step_of(other) == step for other in earlier):
        findings.refuse(label, f"another replicated job is the {step} already; label only one")
    elif not named(containers, STEP_CONTAINERS[step]):
        findings.refuse(containers_field, f'the {step} needs a container named "{STEP_CONTAINERS[step]}"')
    if dig(job, "replicas", default=1) != 1:
        findings.refuse(f"{field}.replicas", f"must be 1 for the {step}; more pods come from numNodes or parallelism")


def _check_jobset(jobset: Json, findings: Findings) -> None:
    jobs = jobset["replicatedJobs"]
    rules = {f"failurePolicy.rules[{i}]": r for i, r in enumerate(dig(jobset, "failurePolicy", "rules", default=()))}
    for field, rule in (rules | {"successPolicy": jobset.get("successPolicy") or {}}).items():
        for target in rule.get("targetReplicatedJobs") or ():
            if not named(jobs, target):
                findings.refuse(f"{_JOBSET}.{field}.targetReplicatedJobs", no_such_job(target, jobs))
        for pattern in rule.get("onJobFailureMessagePatterns") or ():
            try:
                re.compile(pattern)
            except re.error as error:
                message = f'"{pattern}" is not a regular expression: {error}'
                findings.refuse(f"{_JOBSET}.{field}.onJobFailureMessagePatterns", message)
    if dig(jobset, "startupPolicy", "startupPolicyOrder") == "InOrder" and any(job.get("dependsOn") for job in jobs):
        findings.refuse(f"{_JOBSET}.startupPolicy", "cannot be combined with dependsOn; keep one")
    for i, policy in enumerate(jobset.get("volumeClaimPolicies") or ()):
        for j, claim in enumerate(policy.get("templates") or ()):
            if not dig(claim, "metadata", "name"):
                field = f"{_JOBSET}.volumeClaimPolicies[{i}].templates[{j}].metadata.name"
                findings.refuse(field, "is required: containers mount the claim by this name")


def _check_policy(runtime: Json, jobs: list[Json], findings: Findings) -> None:
    name, settings = policy_of(runtime)
    field = f"spec.mlPolicy.{name}"
    if name == "flux":
        findings.refuse(field, "the Flux policy is not supported; use the mpi policy")
    elif name != "plain" and not any(step_of(job) == "trainer" for job in jobs):
        findings.refuse(field, f"needs a replicated job whose template has the label {STEP}: trainer")
    if name == "mpi":
        for needed in ("launcher", NODE):
            job = named(jobs, needed)
            if not (job and named(pod_spec_of(job)["containers"], NODE) and dig(job, "replicas", default=1) == 1):
                findings.refuse(field, f'needs a replicated job "{needed}", with one replica and a container "{NODE}"')
    for i, target in enumerate(dig(settings, "envInjection", "targets", default=())):
        here = f"{field}.envInjection.targets[{i}]"
        if not (job := named(jobs, target["jobName"])):
            findings.refuse(f"{here}.jobName", no_such_job(target["jobName"], jobs))
            continue
        for container in target.get("containerNames") or ():
            if not named(all_containers(pod_spec_of(job)), container):
                findings.refuse(f"{here}.containerNames", f'"{job["name"]}" has no container "{container}"')


def no_such_job(name: str, jobs: list[Json]) -> str:
    return f'the runtime has no replicated job "{name}"; it has {", ".join(job["name"] for job in jobs)}'
