"""What this node cannot honour in a pod, to be said at submission. docs/pods.md has the same as a table."""

import subprocess
from collections.abc import Iterator
from functools import cache

from trainshed.api.errors import Cause
from trainshed.api.objects import Json
from trainshed.node import mpi
from trainshed.node.plan import bare_program
from trainshed.node.planner import command_of
from trainshed.node.volumes import SHARED_MEMORY, SOURCES, wanted_mounts

_NO_EFFECT = {
    "no image is pulled": "imagePullPolicy imagePullSecrets runtimeClassName",
    "pods get no credentials for the API": "serviceAccountName serviceAccount automountServiceAccountToken",
    "containers are ordinary processes of the job's owner": "securityContext hostUsers resizePolicy",
    "pods share this machine's network and names": (
        "ports dnsPolicy dnsConfig subdomain hostnameOverride setHostnameAsFQDN enableServiceLinks"
    ),
    "a container that hangs is left running": "livenessProbe",
    "a container has a log, and no terminal or input": (
        "stdin stdinOnce tty terminationMessagePath terminationMessagePolicy"
    ),
    "all pods run on this one machine": "podAffinity podAntiAffinity topologySpreadConstraints",
    "Trainshed schedules by queue and priority class": "schedulerName priority preemptionPolicy",
    f"a volume is a folder on the server's disk, and {SHARED_MEMORY} is the machine's own": (
        "sizeLimit medium ephemeral recursiveReadOnly"
    ),
    "a claim starts as an empty folder on the server's disk": "volumeName dataSource dataSourceRef storageClassName",
}
_REASONS = {field: reason for reason, fields in _NO_EFFECT.items() for field in fields.split()}
# These hold the user's own keys, or names that mean something else there.
_OPAQUE = frozenset({"metadata", "env", "nodeSelector", "resources", "selector", "network", "podGroupPolicy"})

_REFUSED_IN_POD = {
    "hostAliases": "pods resolve names as this machine does; write the address itself",
    "schedulingGates": "nothing here would open them; remove them, and use `trainshed hold` to keep a job waiting",
    "readinessGates": "nothing here would open them; use a readinessProbe",
    "ephemeralContainers": "they cannot be part of a new pod; remove them",
}
_REFUSED_IN_CONTAINER = {
    "lifecycle": "hooks and stop signals are not supported here; do that work in the command, or on SIGTERM",
    "restartPolicyRules": "a container never restarts alone; use the job's failure policy",
    "volumeDevices": "there are no block volumes here; use volumeMounts",
}
_MACHINE_FOLDERS = ("/", "/proc", "/dev")


def notes(document: Json) -> list[str]:
    """About what a job, a runtime or a claim itself says. A runtime's fields are reported when it is applied."""
    images: set[str] = set()
    first: dict[str, str] = {}
    for path, field, value in _fields(document.get("spec", {}), "spec"):
        if field == "image" and isinstance(value, str):
            images.add(value)
        elif field in _REASONS and value:
            first.setdefault(field, f"{path} has no effect here: {_REASONS[field]}")
    unused = (
        f"image {', '.join(sorted(images))} is not used: on this machine commands run in the submitter's environment"
    )
    return [*([unused] if images else []), *first.values()]


def review(specs: dict[str, Json]) -> list[str]:
    """About the pods that a job will really have, given by the path of their spec."""
    names = {c["name"] for spec in specs.values() for c in _containers(spec) if not command_of(c)}
    return [f"container {name} has no command, so the job will fail: no image is run here" for name in sorted(names)]


def refusals(specs: dict[str, Json]) -> list[Cause]:
    """What would make those pods do something else here than they do on Kubernetes."""
    return [Cause(f"{path}.{field}", message) for path, spec in specs.items() for field, message in _pod_refusals(spec)]


def _pod_refusals(spec: Json) -> Iterator[tuple[str, str]]:
    yield from ((field, message) for field, message in _REFUSED_IN_POD.items() if spec.get(field))
    if spec.get("os", {}).get("name", "linux") != "linux":
        yield "os.name", "this machine runs Linux"
    for volume in spec.get("volumes") or ():
        here = f"volumes[{volume['name']}]"
        for source in sorted(volume.keys() - {"name", *SOURCES}):
            yield f"{here}.{source}", "is not mounted here; mount it on this machine, and use a hostPath volume"
        for projection in volume.get("projected", {}).get("sources") or ():
            for source in sorted(projection.keys() - set(SOURCES)):
                yield f"{here}.projected.sources", f"a {source} is not issued here; use a Secret"
    for group in ("initContainers", "containers"):
        for container in spec.get(group) or ():
            for field, message in _container_refusals(spec, container):
                yield f"{group}[{container['name']}].{field}", message


def _container_refusals(spec: Json, container: Json) -> Iterator[tuple[str, str]]:
    yield from ((field, message) for field, message in _REFUSED_IN_CONTAINER.items() if container.get(field))
    for probe in ("readinessProbe", "startupProbe"):
        if "grpc" in container.get(probe, {}):
            yield f"{probe}.grpc", "is not supported here; use tcpSocket, httpGet or exec"
    for variable in container.get("env") or ():
        if "fileKeyRef" in variable.get("valueFrom", {}):
            yield f"env[{variable['name']}].valueFrom.fileKeyRef", "is not supported here; read the file in the command"
    mounts = list(wanted_mounts(spec, container))
    for path, mount, _ in mounts:
        if path in _MACHINE_FOLDERS:
            yield f"volumeMounts[{path}].mountPath", f"would hide the machine's {path}; choose another folder"
        if mount.get("mountPropagation") == "Bidirectional":
            yield f"volumeMounts[{path}].mountPropagation", "a pod's mounts never reach the machine; remove it"
    if (mounts or mpi.takes_part(container)) and (obstacle := _obstacle_to_mounts()):
        needs = "MPI's hostfile and folders need" if mpi.takes_part(container) else f"any but {SHARED_MEMORY} needs"
        yield (
            "volumeMounts",
            f"{needs} a mount namespace, which this machine refuses ({obstacle}). Allow user namespaces (sysctl "
            "user.max_user_namespaces, and on Ubuntu kernel.apparmor_restrict_unprivileged_userns=0) or give the "
            "server's container CAP_SYS_ADMIN, then restart the server",
        )


@cache
def _obstacle_to_mounts() -> str:
    return subprocess.run(bare_program("mounts"), input="", capture_output=True, text=True).stderr.strip()


def _containers(spec: Json) -> list[Json]:
    return [*(spec.get("initContainers") or ()), *spec["containers"]]


def _fields(value: object, path: str) -> Iterator[tuple[str, str, object]]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _fields(item, f"{path}[{index}]")
    elif isinstance(value, dict):
        for field, inner in value.items():
            yield f"{path}.{field}", field, inner
            if field not in _OPAQUE and field not in _REASONS:
                yield from _fields(inner, f"{path}.{field}")
