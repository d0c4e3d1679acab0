"""A TrainJob's changes to its runtime's pods, in each of the three spellings that Trainer has had."""

from collections.abc import Iterator
from typing import NamedTuple

from trainshed.api import patches
from trainshed.api.objects import Json, dig
from trainshed.jobs.containers import edit_containers, named, upsert
from trainshed.jobs.findings import Findings
from trainshed.jobs.trainjob.runtime import STEP_CONTAINERS, no_such_job, pod_spec_of, step_of

_ENV_FIELDS = {
    "trainer": "spec.trainer.env",
    "dataset-initializer": "spec.initializer.dataset.env",
    "model-initializer": "spec.initializer.model.env",
}


class _Override(NamedTuple):
    target: str
    target_field: str
    pod: Json
    """A patch for the pod template."""
    spec_field: str


def overridden(replicated_jobs: list[Json], job: Json, findings: Findings) -> list[Json]:
    by_name = {replicated["name"]: replicated for replicated in replicated_jobs}
    for override in _overrides(job["spec"]):
        if (target := by_name.get(override.target)) is None:
            findings.refuse(override.target_field, no_such_job(override.target, replicated_jobs))
            continue
        _check_containers(override, target, findings)
        template = target["template"]
        pod = _patched(template["spec"]["template"], override.pod)
        by_name[override.target] = target | {"template": template | {"spec": template["spec"] | {"template": pod}}}
    findings.settle()
    for field, metadata in _other_metadata(job["spec"]):
        if metadata:
            findings.note(field, "has no effect: it is for a JobSet or a Job, and only pods are made")
    return list(by_name.values())


def _overrides(spec: Json) -> Iterator[_Override]:
    for spelling in ("podSpecOverrides", "podTemplateOverrides"):
        for i, entry in enumerate(spec.get(spelling) or ()):
            field, body = f"spec.{spelling}[{i}]", {k: v for k, v in entry.items() if k != "targetJobs"}
            pod, spec_field = ({"spec": body}, field) if spelling == "podSpecOverrides" else (body, f"{field}.spec")
            for j, target in enumerate(entry.get("targetJobs") or ()):
                yield _Override(target["name"], f"{field}.targetJobs[{j}].name", pod, spec_field)
    for i, entry in enumerate(spec.get("runtimePatches") or ()):
        for j, target in enumerate(dig(entry, "trainingRuntimeSpec", "template", "spec", "replicatedJobs", default=())):
            field = f"spec.runtimePatches[{i}].trainingRuntimeSpec.template.spec.replicatedJobs[{j}]"
            pod = dig(target, "template", "spec", "template", default={})
            yield _Override(target["name"], f"{field}.name", pod, f"{field}.template.spec.template.spec")


def _other_metadata(spec: Json) -> Iterator[tuple[str, Json | None]]:
    yield from ((f"spec.{key}", spec.get(key)) for key in ("labels", "annotations"))
    for i, entry in enumerate(spec.get("runtimePatches") or ()):
        field = f"spec.runtimePatches[{i}].trainingRuntimeSpec.template"
        template = dig(entry, "trainingRuntimeSpec", "template", default={})
        yield f"{field}.metadata", template.get("metadata")
        for j, target in enumerate(dig(template, "spec", "replicatedJobs", default=())):
            yield f"{field}.spec.replicatedJobs[{j}].template.metadata", dig(target, "template", "metadata")


def _check_containers(override: _Override, target: Json, findings: Findings) -> None:
    step = step_of(target)
    for group in ("initContainers", "containers"):
        for i, container in enumerate(dig(override.pod, "spec", group, default=())):
            field, name = f"{override.spec_field}.{group}[{i}]", container["name"]
            if not named(pod_spec_of(target).get(group), name):
                message = f'"{override.target}" has no "{name}" among its {group}, and a patch cannot add one'
                findings.refuse(f"{field}.name", message)
            elif container.get("env") and step and name == STEP_CONTAINERS[step]:
                findings.refuse(f"{field}.env", f'the variables of "{name}" belong in {_ENV_FIELDS[step]}')


def _patched(pod: Json, patch: Json) -> Json:
    """A strategic merge, but a variable or a volume is replaced whole: merged, it could end up with two sources."""
    merged: Json = patches.strategic(pod, patch)
    spec = merged["spec"]
    if volumes := dig(patch, "spec", "volumes"):
        spec = spec | {"volumes": upsert(spec["volumes"], volumes)}
    env = {
        container["name"]: container["env"]
        for group in ("initContainers", "containers")
        for container in dig(patch, "spec", group, default=())
        if container.get("env")
    }
    return merged | {"spec": edit_containers(spec, lambda c: c | {"env": upsert(c["env"], env[c["name"]])}, env)}
