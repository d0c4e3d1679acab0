"""The shape of master.yaml in its current format, and what to do about each key that has no counterpart.

Blocks that depend on a `type`, or in which Determined overlooks unknown keys, are read by themselves.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from trainshed.api.errors import Cause
from trainshed.api.model import Advice, Faults, Model, checked
from trainshed.api.models.meta import Count
from trainshed.api.objects import Json

DEFAULT_PRIORITY = 42


class Block(Model, rename=None):
    pass


def left(advice: str) -> Meta:
    """A key that is not carried over. Its value is never looked into, so no message can quote a secret from it."""
    return checked(lambda value: [] if value in ("", [], {}) else [Advice("", f"is not carried over: {advice}")])


Own = Annotated[Any, left("it is for Determined's own master, agents or web pages; nothing to do")]
_SignIn = Annotated[Any, left("users are the machine's or the cluster's; set up sign-in, TLS and roles there")]
_Logs = Annotated[Any, left("logs stay with a job until it is deleted; ship them with the cluster's own collector")]
_Idle = Annotated[Any, left("nothing is stopped for being idle; give such jobs a limit with `run --time`")]


class Scheduler(Block):
    type: Literal["priority", "fair_share", "round_robin"] | None = None
    fitting_policy: Literal["best", "worst"] = "best"
    preemption: bool | None = None
    default_priority: Annotated[int, Meta(ge=1, le=99)] | None = None
    allow_heterogeneous_fits: bool = False

    def faults(self) -> Faults:
        for key, value in (("preemption", self.preemption), ("default_priority", self.default_priority)):
            if value is not None and self.type != "priority":
                yield Cause(key, "is only for the priority scheduler; write `type: priority` beside it, or remove it")
        if self.allow_heterogeneous_fits:
            advice = "a job's pods go wherever they fit, and all have one size; give it with --nodes and --gpus"
            yield Advice("allow_heterogeneous_fits", f"is not carried over: {advice}")


class Manager(Block):
    type: str = "agent"
    default_compute_resource_pool: str | int = ""
    default_aux_resource_pool: str | int = ""
    no_default_resource_pools: bool = False
    cluster_name: Own = None
    metadata: Own = None


class AgentManager(Manager):
    scheduler: Scheduler = field(default_factory=Scheduler)
    require_authentication: Own = None
    client_ca: Own = None


_PodSize = Annotated[Any, left("a job gives the size of its pods itself, with --nodes, --gpus and --cpus")]


class KubernetesManager(Manager):
    slot_type: Literal["cuda", "rocm", "cpu"] = "cuda"
    default_scheduler: Literal["", "coscheduler"] = ""
    slot_resource_requests: _PodSize = None
    max_slots_per_pod: _PodSize = None
    default_namespace: Annotated[Any, left("a job runs in the namespace that it is sent to; use -n")] = None
    kubeconfig_path: Annotated[Any, left("give it to `trainshed operator --kubeconfig`")] = None
    leave_kubernetes_resources: Own = None
    master_service_name: Own = None
    fluent: Own = None
    determined_master_scheme: Own = None
    determined_master_host: Own = None
    determined_master_port: Own = None
    internal_task_gateway: Own = None

    def faults(self) -> Faults:
        if self.slot_type != "cuda":
            ask = "--cpus" if self.slot_type == "cpu" else "amd.com/gpu in their containers' limits"
            yield Advice("slot_type", f"is not carried over: only nvidia.com/gpu counts as a slot; jobs ask for {ask}")


class Pool(Block):
    pool_name: Annotated[str, Meta(min_length=1)] | int
    description: str | int = ""
    scheduler: Json | None = None
    provider: Json | None = None
    max_aux_containers_per_agent: Count = 100
    task_container_defaults: Json | None = None
    agent_reconnect_wait: Annotated[Any, left("Kubernetes decides when a node is lost; nothing to do")] = None
    agent_reattach_enabled: Annotated[Any, left("jobs always outlive a restart of the server; nothing to do")] = None


class Master(Block):
    resource_manager: Json = field(default_factory=dict)
    resource_pools: Annotated[list[Json], Meta(min_length=1)] | None = None
    task_container_defaults: Json = field(default_factory=dict)
    additional_resource_managers: Annotated[
        Any, left("each cluster runs its own operator; save each entry as a file, and import that for its cluster")
    ] = None
    checkpoint_storage: Annotated[
        Any, left("jobs write to $TRAINSHED_CHECKPOINT_DIR; on Kubernetes, give the operator a volume for it")
    ] = None
    launch_error: Annotated[Any, left("a job that its pool could never hold is always refused; nothing to do")] = None
    db: Annotated[Any, left("there is no database to run; keep it if you want Determined's history")] = None
    port: Annotated[Any, left("give the port to `trainshed serve --port`")] = None
    webhooks: Annotated[Any, left("there are none; watch the jobs' Events, or use `trainshed wait`")] = None
    security: _SignIn = None
    scim: _SignIn = None
    saml: _SignIn = None
    oidc: _SignIn = None
    logging: _Logs = None
    retention_policy: _Logs = None
    tensorboard_timeout: _Idle = None
    notebook_timeout: _Idle = None
    config_file: Own = None
    log: Own = None
    root: Own = None
    telemetry: Own = None
    enable_cors: Own = None
    cluster_name: Own = None
    ui_customization: Own = None
    observability: Own = None
    cache: Own = None
    feature_switches: Own = None
    reserved_ports: Own = None
    det_cloud: Own = None
    integrations: Own = None
    internal: Own = field(name="__internal", default=None)
