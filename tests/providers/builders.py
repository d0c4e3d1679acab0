import msgspec

from trainshed.api.models.provisioner import Provisioner
from trainshed.providers import Owner, Supplier

OWNER = Owner("cluster-1", "gpu")
LABELS = {"trainshed.dev/pool": "gpu"}
JOIN_TOKEN = "abcdef.0123456789abcdef"
SCRIPT = (
    f"#!/bin/sh\njoin --token {JOIN_TOKEN} --node-labels ${{TRAINSHED_NODE_LABELS}} --name $TRAINSHED_MACHINE $HOME\n"
)
SHAPE = {"resources": {"cpu": 8, "memory": "32Gi", "nvidia.com/gpu": 4}}


def script_of(machine):
    labels = f"trainshed.dev/pool=gpu,trainshed.dev/machine={machine}"
    return f"#!/bin/sh\njoin --token {JOIN_TOKEN} --node-labels {labels} --name {machine} $HOME\n"


def supplier(kind, settings, credentials, *, owner=OWNER, programs=None, spot=False):
    document = {"type": kind, "nodeShape": SHAPE, "spot": spot, kind: settings}
    return Supplier(msgspec.convert(document, Provisioner), owner, credentials, programs)


async def powers(source):
    return {name: [instance.power for instance in found] for name, found in (await source.list()).items()}
