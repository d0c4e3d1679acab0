"""From a Pod object to the processes that stand for it on this machine."""

import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal

from trainshed import accounts
from trainshed.accounts import Account
from trainshed.api import keys, pods, quantity, submission
from trainshed.api.kinds import SECRET
from trainshed.api.objects import Json, dig, labels_of, namespace_of, owner_of, uid_of
from trainshed.api.submission import Submission
from trainshed.cluster.interface import Cluster
from trainshed.node import mpi
from trainshed.node.cgroups import Cgroups, Limits
from trainshed.node.environment import Belongings, declared_variables, expand
from trainshed.node.errands import errand
from trainshed.node.folders import Folders
from trainshed.node.plan import POD_MARK, CannotStart, Container, Entry, Mount, Plan
from trainshed.node.probes import probe_of
from trainshed.node.pylayer import Python, Pythons, layer
from trainshed.node.volumes import Volumes

# A job submitted from inside another job must not join that one's rendezvous, or report as that one.
_NEVER_INHERITED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_NEVER_INHERITED_PREFIXES = ("PET_", "TORCHELASTIC_", "KUBEFLOW_TRAINER_SERVER_")

_FETCHED = {"dataset-initializer": Path("/workspace/dataset"), "model-initializer": Path("/workspace/model")}
_SDK_ENDING = re.compile(r'(printf "%s" "\$SCRIPT" > ")([^/"]+"\n\w+ ")([^/"]+")\Z')
_SDK_PIP_LOG = 'LOG_FILE="pip_install.log"'


def fetched_folder(container: Json) -> Path | None:
    """Where the container puts what it fetches, if it would run one of Kubeflow's initializer images."""
    return None if container.get("command") else _FETCHED.get(container["name"])


def command_of(container: Json) -> list[str]:
    """Empty where only the image knows what to run."""
    if container.get("command"):
        return [*container["command"], *(container.get("args") or ())]
    folder = fetched_folder(container)
    return [sys.executable, "-P", "-m", "trainshed.initializers", folder.name, str(folder)] if folder else []


@dataclass
class _Draft:
    """What a pod's containers share while they are planned."""

    pod: Json
    account: Account | None
    belongings: Belongings
    sent: Submission
    claims: set[Path] = field(default_factory=set)
    entries: dict[Path, Entry] = field(default_factory=dict)
    pythons: list[Python] = field(default_factory=list)


class Planner:
    def __init__(
        self,
        cluster: Cluster,
        folders: Folders,
        cgroups: Cgroups,
        is_admin: Callable[[str], bool],
        report_url: str,
        default_path: str,
    ) -> None:
        self._cluster, self._folders, self._cgroups, self._is_admin = cluster, folders, cgroups, is_admin
        self._report_url = report_url
        self._base = {"PATH": default_path, "HOME": str(Path.home()), "LANG": "C.UTF-8", "PYTHONUNBUFFERED": "1"}
        self._pythons = Pythons()

    async def plan(self, pod: Json) -> Plan:
        """Raises CannotStart."""
        spec, folders = pod["spec"], self._folders
        belongings = Belongings(self._cluster, owner_of(pod), self._is_admin)
        draft = _Draft(pod, self._account(pod), belongings, _submission(belongings, pod))
        devices = iter(pods.devices_of(pod))
        containers = [
            await self._container(draft, c, "sidecar" if is_sidecar(c) else "init", iter(pods.devices_of(pod)))
            for c in spec.get("initContainers") or ()
        ]
        containers += [await self._container(draft, c, "main", devices) for c in spec["containers"]]
        return Plan(
            folder=folders.pod(pod),
            containers=containers,
            umask=draft.sent.umask,
            grace=pods.grace_of(pod),
            deadline=spec.get("activeDeadlineSeconds"),
            scratch=folders.scratch(pod),
            entries=draft.entries,
            claims=draft.claims,
            account=draft.account,
        )

    def _account(self, pod: Json) -> Account | None:
        if not self._folders.system:
            return None
        if (account := accounts.find(owner_of(pod))) is None:
            raise CannotStart(f'its owner "{owner_of(pod)}" has no account on this machine')
        return account if account.uid else None

    async def _container(
        self, draft: _Draft, container: Json, stage: Literal["init", "sidecar", "main"], devices: Iterator[str]
    ) -> Container:
        pod, command = draft.pod, command_of(container)
        if not command:
            raise CannotStart(f"container {container['name']} has no command, and no image is run on this machine")
        requests = pods.requests({"containers": [container]})
        own_devices = list(islice(devices, requests.get(keys.GPU, 0)))
        declared = self._job_variables(pod) | declared_variables(draft.belongings, pod, container)
        # torchrun's `auto` counts what CUDA sees, or else all of the machine's CPUs, where we mean the pod's share.
        if declared.get("PET_NPROC_PER_NODE") == "auto":
            declared["PET_NPROC_PER_NODE"] = str(len(own_devices) or math.ceil(requests.get("cpu", 1) / 1000) or 1)
        environment = self._base | _login(draft.account) | _inherited(draft.sent, own_devices) | declared
        mounts = Volumes(draft.belongings, self._folders, pod, draft.entries, draft.claims).mounts(container, declared)
        fetched = fetched_folder(container) if declared.get("STORAGE_URI") else None
        if fetched and not any(fetched.is_relative_to(mount.target) for mount in mounts):
            raise CannotStart(
                f"container {container['name']} has no volume to fetch into; mount one at {fetched.parent}"
            )
        if in_mpi := mpi.takes_part(container):
            draft.entries |= mpi.entries(self._folders, pod)
            mounts += mpi.mounts(self._folders, pod, mounts, Path(environment["HOME"]))
            path = f"{environment['PATH']}:{mpi.programs(self._folders, pod)}"
            environment = mpi.variables() | environment | {"PATH": path}
        if container.get("command") and not draft.sent.in_folder:
            environment |= await self._own_python(draft, environment)
        folder, in_volume = await self._working_folder(draft, container, mounts)
        environment |= {"CUDA_VISIBLE_DEVICES": ",".join(own_devices), POD_MARK: uid_of(pod), "PWD": folder}
        argv = [expand(word, declared) for word in command]
        if folder != str(private := self._folders.work(pod)):
            argv[-1] = _with_sdk_files_in(private, argv[-1])
        return Container(
            container["name"],
            stage,
            argv,
            environment,
            folder,
            self._cgroups.child(f"{uid_of(pod)}-{container['name']}", _limits(pod, container)),
            makes_folder=in_volume,
            mounts=self._with_own_folders(pod, mounts),
            startup=probe_of(container, "startupProbe"),
            readiness=probe_of(container, "readinessProbe"),
            serves_rsh=in_mpi,
            has_terminal=any(variable["name"] == keys.TERMINAL for variable in container.get("env") or ()),
        )

    def _job_variables(self, pod: Json) -> dict[str, str]:
        control, labels = self._folders.control(pod), labels_of(pod)
        return {
            "TRAINSHED_CHECKPOINT_DIR": str(self._folders.checkpoints_of(pod)),
            "TRAINSHED_CONTROL_DIR": str(control),
            "PET_RDZV_ID": f"{labels.get(keys.JOB_UID)}-{labels.get(keys.ATTEMPT)}",
            "KUBEFLOW_TRAINER_SERVER_URL": self._report_url,
            "KUBEFLOW_TRAINER_SERVER_CA_CERT": str(control / "ca.crt"),
            "KUBEFLOW_TRAINER_SERVER_TOKEN": str(control / "token"),
        }

    async def _own_python(self, draft: _Draft, environment: dict[str, str]) -> dict[str, str]:
        python = await self._pythons.on_path(draft.account, environment)
        if python is None:
            return {}
        if python not in draft.pythons:
            draft.pythons.append(python)
        top = self._folders.scratch(draft.pod) / f"python-{draft.pythons.index(python)}"
        entries, variables = layer(python, top, environment["PATH"])
        draft.entries |= entries
        return variables

    async def _working_folder(self, draft: _Draft, container: Json, mounts: list[Mount]) -> tuple[str, bool]:
        """The folder, and whether it is in a volume."""
        sent, private, named = draft.sent, str(self._folders.work(draft.pod)), container.get("workingDir")
        if sent.in_folder or not named:
            return sent.folder if sent.in_folder else private, False
        folder = Path(os.path.normpath(os.path.join(sent.folder or private, named)))
        if any(folder.is_relative_to(mount.target) for mount in mounts):
            return str(folder), True
        # A relative one is meant for the submitter's folder. Any other that is missing here belongs to the image.
        is_meant = (sent.folder and not os.path.isabs(named)) or await errand(draft.account, os.path.isdir, str(folder))
        return str(folder) if is_meant else private, False

    def _with_own_folders(self, pod: Json, mounts: list[Mount]) -> list[Mount]:
        """In the order of mounting. A volume at /tmp or /var must not hide what the pod's variables point to."""
        if not mounts:
            return []
        folders = self._folders
        needed = [folders.pods, folders.checkpoints_of(pod)]
        if any(mount.target == mpi.SESSION for mount in mounts):
            needed.append(folders.host(pod, "").parent)
        hiding = [mount.target for mount in mounts if mount.source != mount.target or mount.read_only]
        kept = [Mount(path, path) for path in needed if any(map(path.is_relative_to, hiding))]
        return sorted([*mounts, *kept], key=lambda mount: len(mount.target.parts))


def is_sidecar(init_container: Json) -> bool:
    return init_container.get("restartPolicy") == "Always"


def _submission(belongings: Belongings, pod: Json) -> Submission:
    own = belongings.get(SECRET, submission.secret_name(labels_of(pod).get(keys.JOB_UID, "")), namespace_of(pod))
    profile = belongings.get(SECRET, submission.profile_name(owner_of(pod)), submission.PROFILES)
    return submission.read(own or profile or {})


def _login(account: Account | None) -> dict[str, str]:
    if account is None:
        return {}
    return {"HOME": account.home, "USER": account.name, "LOGNAME": account.name, "SHELL": account.shell}


def _limits(pod: Json, container: Json) -> Limits:
    """Memory cannot be taken back as CPU time can, so with no limit a container is held to what it asked for."""

    def amount(resource: str, *bounds: str) -> int:
        found = (dig(spec, "resources", bound, resource) for spec in (container, pod["spec"]) for bound in bounds)
        return quantity.parse(next(filter(None, found), 0), resource)

    return Limits(amount("memory", "limits", "requests"), amount("cpu", "limits"), amount("cpu", "requests", "limits"))


def _inherited(sent: Submission, devices: list[str]) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in sent.environment.items()
        if name not in (*_NEVER_INHERITED, keys.TERMINAL) and not name.startswith(_NEVER_INHERITED_PREFIXES)
    }
    if "NVIDIA_VISIBLE_DEVICES" in inherited:
        inherited["NVIDIA_VISIBLE_DEVICES"] = ",".join(devices) or "none"
    return inherited


def _with_sdk_files_in(private: Path, script: str) -> str:
    """Kubeflow's SDK saves a function in the working folder, under the name of the user's file that defines it."""
    prefix = re.sub(r'([\\"$`])', r"\\\1", f"{private}/")
    script, is_sdk = _SDK_ENDING.subn(lambda parts: prefix.join(parts.groups()), script)
    return script.replace(_SDK_PIP_LOG, _SDK_PIP_LOG.replace('="', f'="{prefix}'), 1) if is_sdk else script
