"""Where the node keeps things. Folders are named by uid, so a new job never meets an old namesake's files.

On a system server a user owns only the last folder of a path, and the server writes nothing inside that. So no link
that a user makes can lead the server anywhere.
"""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trainshed.accounts import Account
from trainshed.api import keys
from trainshed.api.objects import Json, labels_of, name_of, namespace_of, uid_of


@dataclass(frozen=True)
class Folders:
    home: Path
    system: bool = False

    def passage(self, folder: Path) -> None:
        """Make a folder of the server's, through which users can reach what is theirs and list nothing."""
        if folder != self.home and (self.system or not folder.is_dir()):
            self.passage(folder.parent)
            folder.mkdir(exist_ok=True)
            if self.system:
                folder.chmod(0o711)

    def give(self, folder: Path, account: Account | None) -> None:
        """Make a folder that is one user's alone."""
        self.passage(folder.parent)
        folder.mkdir(exist_ok=True)
        if account:
            os.chown(folder, account.uid, account.gid)

    @cached_property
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

    def claimed(self, pod: Json) -> Path:
        """Links to the claims that the pod mounts, which keep their folders from being removed."""
        return self.pod(pod) / "claims"

    def host(self, pod: Json, hostname: str) -> Path:
        """The link by which `trainshed-rsh` finds the pod of that name in this pod's attempt."""
        labels = labels_of(pod)
        return self.home / "hosts" / f"{labels.get(keys.JOB_UID)}-{labels.get(keys.ATTEMPT)}-{hostname}"

    @property
    def all_checkpoints(self) -> Path:
        return self.home / "checkpoints"

    def checkpoints(self, namespace: str, job_name: str, job_uid: str) -> Path:
        return self.all_checkpoints / namespace / f"{job_name}-{job_uid[-8:]}"

    def checkpoints_of(self, pod: Json) -> Path:
        """Of a pod's job, or a Workload's."""
        labels = labels_of(pod)
        job_name, job_uid = labels.get(keys.JOB_NAME, name_of(pod)), labels.get(keys.JOB_UID, uid_of(pod))
        return self.checkpoints(namespace_of(pod), job_name, job_uid)
