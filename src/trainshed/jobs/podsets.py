"""A gang as a Workload's pod sets."""

from trainshed.api.objects import Json, annotations_of
from trainshed.jobs.findings import Findings
from trainshed.jobs.gang import Gang, Role

_PREFIX = "kueue.x-k8s.io/podset-"
_MODES = ("required", "preferred", "unconstrained")
_ANNOTATIONS = {
    **{mode: f"{_PREFIX}{mode}-topology" for mode in _MODES},
    "podSetGroupName": f"{_PREFIX}group-name",
    "podSetSliceRequiredTopology": f"{_PREFIX}slice-required-topology",
    "podSetSliceSize": f"{_PREFIX}slice-size",
}


def pod_sets(gang: Gang) -> list[Json]:
    return [_pod_set(role) for role in gang.roles]


def check_topology(role: Role, findings: Findings) -> None:
    wishes = _wishes(role)

    def refuse(key: str, message: str) -> None:
        findings.refuse(f"{role.template_field}.metadata.annotations[{_ANNOTATIONS[key]}]", message)

    if len(modes := [mode for mode in _MODES if mode in wishes]) > 1:
        refuse(modes[1], f"cannot be combined with {_ANNOTATIONS[modes[0]]}; keep one")
    for key in ("required", "preferred", "podSetSliceRequiredTopology"):
        if wishes.get(key) == "":
            refuse(key, "is empty; name a level of the Topology, such as kubernetes.io/hostname")
    if wishes.get("unconstrained", "true") not in ("true", "false"):
        refuse("unconstrained", 'must be "true" or "false"')
    size = wishes.get("podSetSliceSize")
    if size is not None and "podSetSliceRequiredTopology" not in wishes:
        refuse("podSetSliceSize", f"needs {_ANNOTATIONS['podSetSliceRequiredTopology']} too")
    elif size is not None and size not in map(str, range(1, role.count + 1)):
        refuse("podSetSliceSize", f"must be a whole number from 1 to {role.count}, the number of pods")


def _wishes(role: Role) -> dict[str, str]:
    annotations = annotations_of(role.template)
    return {key: annotations[name] for key, name in _ANNOTATIONS.items() if name in annotations}


def _pod_set(role: Role) -> Json:
    pod_set: Json = {"name": role.name, "count": role.count, "template": role.template}
    if role.min_count < role.count:
        pod_set["minCount"] = role.min_count
    request: Json = _wishes(role)
    if "unconstrained" in request:
        request["unconstrained"] = request["unconstrained"] == "true"
    if "podSetSliceRequiredTopology" in request:
        request["podSetSliceSize"] = int(request.get("podSetSliceSize", role.group_size))
    if request:
        pod_set["topologyRequest"] = request
    return pod_set
