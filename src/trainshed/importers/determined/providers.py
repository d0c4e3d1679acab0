"""A pool's `provider` as its `provisioner`, and the Secret that holds its start-up script."""

from typing import Annotated, Any

from msgspec import Meta, field

from trainshed.api import keys, quantity
from trainshed.api.errors import Cause
from trainshed.api.model import Advice, Faults, checked, matching
from trainshed.api.models.meta import Count, Duration, Positive
from trainshed.api.models.provisioner import Period
from trainshed.api.objects import Json
from trainshed.importers.determined import machines
from trainshed.importers.determined.config import Block, Own, left
from trainshed.importers.determined.machines import Machine
from trainshed.importers.objects import given, secret
from trainshed.importers.report import Report

PLACEHOLDER = "set-me"
_SCRIPT_KEY = "startup.sh"
_OFFERED = 0.9
"""The part of a machine's CPUs and memory that is left to pods."""

_DiskSize = Annotated[int, Meta(ge=100, le=2**31 - 1)]
_Script = Annotated[Any, checked(lambda text: [] if isinstance(text, str) else [Cause("", "must be text; use |")])]
_Owner = Annotated[Any, left("machines get Trainshed's own tags, so neither scheduler ends the other's; nothing to do")]
_Logs = Annotated[Any, left("ship logs with the cluster's own collector")]


class Provider(Block):
    type: str = ""
    min_instances: Count = 0
    max_instances: Positive = 5
    max_idle_agent_period: Period = "20m"
    max_agent_starting_period: Period = "20m"
    launch_error_timeout: Duration | None = None
    startup_script: _Script = ""
    cpu_slots_allowed: bool = False
    launch_error_retries: Annotated[Any, left("jobs wait while launches are retried; `trainshed why` says so")] = None
    container_startup_script: Annotated[Any, left("there is no agent container; use the start-up script")] = None
    master_url: Annotated[Any, left("machines join Kubernetes, through the start-up script; nothing to do")] = None
    master_cert_name: Own = None
    agent_docker_network: Own = None
    agent_docker_runtime: Own = None
    agent_docker_image: Own = None
    agent_fluent_image: Own = None
    agent_reconnect_attempts: Own = None
    agent_reconnect_backoff: Own = None
    agent_config_file_contents: Own = None

    def faults(self) -> Faults:
        if self.min_instances > self.max_instances:
            yield Cause("min_instances", f"is above max_instances; use at most {self.max_instances}, or raise that")
        if self.cpu_slots_allowed:
            yield Advice("cpu_slots_allowed", "is not carried over: only GPUs count as slots; jobs ask for --cpus")


class Ec2Network(Block):
    public_ip: bool = True
    subnet_id: str = ""
    security_group_id: str = ""


class Ec2Tag(Block):
    key: str
    value: str = ""


class Aws(Provider):
    region: str = ""
    image_id: str = ""
    instance_type: str = "g4dn.metal"
    instance_slots: Count | None = None
    instance_name: str = ""
    ssh_key_name: str = ""
    root_volume_size: _DiskSize = 200
    iam_instance_profile_arn: str = ""
    network_interface: Ec2Network = field(default_factory=Ec2Network)
    custom_tags: list[Ec2Tag] = field(default_factory=list)
    spot: bool = False
    spot_max_price: Annotated[str, matching(r"\d*\.?\d+|\d+\.|OnDemand|", 'dollars an hour, such as "2.50"')] = ""
    tag_key: _Owner = None
    tag_value: _Owner = None
    log_group: _Logs = None
    log_stream: _Logs = None

    @property
    def price(self) -> str:
        return (
            "" if self.spot_max_price in ("", "OnDemand") else f"{float(self.spot_max_price):f}".rstrip("0").rstrip(".")
        )

    def faults(self) -> Faults:
        yield from super().faults()
        if self.instance_slots is None and machines.ec2(self.instance_type) is None:
            yield Cause("instance_slots", f"is required with {self.instance_type}; give the GPUs of one machine")
        if self.price and not self.spot:
            yield Advice("spot_max_price", "has no effect without `spot: true`; add that, or remove this")


class GceNetwork(Block):
    network: str = ""
    subnetwork: str = ""
    external_ip: bool = False


class GceAccount(Block):
    email: str = ""
    scopes: list[str] = field(default_factory=list)


class GceInstanceType(Block):
    machine_type: str = "n1-standard-32"
    gpu_type: str = "nvidia-tesla-t4"
    gpu_num: Count = 4
    preemptible: bool = False


class Gcp(Provider):
    project: str = ""
    zone: str = ""
    instance_type: GceInstanceType = field(default_factory=GceInstanceType)
    boot_disk_source_image: str = ""
    boot_disk_size: _DiskSize = 200
    name_prefix: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    network_interface: GceNetwork = field(default_factory=GceNetwork)
    network_tags: list[str] = field(default_factory=list)
    service_account: GceAccount = field(default_factory=GceAccount)
    boot_disk_type: Annotated[Any, left("disks are of the default type; for another, use a command provisioner")] = None
    base_config: Annotated[Any, left("for settings that the pool's gcp block lacks, use a command provisioner")] = None
    operation_timeout_period: Annotated[Any, left("the pool's startupTimeout covers the launch; nothing to do")] = None
    label_key: _Owner = None
    label_value: _Owner = None
    use_cloud_logging: _Logs = None


def read_provider(block: Json, at: str, report: Report) -> Aws | Gcp | None:
    match block.get("type"):
        case "aws":
            return report.read(Aws, block, f"{at}.")
        case "gcp":
            return report.read(Gcp, block, f"{at}.")
        case "hpc":
            report.note(at, "is not carried over: jobs are not handed to Slurm or PBS; use a command provisioner")
        case _:
            report.refuse(f"{at}.type", "must be aws or gcp")
    return None


def provisioner(provider: Aws | Gcp, pool: str, at: str, report: Report) -> tuple[Json, list[Json]]:
    cloud, gpus, machine = _aws(provider, at, report) if isinstance(provider, Aws) else _gcp(provider, at, report)
    if machine is None:
        machine = Machine(4 * max(gpus, 1), 16 * max(gpus, 1))
        report.note(
            f"{at}.instance_type", "is of a size not known here; correct cpu and memory in the pool's nodeShape"
        )
    resources = {
        "cpu": quantity.render(round(machine.cpus * _OFFERED * 1000), "cpu"),
        "memory": quantity.render(int(machine.gib * _OFFERED * 1024) * 2**20, "memory"),
    }
    spec = given(
        type=provider.type,
        minInstances=provider.min_instances,
        maxInstances=provider.max_instances,
        idleTimeout=provider.max_idle_agent_period,
        startupTimeout=provider.max_agent_starting_period,
        launchErrorTimeout=provider.launch_error_timeout,
        nodeShape={"resources": resources | ({keys.GPU: str(gpus)} if gpus else {})},
        **cloud,
    )
    name, script = f"{pool}-startup", provider.startup_script
    where = f"the Secret {name}" if script else "a Secret, and name that in the pool's startupScript"
    report.note(at, f"before you apply: its machines must join Kubernetes; put the command that does so in {where}")
    if not script:
        return spec, []
    # Determined ran the script from a shell, where the clouds want to be told the interpreter.
    script = script if script.startswith("#!") else f"#!/bin/bash\n{script}"
    reference = {"name": name, "key": _SCRIPT_KEY}
    return spec | {"startupScript": reference}, [secret(name, keys.SYSTEM_NAMESPACE, {_SCRIPT_KEY: script})]


def _aws(aws: Aws, at: str, report: Report) -> tuple[Json, int, Machine | None]:
    network = aws.network_interface
    settings = given(
        region=_required(aws.region, f"{at}.region", report),
        instanceType=aws.instance_type,
        imageId=_required(aws.image_id, f"{at}.image_id", report),
        sshKeyName=aws.ssh_key_name,
        rootVolumeSize=aws.root_volume_size,
        spotMaxPrice=aws.price if aws.spot else None,
        iamInstanceProfileArn=aws.iam_instance_profile_arn,
        subnetId=network.subnet_id,
        securityGroupIds=[network.security_group_id] if network.security_group_id else None,
        publicIp=network.public_ip,
        instanceName=aws.instance_name,
        tags={tag.key: tag.value for tag in aws.custom_tags},
    )
    machine = machines.ec2(aws.instance_type)
    return {"spot": aws.spot, "aws": settings}, machine.gpus if machine else aws.instance_slots or 0, machine


def _gcp(gcp: Gcp, at: str, report: Report) -> tuple[Json, int, Machine | None]:
    shape, network, account = gcp.instance_type, gcp.network_interface, gcp.service_account
    has_its_own = shape.machine_type.startswith(("a2-", "a3-", "g2-"))
    settings = given(
        project=_required(gcp.project, f"{at}.project", report),
        zone=_required(gcp.zone, f"{at}.zone", report),
        machineType=shape.machine_type,
        bootDiskSourceImage=_required(gcp.boot_disk_source_image, f"{at}.boot_disk_source_image", report),
        bootDiskSize=gcp.boot_disk_size,
        gpuType=shape.gpu_type if shape.gpu_num and not has_its_own else None,
        network=network.network,
        subnetwork=network.subnetwork,
        externalIp=network.external_ip,
        networkTags=gcp.network_tags,
        serviceAccount=account.email,
        scopes=account.scopes or (["https://www.googleapis.com/auth/cloud-platform"] if account.email else None),
        namePrefix=gcp.name_prefix,
        labels=gcp.labels,
    )
    return {"spot": shape.preemptible, "gcp": settings}, shape.gpu_num, machines.gce(shape.machine_type)


def _required(value: str, at: str, report: Report) -> str:
    if not value:
        fix = f'launches fail until you replace "{PLACEHOLDER}" in the pool, or set this and import again'
        report.note(at, f"is absent, and only Determined's master could fill it in; {fix}")
    return value or PLACEHOLDER
