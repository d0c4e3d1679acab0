"""The built-in kinds of Kubernetes that jobs use or leave behind."""

import base64
from typing import Annotated, Literal

from msgspec import field

from trainshed.api.changes import frozen
from trainshed.api.errors import Cause
from trainshed.api.model import Faults, Model, Open, checked, repeats
from trainshed.api.models.meta import (
    MIB,
    Amounts,
    Count,
    DnsLabel,
    HostLabel,
    Int32,
    Labels,
    ObjectMeta,
    Port,
    Resource,
    Status,
    Time,
)
from trainshed.api.models.pod import PodSpec, Taint
from trainshed.api.models.volumes import FILE_NAME_RULE, ClaimSpec, is_file_name
from trainshed.api.objects import Json, labels_of, with_metadata

_RECREATE = "delete the object and create it again"


class NamespaceMeta(ObjectMeta):
    name: DnsLabel | None = None


class NamespaceSpec(Model):
    finalizers: list[str] | None = None


class Namespace(Resource, kw_only=True):
    """A scope for the names of jobs, LocalQueues and the objects that they use."""

    metadata: NamespaceMeta
    spec: NamespaceSpec | None = None
    status: Status | None = None

    def stored(self, doc: Json) -> Json:
        named = {"kubernetes.io/metadata.name": self.metadata.name} if self.metadata.name else {}
        return with_metadata(doc, labels={**labels_of(doc), **named}) | {"status": {"phase": "Active"}}


class NodeSpec(Model):
    taints: list[Taint] | None = None
    unschedulable: bool | None = None
    """True keeps new pods off the node, and leaves those that are running."""
    provider_id: str | None = field(name="providerID", default=None)
    external_id: str | None = field(name="externalID", default=None)
    pod_cidr: str | None = field(name="podCIDR", default=None)
    pod_cidrs: list[str] | None = field(name="podCIDRs", default=None)
    config_source: Json | None = None


class NodeStatus(Status):
    capacity: Amounts | None = None
    allocatable: Amounts | None = None
    """What pods may use."""


class Node(Resource):
    """A machine that runs pods."""

    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus | None = None


class PodStatus(Status):
    phase: Literal["Pending", "Running", "Succeeded", "Failed", "Unknown"] | None = None
    container_statuses: list[Json] | None = None
    init_container_statuses: list[Json] | None = None


class Pod(Resource, kw_only=True):
    """One member of a gang: containers that run together on one node."""

    spec: PodSpec
    status: PodStatus | None = None

    def stored(self, doc: Json) -> Json:
        return doc | {"status": {"phase": "Pending"}}

    @staticmethod
    def update_faults(new: Json, old: Json) -> Faults:
        return frozen(new, old, "spec", f"in a pod; {_RECREATE}", but=("tolerations", "schedulingGates"))


def _file_faults(files: dict[str, str]) -> Faults:
    for key in files:
        if not is_file_name(key):
            yield Cause(f"[{key}]", f"the key must be at most 253 {FILE_NAME_RULE}")


def _base64_faults(files: dict[str, str]) -> Faults:
    for key, text in files.items():
        try:
            # As in Kubernetes, the line breaks that the base64 command writes are allowed.
            base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
        except ValueError:
            yield Cause(f"[{key}]", "is not base64; encode it, or give plain text in a Secret's stringData")


Files = Annotated[dict[str, str], checked(_file_faults)]
EncodedFiles = Annotated[Files, checked(_base64_faults)]


def _size_faults(plain: dict[str, str], encoded: dict[str, str]) -> Faults:
    if sum(len(text.encode()) for text in plain.values()) + sum(map(len, encoded.values())) * 3 // 4 > MIB:
        yield Cause("data", "is larger than 1 MiB; put large files on a volume")


def _sealed_faults(new: Json, old: Json) -> Faults:
    for key in ("data", "binaryData", "immutable") if old.get("immutable") else ():
        yield from frozen(new, old, key, f"because immutable is true; {_RECREATE}")


class ConfigMap(Resource):
    """Settings or small files for pods."""

    data: Files | None = None
    binary_data: EncodedFiles | None = None
    immutable: bool | None = None

    def faults(self) -> Faults:
        plain, encoded = self.data or {}, self.binary_data or {}
        yield from repeats((f"binaryData[{key}]", key) for key in (*plain, *encoded))
        yield from _size_faults(plain, encoded)

    @staticmethod
    def update_faults(new: Json, old: Json) -> Faults:
        return _sealed_faults(new, old)


class Secret(Resource):
    """Tokens and keys for pods."""

    data: EncodedFiles | None = None
    """Values in base64."""
    string_data: Files | None = None
    """Values as plain text. They are moved into `data`."""
    type: str = "Opaque"
    immutable: bool | None = None

    def faults(self) -> Faults:
        plain = self.string_data or {}
        return _size_faults(plain, {key: text for key, text in (self.data or {}).items() if key not in plain})

    def stored(self, doc: Json) -> Json:
        encoded = {key: base64.b64encode(text.encode()).decode() for key, text in doc.pop("stringData", {}).items()}
        return doc | {"data": doc.get("data", {}) | encoded} if encoded else doc

    @staticmethod
    def update_faults(new: Json, old: Json) -> Faults:
        yield from _sealed_faults(new, old)
        yield from frozen(new, {"type": "Opaque"} | old, "type", f"once set; {_RECREATE}")


class ServiceMeta(ObjectMeta):
    name: HostLabel | None = None


class ServicePort(Model):
    port: Port
    name: str | None = None
    protocol: Literal["TCP", "UDP", "SCTP"] | None = None
    app_protocol: str | None = None
    target_port: Count | str | None = None
    node_port: Count | None = None


class ServiceSpec(Open):
    selector: Labels | None = None
    ports: list[ServicePort] | None = None
    cluster_ip: str | None = field(name="clusterIP", default=None)
    type: Literal["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"] | None = None
    publish_not_ready_addresses: bool | None = None


class Service(Resource, kw_only=True):
    """Gives a gang's pods their DNS names on Kubernetes."""

    metadata: ServiceMeta
    spec: ServiceSpec = field(default_factory=ServiceSpec)
    status: Status | None = None


class PersistentVolumeClaim(Resource, kw_only=True):
    """Storage that outlives the pods that mount it."""

    spec: ClaimSpec
    status: Status | None = None

    @staticmethod
    def update_faults(new: Json, old: Json) -> Faults:
        return frozen(new, old, "spec", f"in a claim; {_RECREATE}", but=("requests", "volumeAttributesClassName"))


class Event(Resource, kw_only=True):
    """Something that happened to an object."""

    involved_object: dict[str, str]
    type: Literal["Normal", "Warning", ""] | None = None
    reason: str | None = None
    message: str | None = None
    count: Count | None = None
    first_timestamp: Time | None = None
    last_timestamp: Time | None = None
    event_time: Time | None = None
    action: str | None = None
    source: dict[str, str] | None = None
    related: dict[str, str] | None = None
    series: Json | None = None
    reporting_component: str | None = None
    reporting_instance: str | None = None


class PriorityClass(Resource, kw_only=True):
    """A named priority, which pods choose with priorityClassName."""

    value: Int32
    """Higher is more urgent. It cannot change."""
    description: str | None = None
    global_default: bool | None = None
    preemption_policy: Literal["PreemptLowerPriority", "Never"] | None = None

    @staticmethod
    def update_faults(new: Json, old: Json) -> Faults:
        return frozen(new, old, "value", f"once set; {_RECREATE}")
