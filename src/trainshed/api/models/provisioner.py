"""How a pool gets machines while work needs them, and gives them back."""

from typing import Annotated, Literal

from msgspec import Meta

from trainshed.api import duration
from trainshed.api.errors import Cause
from trainshed.api.model import Faults, Model, Open, checked, matching, parsed_by
from trainshed.api.models.meta import Amounts, Count, Duration, Labels, Name, Positive, Reference, Text, Time

Word = Annotated[str, Meta(min_length=1, max_length=1024)]
Program = Annotated[list[Text], Meta(min_length=1)]
Endpoint = Annotated[str, matching(r"https?://[^\s@]+", "an http or https URL with no user or password in it")]


def _parse_period(text: str) -> None:
    if not duration.parse(text):
        raise ValueError("must be longer than 0; write it like 20m")


def _shape_faults(amounts: Amounts) -> Faults:
    for resource in ("cpu", "memory"):
        if resource not in amounts:
            yield Cause(f"[{resource}]", "is required; give what one machine has to offer to pods")


Period = Annotated[str, parsed_by(_parse_period)]


class SecretKey(Model):
    """One entry of a Secret in the namespace trainshed-system."""

    name: Name
    key: Annotated[str, matching(r"[-._a-zA-Z0-9]+", 'letters, digits, "-", "_" and "."', 253)]


class NodeShape(Model):
    resources: Annotated[Amounts, checked(_shape_faults)]
    """What one machine has to offer to pods: cpu, memory, and nvidia.com/gpu if it has any."""
    labels: Labels | None = None
    """Labels that its Node will have, besides those of the pool's nodeSelector."""


class Aws(Model):
    region: Word
    instance_type: Word
    image_id: Word
    ssh_key_name: Word | None = None
    root_volume_size: Positive = 200
    """In GiB."""
    spot_max_price: Annotated[str, matching(r"\d+(\.\d+)?", 'dollars an hour, such as "2.50"')] | None = None
    """If absent, the on-demand price."""
    iam_instance_profile_arn: Word | None = None
    subnet_id: Word | None = None
    security_group_ids: list[Word] | None = None
    public_ip: bool | None = None
    instance_name: Word | None = None
    tags: dict[str, str] | None = None
    endpoint: Endpoint | None = None
    """Instead of the region's own."""


class Gcp(Model):
    project: Word
    zone: Word
    machine_type: Word
    boot_disk_source_image: Word
    boot_disk_size: Positive = 200
    """In GiB."""
    gpu_type: Word | None = None
    """Attached as many times as the nodeShape has GPUs. Leave it out if the machine type comes with its own."""
    network: Word | None = None
    subnetwork: Word | None = None
    external_ip: bool | None = None
    network_tags: list[Word] | None = None
    service_account: Word | None = None
    """The e-mail address of the account that the machines run as."""
    scopes: list[Word] | None = None
    name_prefix: (
        Annotated[str, matching("[a-z][-a-z0-9]*", 'a lower-case letter, then those, digits and "-"', 30)] | None
    ) = None
    labels: dict[str, str] | None = None
    endpoint: Endpoint | None = None
    """Instead of Compute Engine's own."""

    def faults(self) -> Faults:
        if self.scopes and not self.service_account:
            yield Cause("scopes", 'are those of a service account; set serviceAccount, which may be "default"')


class Command(Model):
    """Programs in the operator's `--pool-programs` folder, each with its first arguments. No shell reads them."""

    launch: Program
    list: Program
    end: Program


class Provisioner(Model, kw_only=True):
    type: Literal["aws", "gcp", "command"]
    min_instances: Count = 0
    max_instances: Positive = 5
    idle_timeout: Period = "20m"
    """A machine that has run nothing for this long is ended, down to minInstances."""
    startup_timeout: Period = "20m"
    """A machine that has not joined the cluster after this long is ended."""
    launch_error_timeout: Duration | None = None
    """The longest pause between launches that fail. If absent, 10m."""
    node_shape: NodeShape
    spot: bool = False
    """Cheaper machines, which the cloud may take back."""
    startup_script: SecretKey | None = None
    """Run by each new machine, to join the cluster."""
    credentials: Reference | None = None
    """A Secret in the namespace trainshed-system. If absent, the operator's own identity is used."""
    aws: Aws | None = None
    gcp: Gcp | None = None
    command: Command | None = None

    @property
    def location(self) -> str:
        if self.gcp:
            return f"gcp {self.gcp.project}/{self.gcp.zone}"
        return f"aws {self.aws.region}" if self.aws else self.type

    def faults(self) -> Faults:
        if self.min_instances > self.max_instances:
            yield Cause("minInstances", f"is above maxInstances; use at most {self.max_instances}, or raise that")
        for provider in ("aws", "gcp", "command"):
            if provider == self.type and getattr(self, provider) is None:
                yield Cause(provider, f"is required with the type {provider}")
            elif provider != self.type and getattr(self, provider) is not None:
                yield Cause(provider, f"has no meaning with the type {self.type}; remove it, or change the type")
        if self.aws and self.aws.spot_max_price and not self.spot:
            yield Cause("aws.spotMaxPrice", "is for spot machines only; set spot to true, or remove it")


class MachineStatus(Model):
    name: str
    state: Literal["Starting", "Busy", "Idle", "Closed", "Lost", "Reclaimed", "Ending"]
    since: Time
    node: str | None = None


class LaunchFailure(Model):
    error: str
    at: Time
    in_a_row: Positive


class ProvisionerStatus(Open):
    """The pool's machines, and how the last launch went."""

    counts: dict[str, Count] | None = None
    """How many machines are in each state."""
    machines: list[MachineStatus] | None = None
    requested: list[str] | None = None
    """Names for machines that may or may not have been launched. The next launches use them again."""
    failure: LaunchFailure | None = None
    measured: Amounts | None = None
    """What an idle machine really had free. It stands in for the nodeShape until the spec changes."""
    observed_generation: Count | None = None
    location: str | None = None
    """Where the machines are."""
