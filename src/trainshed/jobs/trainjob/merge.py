"""Merging a TrainJob into its runtime."""

from dataclasses import replace

from trainshed.api.errors import Invalid
from trainshed.api.objects import Json, dig, labels_of, name_of
from trainshed.jobs.containers import literal, named, upsert, with_container
from trainshed.jobs.findings import Findings, staffed
from trainshed.jobs.gang import Gang, Policy
from trainshed.jobs.policies import jax, mpi, torch, xgboost
from trainshed.jobs.policies.training import NODE, Roles, Training, with_trainer
from trainshed.jobs.trainjob import jobset
from trainshed.jobs.trainjob.overrides import overridden
from trainshed.jobs.trainjob.runtime import STEP, check_runtime, policy_of, step_of


def _plain(training: Training) -> tuple[Policy, Roles]:
    training.note_unused_processes("plain")
    return Policy(), training.roles


_POLICIES = {"plain": _plain, "torch": torch.read, "mpi": mpi.read, "jax": jax.read, "xgboost": xgboost.read}


def read(job: Json, runtime: Json | None, findings: Findings) -> Gang:
    runtime = _usable(job, runtime, findings)
    spec = runtime["spec"]["template"]["spec"]
    spec = spec | {"replicatedJobs": overridden(spec["replicatedJobs"], job, findings)}
    steps = {step: replicated["name"] for replicated in spec["replicatedJobs"] if (step := step_of(replicated))}
    roles = jobset.roles(spec, name_of(job))
    for what in ("dataset", "model"):
        roles |= _initialized(job, what, roles, steps, findings)

    policy = Policy()
    if trainer := steps.get("trainer"):
        name, settings = policy_of(runtime)
        roles = _with_trainer(job, runtime, roles, trainer)
        policy, roles = _POLICIES[name](Training(job, settings, roles, trainer, findings))
    elif job["spec"].get("trainer"):
        findings.refuse("spec.trainer", _no_step(runtime_name=name_of(runtime), step="trainer"))

    ranked = staffed(roles.values(), findings)
    dialect = jobset.JobSet.of(job, spec, findings)
    return Gang(
        job=job,
        roles=ranked,
        goals=jobset.goals(spec, ranked, policy.decisive, findings),
        dialect=dialect,
        policy=policy,
        suspend=bool(job["spec"].get("suspend")),
        retries=dialect.retries,
        deadline=job["spec"].get("activeDeadlineSeconds"),
        ttl=spec.get("ttlSecondsAfterFinished"),
    )


def _usable(job: Json, runtime: Json | None, findings: Findings) -> Json:
    name = job["spec"]["runtimeRef"]["name"]
    if runtime is None:
        findings.refuse("spec.runtimeRef.name", f'there is no runtime "{name}"; `trainshed runtimes` lists them')
        raise findings.invalid()
    try:
        check_runtime(runtime)
    except Invalid as error:
        for cause in error.causes:
            findings.refuse("spec.runtimeRef", f'the runtime "{name}" cannot be used: {cause}')
        raise findings.invalid() from None
    if labels_of(runtime).get("trainer.kubeflow.org/support") == "deprecated":
        findings.note("spec.runtimeRef", f'the runtime "{name}" is deprecated')
    if dig(runtime, "spec", "podGroupPolicy"):
        message = "the runtime's podGroupPolicy makes no PodGroup: Trainshed itself starts the gang whole"
        findings.note("spec.runtimeRef", message)
    return runtime


def _with_trainer(job: Json, runtime: Json, roles: Roles, name: str) -> Roles:
    """The roles with the trainer first, so that its ranks are the framework's."""
    trainer, role = dig(job, "spec", "trainer", default={}), roles[name]
    ml_policy = dig(runtime, "spec", "mlPolicy")
    usual = role.count if ml_policy is None else dig(ml_policy, "numNodes", default=1)
    count = dig(trainer, "numNodes", default=usual)
    role = replace(with_trainer(role, trainer), count=count, min_count=count, count_field="spec.trainer.numNodes")
    program = {key: trainer[key] for key in ("image", "command", "args") if trainer.get(key) not in (None, "")}
    role = with_container(role, NODE, lambda container: container | program)
    return {name: role} | {other: roles[other] for other in roles if other != name}


def _initialized(job: Json, what: str, roles: Roles, steps: dict[str, str], findings: Findings) -> Roles:
    step, field = f"{what}-initializer", f"spec.initializer.{what}"
    wanted = dig(job, "spec", "initializer", what, default={})
    if step not in steps:
        if wanted:
            findings.refuse(field, _no_step(job["spec"]["runtimeRef"]["name"], step))
        return {}

    def edit(container: Json) -> Json:
        uri = [literal("STORAGE_URI", wanted["storageUri"])] if wanted.get("storageUri") else []
        env = upsert(container.get("env"), [*uri, *(wanted.get("env") or ())])
        if ((named(env, "STORAGE_URI") or {}).get("value") or "").startswith("cache://"):
            findings.refuse(f"{field}.storageUri", "cache:// is not supported; use hf://, s3:// or a local path")
        if secret := dig(wanted, "secretRef", "name"):
            container = container | {"envFrom": [*(container.get("envFrom") or ()), {"secretRef": {"name": secret}}]}
        return container | {"env": env}

    return {steps[step]: with_container(roles[steps[step]], step, edit)}


def _no_step(runtime_name: str, step: str) -> str:
    return f'the runtime "{runtime_name}" has no replicated job labelled {STEP}: {step}; use a runtime that has'
