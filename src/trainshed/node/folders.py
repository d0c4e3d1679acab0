"""Where the node keeps things. Folders are named by uid, so a new job never meets an old namesake's files."""

from dataclasses import dataclass
from pathlib import Path

from trainshed.api import keys
from trainshed.api.objects import Json, labels_of, name_of, namespace_of, uid_of


@dataclass(frozen=True)
class Folders:
    home: Path

    @property
    def pods(self) -> Path:
        return self.home / "pods"

    def pod(self, pod: Json) -> Path:
        return self.pods / uid_of(pod)

    def work(self, pod: Json) -> Path:
        return self.pod(pod) / "work"

    def control(self, pod: Json) -> Path:
        """What `trainshed.training` reads: the notice, and where and how to report."""
        return self.pod(pod) / "control"

    def scratch(self, pod: Json) -> Path:
        """What a pod needs only while it runs: its volumes and its Python."""
        return self.pod(pod) / "scratch"

    def volumes(self, pod: Json) -> Path:
        return self.scratch(pod) / "volumes"

    @property
    def claims(self) -> Path:
        return self.home / "claims"

    def claim(self, claim: Json) -> Path:
        return self.claims / uid_of(claim)

    def host(self, pod: Json, hostname: str) -> Path:
        """The link by which `trainshed-rsh` finds the pod of that name in this pod's attempt."""
        labels = labels_of(pod)
        return self.home / "hosts" / f"{labels.get(keys.JOB_UID)}-{labels.get(keys.ATTEMPT)}-{hostname}"

    def checkpoints(self, namespace: str, job_name: str, job_uid: str) -> Path:
        return self.home / "checkpoints" / namespace / f"{job_name}-{job_uid[-8:]}"

    def checkpoints_of(self, pod: Json) -> Path:
        labels = labels_of(pod)
        job_name, job_uid = labels.get(keys.JOB_NAME, name_of(pod)), labels.get(keys.JOB_UID, uid_of(pod))
        return self.checkpoints(namespace_of(pod), job_name, job_uid)
