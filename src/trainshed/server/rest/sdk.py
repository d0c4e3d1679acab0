"""Objects as the Kubeflow SDK can read them.

To list jobs it reads the pods and the runtime of each, and it gives up on the whole list at the first that is not as it
expects. So that one user's job cannot do that to everybody, it is shown neutral values for what it insists on.
"""

from typing import Any

from trainshed.api import keys
from trainshed.api.kinds import CLUSTER_TRAINING_RUNTIME, POD, TRAINING_RUNTIME, Kind
from trainshed.api.objects import Json, dig, labels_of, with_metadata
from trainshed.jobs.containers import edit_containers, named
from trainshed.jobs.policies.training import NODE
from trainshed.jobs.trainjob.runtime import STEP_CONTAINERS, pod_spec_of, step_of

AGENT = "OpenAPI-Generator/"
"""How its User-Agent begins. It has that from Kubernetes' Python client."""


def readable(kind: Kind, obj: Json, *, by_name: bool) -> Json:
    if kind is POD and keys.JOBSET_NAME in labels_of(obj):
        return obj | {"spec": edit_containers(obj["spec"], _with_device, STEP_CONTAINERS.values())}
    if kind not in (TRAINING_RUNTIME, CLUSTER_TRAINING_RUNTIME):
        return obj
    if by_name:  # In a list, it passes over a runtime without this label.
        obj = with_metadata(obj, labels={keys.FRAMEWORK: "unknown", **labels_of(obj)})
    jobs = [_edited(job) if step_of(job) else job for job in obj["spec"]["template"]["spec"]["replicatedJobs"]]
    return _set(_set(obj, "spec.mlPolicy", obj["spec"].get("mlPolicy", {})), "spec.template.spec.replicatedJobs", jobs)


def without_additions(kind: Kind, written: Json, stored: Json) -> Json:
    """A client that edits what it has read sends the neutral values back, and they are not to be stored."""
    shown = readable(kind, stored, by_name=True)
    return written if shown is stored else dict(_restored(written, shown, stored))


def _restored(written: Any, shown: Any, stored: Any) -> Any:
    if shown == stored:
        return written
    if written == shown:
        return stored
    if isinstance(written, dict) and isinstance(shown, dict):
        parts = {field: _restored(part, shown.get(field), (stored or {}).get(field)) for field, part in written.items()}
        return {field: part for field, part in parts.items() if part is not None}
    if isinstance(written, list) and isinstance(shown, list):
        names = (item.get("name", "") if isinstance(item, dict) else "" for item in written)
        return [_restored(item, named(shown, n), named(stored, n)) for item, n in zip(written, names, strict=True)]
    return written


def _edited(job: Json) -> Json:
    def edit(container: Json) -> Json:
        return _with_device(container) | {"image": container.get("image") or "none"}

    return _set(job, "template.spec.template.spec", edit_containers(pod_spec_of(job), edit, [NODE]))


def _with_device(container: Json) -> Json:
    """Any limits must name a device that it knows, or CPUs, and at most one size of MIG slice."""
    limits = dig(container, "resources", "limits")
    if limits is None:
        return container
    slices = sum(resource.startswith("nvidia.com/mig-") for resource in limits)
    if slices == 1 or (not slices and limits.keys() & {"cpu", "google.com/tpu", "huawei.com/Ascend910"}):
        return container
    return _set(container, "resources.limits", {keys.GPU: "0"} | limits)


def _set(document: Json, path: str, value: object) -> Json:
    field, _, rest = path.partition(".")
    return document | {field: _set(document[field], rest, value) if rest else value}
