"""A pod's spec, as of Kubernetes 1.34. No defaults are stored here, so a template stays as its author wrote it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from trainshed.api import keys, quantity
from trainshed.api.errors import Cause
from trainshed.api.model import Advice, Faults, Model, distinct, matching, nearest, refused, repeats
from trainshed.api.models.meta import (
    Amounts,
    Count,
    DnsLabel,
    Int32,
    LabelKey,
    Labels,
    LabelValue,
    Name,
    Port,
    Positive,
    Reference,
    Requirement,
    TemplateMeta,
    Text,
    Time,
    exceeds,
)
from trainshed.api.models.volumes import FieldRef, KeyRef, OptionalReference, ResourceFieldRef, Volume, VolumeMount
from trainshed.api.objects import Json

NoClaims = Annotated[
    Any, refused(f"dynamic resource allocation (DRA) is not supported; ask for {keys.GPU} in the container's limits")
]
Variable = Annotated[str, matching(r"[ -<>-~]+", 'printable ASCII with no "=" in it')]
Effect = Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]


class UnknownResource(Cause):
    """No node has such a resource, though a queue could still keep count of it."""


class Resources(Model):
    requests: Amounts | None = None
    """What is set aside, and counted against quota."""
    limits: Amounts | None = None
    """The most that may be used. A limit also stands in for a missing request."""
    claims: NoClaims = None

    def faults(self) -> Faults:
        requests, limits = self.requests or {}, self.limits or {}
        for side, amounts in (("requests", requests), ("limits", limits)):
            for resource, amount in amounts.items():
                if resource == "pods":
                    yield Cause(f"{side}[pods]", "is counted by the queue, one for each pod; remove it")
                elif "/" not in resource and resource != "cpu" and not quantity.is_bytes(resource):
                    meant = keys.GPU if "gpu" in resource.lower() else nearest(resource, ("cpu", "memory"))
                    fix = meant or f"cpu, memory, ephemeral-storage or a name with a domain, such as {keys.GPU}"
                    yield UnknownResource(f"{side}[{resource}]", f"is not a resource; write {fix}")
                elif resource == "memory" and str(amount).endswith("m"):
                    yield Advice(f"{side}[memory]", f"{amount} is in thousandths of a byte; for mebibytes write Mi")
        for resource, limit in limits.items():
            if resource in requests and exceeds(requests[resource], limit, resource):
                yield Cause(
                    f"requests[{resource}]",
                    f"{requests[resource]} is above the limit of {limit}; lower the request or raise the limit",
                )


class EnvSource(Model):
    field_ref: FieldRef | None = None
    resource_field_ref: ResourceFieldRef | None = None
    config_map_key_ref: KeyRef | None = None
    secret_key_ref: KeyRef | None = None
    file_key_ref: Json | None = None

    def faults(self) -> Faults:
        if sum(getattr(self, source) is not None for source in self.__struct_fields__) != 1:
            yield Cause("", "needs exactly one of fieldRef, resourceFieldRef, configMapKeyRef and secretKeyRef")


class EnvVar(Model):
    name: Variable
    value: Text | None = None
    """`$(NAME)` stands for an earlier variable, and `$$` for a dollar sign."""
    value_from: EnvSource | None = None

    def faults(self) -> Faults:
        if self.value and self.value_from:
            yield Cause("valueFrom", "cannot be given together with value; keep one of the two")


class EnvFrom(Model):
    prefix: Variable | None = None
    config_map_ref: OptionalReference | None = None
    secret_ref: OptionalReference | None = None

    def faults(self) -> Faults:
        if (self.config_map_ref is None) == (self.secret_ref is None):
            yield Cause("", "needs exactly one of configMapRef and secretRef")


class ContainerPort(Model):
    container_port: Port
    name: str | None = None
    protocol: Literal["TCP", "UDP", "SCTP"] | None = None
    host_port: Annotated[int, Meta(ge=0, le=65535)] | None = None
    host_ip: str | None = field(name="hostIP", default=None)


class Exec(Model):
    command: Annotated[list[Text], Meta(min_length=1)]


class TcpSocket(Model):
    port: Port | str
    host: str | None = None


class Header(Model):
    name: str
    value: str


class HttpGet(TcpSocket):
    path: str | None = None
    scheme: Literal["HTTP", "HTTPS"] | None = None
    http_headers: list[Header] | None = None


class Action(Model):
    exec: Exec | None = None
    http_get: HttpGet | None = None
    tcp_socket: TcpSocket | None = None


class Probe(Action):
    grpc: Json | None = None
    initial_delay_seconds: Count | None = None
    timeout_seconds: Count | None = None
    period_seconds: Count | None = None
    success_threshold: Count | None = None
    failure_threshold: Count | None = None
    termination_grace_period_seconds: Count | None = None

    def faults(self) -> Faults:
        if sum(action is not None for action in (self.exec, self.http_get, self.tcp_socket, self.grpc)) != 1:
            yield Cause("", "needs exactly one of exec, httpGet, tcpSocket and grpc")


class Hook(Action):
    sleep: Json | None = None


class Lifecycle(Model):
    post_start: Hook | None = None
    pre_stop: Hook | None = None
    stop_signal: str | None = None


class SecurityContext(Model):
    run_as_user: Count | None = None
    run_as_group: Count | None = None
    run_as_non_root: bool | None = None
    app_armor_profile: Json | None = None
    se_linux_options: Json | None = None
    seccomp_profile: Json | None = None
    windows_options: Json | None = None


class ContainerSecurityContext(SecurityContext):
    allow_privilege_escalation: bool | None = None
    capabilities: Json | None = None
    privileged: bool | None = None
    proc_mount: str | None = None
    read_only_root_filesystem: bool | None = None


class PodSecurityContext(SecurityContext):
    fs_group: Count | None = None
    fs_group_change_policy: str | None = None
    se_linux_change_policy: str | None = None
    supplemental_groups: list[Count] | None = None
    supplemental_groups_policy: str | None = None
    sysctls: list[Json] | None = None


class ContainerPatch(Model):
    """The fields of a container that a TrainJob may set in its runtime's."""

    name: DnsLabel
    env: list[EnvVar] | None = None
    volume_mounts: Annotated[list[VolumeMount], distinct("mount_path")] | None = None
    security_context: ContainerSecurityContext | None = None


class Container(ContainerPatch):
    image: Text | None = None
    """The embedded node runs processes, and does not use it."""
    command: list[Text] | None = None
    """The program and its first arguments, one to an entry. No shell reads them."""
    args: list[Text] | None = None
    working_dir: Text | None = None
    env_from: list[EnvFrom] | None = None
    resources: Resources | None = None
    ports: list[ContainerPort] | None = None
    readiness_probe: Probe | None = None
    liveness_probe: Probe | None = None
    startup_probe: Probe | None = None
    lifecycle: Lifecycle | None = None
    restart_policy: Literal["Always", "OnFailure", "Never"] | None = None
    """`Always` makes an init container a sidecar, which runs beside the others."""
    restart_policy_rules: list[Json] | None = None
    resize_policy: list[Json] | None = None
    volume_devices: list[Json] | None = None
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    termination_message_path: Text | None = None
    termination_message_policy: Literal["File", "FallbackToLogsOnError"] | None = None
    stdin: bool | None = None
    stdin_once: bool | None = None
    tty: bool | None = None


class Taint(Model):
    key: LabelKey
    effect: Effect
    value: LabelValue | None = None
    time_added: Time | None = None


class Toleration(Model):
    key: str | None = None
    operator: Literal["Equal", "Exists", ""] | None = None
    value: LabelValue | None = None
    effect: Literal[Effect, ""] | None = None
    toleration_seconds: int | None = None

    def faults(self) -> Faults:
        if not self.key and self.operator != "Exists":
            yield Cause("operator", "must be Exists when there is no key; name a key, or use Exists for every taint")
        if self.value and self.operator == "Exists":
            yield Cause("value", "has no meaning with the operator Exists; remove it, or use Equal")
        if self.toleration_seconds is not None and self.effect != "NoExecute":
            yield Cause("effect", "must be NoExecute when tolerationSeconds is set")


class NodeRequirement(Requirement):
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]  # type: ignore[assignment]

    def faults(self) -> Faults:
        yield from super().faults()
        if self.operator in ("Gt", "Lt") and [v.removeprefix("-").isdecimal() for v in self.values or ()] != [True]:
            yield Cause("values", f'must be one whole number with the operator {self.operator}, as in ["4"]')


class NodeTerm(Model):
    match_expressions: list[NodeRequirement] | None = None
    match_fields: list[NodeRequirement] | None = None


class NodeTerms(Model):
    node_selector_terms: Annotated[list[NodeTerm], Meta(min_length=1)]


class PreferredTerm(Model):
    weight: Annotated[int, Meta(ge=1, le=100)]
    preference: NodeTerm


class NodeAffinity(Model):
    required_during_scheduling_ignored_during_execution: NodeTerms | None = None
    preferred_during_scheduling_ignored_during_execution: list[PreferredTerm] | None = None


class PodAffinity(Model):
    required_during_scheduling_ignored_during_execution: list[Json] | None = None
    preferred_during_scheduling_ignored_during_execution: list[Json] | None = None


class Affinity(Model):
    node_affinity: NodeAffinity | None = None
    pod_affinity: PodAffinity | None = None
    pod_anti_affinity: PodAffinity | None = None


class Gate(Model):
    name: LabelKey


class PodFields(Model, kw_only=True):
    """The fields of a pod, apart from containers, that a TrainJob may set in its runtime's."""

    node_selector: Labels | None = None
    """Only nodes that have all of these labels are used."""
    affinity: Affinity | None = None
    tolerations: list[Toleration] | None = None
    scheduling_gates: list[Gate] | None = None
    volumes: Annotated[list[Volume], distinct("name")] | None = None
    service_account_name: str | None = None
    image_pull_secrets: list[Reference] | None = None
    security_context: PodSecurityContext | None = None
    termination_grace_period_seconds: Count | None = None
    """Seconds between SIGTERM and SIGKILL."""


class PodSpec(PodFields):
    containers: Annotated[list[Container], Meta(min_length=1)]
    init_containers: list[Container] | None = None
    """Run in order, each to its end, before the containers start."""
    ephemeral_containers: list[Json] | None = None
    restart_policy: Literal["Always", "OnFailure", "Never"] | None = None
    active_deadline_seconds: Positive | None = None
    resources: Resources | None = None
    overhead: Amounts | None = None
    resource_claims: NoClaims = None
    node_name: Name | None = None
    scheduler_name: str | None = None
    priority_class_name: str | None = None
    priority: Int32 | None = None
    preemption_policy: Literal["PreemptLowerPriority", "Never"] | None = None
    topology_spread_constraints: list[Json] | None = None
    hostname: DnsLabel | None = None
    subdomain: DnsLabel | None = None
    hostname_override: Name | None = None
    set_hostname_as_fqdn: bool | None = field(name="setHostnameAsFQDN", default=None)
    host_aliases: list[Json] | None = None
    dns_policy: Literal["ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"] | None = None
    dns_config: Json | None = None
    host_network: bool | None = None
    host_ipc: bool | None = field(name="hostIPC", default=None)
    host_pid: bool | None = field(name="hostPID", default=None)
    host_users: bool | None = None
    share_process_namespace: bool | None = None
    service_account: str | None = None
    automount_service_account_token: bool | None = None
    enable_service_links: bool | None = None
    runtime_class_name: str | None = None
    readiness_gates: list[Json] | None = None
    os: Json | None = None

    def faults(self) -> Faults:
        groups = {"initContainers": self.init_containers or (), "containers": self.containers}
        return repeats((f"{key}[{i}].name", c.name) for key, group in groups.items() for i, c in enumerate(group))


class PodTemplate(Model):
    spec: PodSpec
    metadata: TemplateMeta | None = None
