"""What a source of machines has to do. Its calls block, and may raise anything."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple, Protocol

# In the one spelling that every cloud allows.
CLUSTER_TAG = "trainshed-cluster"
POOL_TAG = "trainshed-pool"
MACHINE_TAG = "trainshed-machine"

LABELS_VARIABLE = "TRAINSHED_NODE_LABELS"
MACHINE_VARIABLE = "TRAINSHED_MACHINE"


class ProviderError(Exception):
    """The message names the cause."""


class Owner(NamedTuple):
    cluster: str
    pool: str

    @property
    def tags(self) -> dict[str, str]:
        return {CLUSTER_TAG: self.cluster, POOL_TAG: self.pool}


class Order(NamedTuple):
    machine: str
    """Chosen before the launch and recorded, so that asking again cannot make a second machine."""
    node_labels: str
    """As the kubelet's `--node-labels` takes them."""
    script: str


class Power(StrEnum):
    RUNNING = "running"
    """Or on its way there."""
    RECLAIMED = "reclaimed"
    """It is about to be stopped."""
    STOPPED = "stopped"
    ENDED = "ended"


class Instance(NamedTuple):
    id: str
    power: Power
    tags: Mapping[str, str]


class Provider(Protocol):
    def launch(self, order: Order) -> None:
        """With the owner's tags and the machine's. A machine of that name that exists already is a success."""

    def list(self) -> Iterable[Instance]:
        """At least those with the owner's tags."""

    def end(self, instance: Instance) -> None:
        """It need not wait. One that is gone already is a success."""
