"""`task_container_defaults` as a pool's `taskDefaults`, and the Secrets that they refer to."""

import json
import posixpath
import re
from base64 import b64encode
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from trainshed.api import duration, quantity
from trainshed.api.errors import Cause
from trainshed.api.model import Advice, Faults, checked, matching
from trainshed.api.models.meta import Count
from trainshed.api.objects import Json
from trainshed.importers.determined.config import Block, Own, left
from trainshed.importers.objects import given, secret
from trainshed.importers.report import Report

_DEVICES = ("cpu", "cuda", "rocm")
_SHARED_MEMORY, _PREEMPTION_TIMEOUT = 4 * 2**30, 3600
_DOCKER_HUB = "https://index.docker.io/v1/"
_PROPAGATION = {"slave": "HostToContainer", "shared": "Bidirectional"}
_ASSIGNMENT = re.compile(r"[-._a-zA-Z][-._a-zA-Z0-9]*=[^\x00]*")
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASS|PWD|CRED|AUTH|PRIVATE|SIGNATURE|WEBHOOK|DSN|(^|_)(PAT|SAS|PW)(_|$)")
_SECRET_VALUE = re.compile(r"://[^/\s]*@|(key|token|secret|password|pwd|sig)=|-----BEGIN", re.IGNORECASE)


# The next three may hold secrets, so their faults are found here, where no value is quoted.
def _by_device(value: Any) -> Json:
    return {k: v for k, v in value.items() if v} if isinstance(value, dict) else dict.fromkeys(_DEVICES, value)


def _variable_faults(value: Any) -> Faults:
    for at, entries in ({f"[{k}]": v for k, v in value.items()} if isinstance(value, dict) else {"": value}).items():
        if at.strip("[]") not in ("", *_DEVICES) or not isinstance(entries or [], list):
            yield Cause("", "must be a list of NAME=value, or such a list under each of cpu, cuda and rocm")
            return
        for index, entry in enumerate(entries or ()):
            if not (isinstance(entry, str) and _ASSIGNMENT.fullmatch(entry)):
                yield Cause(f"{at}[{index}]", 'must be "NAME=value", with quotes around it if it has ": " in it')


def _auth_faults(value: Any) -> Faults:
    if not isinstance(value, dict) or any(isinstance(part, dict | list | bool | float) for part in value.values()):
        yield Cause("", "must be a mapping with username, password and serveraddress; put quotes around each value")


def _image_faults(value: Any) -> Faults:
    if not all(device in _DEVICES and isinstance(image, str) for device, image in _by_device(value).items()):
        yield Cause("", "must be an image, or one under each of cpu, cuda and rocm")


class BindMount(Block):
    host_path: Annotated[str, matching("/.*", "an absolute path")]
    container_path: Annotated[str, Meta(min_length=1)]
    read_only: bool = False
    propagation: Literal["private", "rprivate", "slave", "rslave", "shared", "rshared"] = "rprivate"


_InRuntime = Annotated[Any, left("put what it says in the template of a ClusterTrainingRuntime")]
_Ports = Annotated[Any, left("ranks connect on any port; allow all traffic between the pool's nodes")]
_Hpc = Annotated[Any, left("jobs are not handed to Slurm or PBS; remove it")]


class Tasks(Block):
    image: Annotated[Any, checked(_image_faults)] = None
    environment_variables: Annotated[Any, checked(_variable_faults)] = None
    registry_auth: Annotated[Any, checked(_auth_faults)] = None
    force_pull_image: bool = False
    shm_size_bytes: Annotated[int, Meta(ge=1, le=quantity.LARGEST)] | None = None
    preemption_timeout: Count | None = None
    network_mode: str = ""
    work_dir: str = ""
    bind_mounts: list[BindMount] = field(default_factory=list)
    add_capabilities: list[str] = field(default_factory=list)
    drop_capabilities: list[str] = field(default_factory=list)
    devices: Annotated[Any, left("install the device's Kubernetes plugin, and ask for it in the jobs' limits")] = None
    startup_hook: Annotated[Any, left("run it at the start of the jobs' command, or build it into the image")] = None
    log_policies: Annotated[Any, left("retries follow exit codes, not logs; use the job's failure policy")] = None
    dtrain_network_interface: Annotated[
        Any, left("pods have interfaces of their own; set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME if they need it")
    ] = None
    kubernetes: Annotated[Any, left("a job gives the size of its pods itself, with --nodes and --gpus")] = None
    cpu_pod_spec: _InRuntime = None
    gpu_pod_spec: _InRuntime = None
    checkpoint_gc_pod_spec: Own = None
    nccl_port_range: _Ports = None
    gloo_port_range: _Ports = None
    slurm: _Hpc = None
    pbs: _Hpc = None

    def faults(self) -> Faults:
        if self.network_mode not in ("", "bridge", "default", "host"):
            yield Advice("network_mode", "is not carried over: pods are on the cluster's network; use host to leave it")


def task_defaults(
    layers: dict[str, Tasks], pool: str, device: str, namespaces: Sequence[str], report: Report
) -> tuple[Json, list[Json]]:
    """`layers` are by their place in the file, and a later one wins. `device` is the kind of slot that the pool has."""
    blocks = list(layers.values())

    def last(key: str, default: Any = None) -> Any:
        values = (getattr(block, key) for block in reversed(blocks))
        return next((value for value in values if value not in (None, "")), default)

    for at, block in layers.items():
        for key in ("image", "environment_variables"):
            values = _by_device(getattr(block, key))
            if others := [other for other, value in values.items() if value != values.get(device)]:
                fix = f"pool {pool} has one for all its jobs, that for {device}; put the others in runtimes"
                report.note(f"{at}.{key}", f"is not carried over for {' and '.join(others)}: {fix}")
    images = [image for block in blocks if (image := _by_device(block.image).get(device))]
    env, hidden = _environment(blocks, device, f"{pool}-env")
    auth = last("registry_auth")
    capabilities = given(
        add=sorted({name.removeprefix("CAP_") for block in blocks for name in block.add_capabilities}),
        drop=sorted({name.removeprefix("CAP_") for block in blocks for name in block.drop_capabilities}),
    )
    defaults = given(
        image=images[-1] if images else None,
        imagePullPolicy="Always" if any(block.force_pull_image for block in blocks) else None,
        imagePullSecrets=[{"name": f"{pool}-registry"}] if auth else None,
        workingDir=last("work_dir"),
        env=env,
        **_mounts(layers, last("work_dir", ""), report),
        securityContext=given(capabilities=capabilities),
        hostNetwork=last("network_mode") == "host" or None,
        sharedMemory=quantity.render(last("shm_size_bytes", _SHARED_MEMORY), "memory"),
        grace=duration.render(last("preemption_timeout", _PREEMPTION_TIMEOUT)),
    )
    secrets = [secret(f"{pool}-env", namespace, hidden) for namespace in namespaces if hidden]
    return defaults, secrets + [_pull_secret(f"{pool}-registry", namespace, auth) for namespace in namespaces if auth]


def _environment(blocks: list[Tasks], device: str, secret_name: str) -> tuple[list[Json], dict[str, str]]:
    """The variables, and the values of those that look like secrets: everyone can read a pool."""
    entries = (entry for block in blocks for entry in _by_device(block.environment_variables).get(device) or ())
    env: list[Json] = []
    hidden = {}
    for name, value in dict(entry.split("=", 1) for entry in entries).items():
        if _SECRET_NAME.search(name.upper()) or _SECRET_VALUE.search(value):
            hidden[name] = value
            env.append({"name": name, "valueFrom": {"secretKeyRef": {"name": secret_name, "key": name}}})
        else:
            # Kubernetes expands $(NAME) and $$, which Docker leaves alone.
            env.append({"name": name, "value": re.sub(r"\$(?=[$(])", "$$", value)})
    return env, hidden


def _mounts(layers: dict[str, Tasks], work_dir: str, report: Report) -> Json:
    by_path = {}
    for at, block in layers.items():
        for index, mount in enumerate(block.bind_mounts):
            if posixpath.isabs(path := posixpath.join(work_dir, mount.container_path)):
                by_path[posixpath.normpath(path)] = mount
            else:
                message = "is not carried over: it is relative to a folder of Determined's; make it absolute"
                report.note(f"{at}.bind_mounts[{index}].container_path", message)
    volumes, mounts = [], []
    for index, (path, mount) in enumerate(by_path.items()):
        name = f"bind-mount-{index}"
        volumes.append({"name": name, "hostPath": {"path": mount.host_path}})
        propagation = _PROPAGATION.get(mount.propagation.removeprefix("r"))
        mounts.append(given(name=name, mountPath=path, readOnly=mount.read_only, mountPropagation=propagation))
    return {"volumes": volumes, "volumeMounts": mounts}


def _pull_secret(name: str, namespace: str, auth: Json) -> Json:
    entry = {key: str(value) for key, value in given(**auth).items()}
    server = entry.pop("serveraddress", _DOCKER_HUB)
    if "username" in entry:
        entry["auth"] = b64encode(f"{entry['username']}:{entry.get('password', '')}".encode()).decode()
    content = {".dockerconfigjson": json.dumps({"auths": {server: entry}})}
    return secret(name, namespace, content, "kubernetes.io/dockerconfigjson")
