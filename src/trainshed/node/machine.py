"""This machine, as a Node object."""

import os
import platform
import re
import shutil
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from trainshed.api import keys, quantity
from trainshed.api.objects import Json, with_condition
from trainshed.node import gpus
from trainshed.node.cgroups import Cgroups

MOST_PODS = 1000


@dataclass(frozen=True)
class Machine:
    cpus: int
    memory: int
    disk: int
    devices: list[str]
    cgroups: Cgroups

    @classmethod
    def measure(cls, home: Path, *, declared_gpus: int | None, declared_cpus: int | None) -> Machine:
        cpus = declared_cpus or len(os.sched_getaffinity(0))
        memory, disk = psutil.virtual_memory().total, shutil.disk_usage(home).total
        return cls(cpus, memory, disk, gpus.devices(declared_gpus), Cgroups.find())

    def node(self, old: Json | None, now: float) -> Json:
        """The Node, keeping the name that it had and whatever labels and taints an administrator gave it."""
        node = old or {"apiVersion": "v1", "kind": "Node", "metadata": {"name": _host_name()}, "spec": {}}
        metadata = node["metadata"]
        architecture = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
        labels = {keys.HOSTNAME: metadata["name"], "kubernetes.io/os": "linux", "kubernetes.io/arch": architecture}
        amounts = {"cpu": self.cpus * 1000, "memory": self.memory, "ephemeral-storage": self.disk, "pods": MOST_PODS}
        amounts[keys.GPU] = len(self.devices)
        capacity = {resource: quantity.render(amount, resource) for resource, amount in amounts.items()}
        metadata = metadata | {
            "labels": metadata.get("labels", {}) | labels,
            "annotations": metadata.get("annotations", {})
            | {keys.DEVICES: ",".join(self.devices), keys.ENFORCED: ",".join(self.cgroups.enforced)},
        }
        status = node.get("status", {}) | {"capacity": capacity, "allocatable": capacity}
        return with_condition(node | {"metadata": metadata, "status": status}, "Ready", True, "Ready", "", now)


def _host_name() -> str:
    return re.sub("[^a-z0-9]+", "-", socket.gethostname().partition(".")[0].lower())[:63].strip("-") or "localhost"
