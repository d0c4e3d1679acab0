"""From a Pod object to the processes that stand for it on this machine."""

import math
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Literal

from trainshed.api import keys, pods, submission
from trainshed.api.kinds import SECRET
from trainshed.api.objects import Json, annotations_of, labels_of, namespace_of, uid_of
from trainshed.api.submission import Submission
from trainshed.cluster.interface import Cluster
from trainshed.node.environment import CannotStart, declared_variables, expand
from trainshed.node.folders import Folders
from trainshed.node.plan import POD_MARK, Container, Plan

# A job submitted from inside another job must not join that one's rendezvous, or report as that one.
_NEVER_INHERITED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_NEVER_INHERITED_PREFIXES = ("PET_", "TORCHELASTIC_", "KUBEFLOW_TRAINER_SERVER_")


class Planner:
    def __init__(self, cluster: Cluster, folders: Folders, report_url: str, default_path: str) -> None:
        self._cluster, self._folders = cluster, folders
        self._report_url = report_url
        self._base = {"PATH": default_path, "HOME": str(Path.home()), "LANG": "C.UTF-8", "PYTHONUNBUFFERED": "1"}

    def plan(self, pod: Json) -> Plan:
        """Raises CannotStart."""
        spec, sent = pod["spec"], self._submission(pod)
        devices = iter(pods.devices_of(pod))
        containers = [
            self._container(pod, sent, c, "sidecar" if c.get("restartPolicy") else "init", iter(pods.devices_of(pod)))
            for c in spec.get("initContainers") or ()
        ]
        containers += [self._container(pod, sent, c, "main", devices) for c in spec["containers"]]
        deadline = spec.get("activeDeadlineSeconds")
        return Plan(self._folders.pod(pod), containers, sent.umask, pods.grace_of(pod), deadline)

    def _submission(self, pod: Json) -> Submission:
        own = submission.secret_name(labels_of(pod).get(keys.JOB_UID, ""))
        profile = submission.profile_name(annotations_of(pod).get(keys.OWNER, ""))
        secret = self._cluster.get(SECRET, own, namespace_of(pod))
        return submission.read(secret or self._cluster.get(SECRET, profile, submission.PROFILES) or {})

    def _container(
        self,
        pod: Json,
        sent: Submission,
        container: Json,
        stage: Literal["init", "sidecar", "main"],
        devices: Iterator[str],
    ) -> Container:
        if not container.get("command"):
            raise CannotStart(f"container {container['name']} has no command, and no image is run on this machine")
        requests = pods.requests({"containers": [container]})
        own_devices = list(islice(devices, requests.get(keys.GPU, 0)))
        declared = self._job_variables(pod) | declared_variables(self._cluster, pod, container)
        # torchrun's `auto` counts what CUDA sees, or else all of the machine's CPUs, where we mean the pod's share.
        if declared.get("PET_NPROC_PER_NODE") == "auto":
            declared["PET_NPROC_PER_NODE"] = str(len(own_devices) or math.ceil(requests.get("cpu", 1) / 1000) or 1)
        inherited = {
            name: value
            for name, value in sent.environment.items()
            if name not in _NEVER_INHERITED and not name.startswith(_NEVER_INHERITED_PREFIXES)
        }
        folder = self._working_folder(pod, sent, container)
        enforced = {"CUDA_VISIBLE_DEVICES": ",".join(own_devices), POD_MARK: uid_of(pod), "PWD": folder}
        if "NVIDIA_VISIBLE_DEVICES" in inherited:
            enforced["NVIDIA_VISIBLE_DEVICES"] = ",".join(own_devices) or "none"
        argv = [expand(word, declared) for word in (*container["command"], *(container.get("args") or ()))]
        return Container(container["name"], stage, argv, self._base | inherited | declared | enforced, folder)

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

    def _working_folder(self, pod: Json, sent: Submission, container: Json) -> str:
        if sent.in_folder:
            return sent.folder
        private = str(self._folders.work(pod))
        named = container.get("workingDir")
        return os.path.normpath(os.path.join(sent.folder or private, named)) if named else private
