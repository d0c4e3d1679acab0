"""A pod's volumes, and the references to files and values that they share with its environment."""

import re
from typing import Annotated, Literal

from msgspec import Meta, field

from trainshed.api import quantity
from trainshed.api.errors import Cause
from trainshed.api.mismatches import shown
from trainshed.api.model import Faults, Model, checked, matching, parsed_by
from trainshed.api.models.meta import Amounts, DnsLabel, LabelSelector, Name, Quantity, TemplateMeta
from trainshed.api.objects import Json


def _escapes(path: str) -> Faults:
    if path.startswith(("/", "..")) or ".." in path.split("/") or "\0" in path:
        yield Cause("", f'{shown(path)} must be a path inside the volume, with no leading "/" and no ".."')


def _climbs(path: str) -> Faults:
    if not path or ".." in path.split("/") or "\0" in path:
        yield Cause("", f'{shown(path)} must be a path such as /data, with no ".." in it')


InnerPath = Annotated[str, checked(_escapes)]
FilePath = Annotated[InnerPath, Meta(min_length=1)]
OuterPath = Annotated[str, checked(_climbs)]
FILE_NAME = r"\.?[-A-Za-z0-9_][-A-Za-z0-9_.]*"
FILE_NAME_RULE = 'letters, digits, "-", "_" and ".", and neither "." nor starting with ".."'
FileName = Annotated[str, matching(FILE_NAME, FILE_NAME_RULE, 253)]
Mode = Annotated[int, Meta(ge=0, le=0o777)]
Size = Annotated[Quantity, parsed_by(lambda size: quantity.parse(size, "storage"))]


def is_file_name(text: str) -> bool:
    return len(text) <= 253 and re.fullmatch(FILE_NAME, text) is not None


class OptionalReference(Model):
    name: Name
    optional: bool | None = None


class KeyRef(OptionalReference, kw_only=True):
    key: FileName


class FieldRef(Model):
    field_path: str
    api_version: str | None = None


class ResourceFieldRef(Model):
    resource: str
    container_name: str | None = None
    divisor: Size | None = None


class KeyToPath(Model):
    key: FileName
    path: FilePath
    mode: Mode | None = None


class ConfigMapVolume(OptionalReference):
    items: list[KeyToPath] | None = None
    default_mode: Mode | None = None


class SecretVolume(Model):
    secret_name: Name
    optional: bool | None = None
    items: list[KeyToPath] | None = None
    default_mode: Mode | None = None


class DownwardFile(Model):
    path: FilePath
    field_ref: FieldRef | None = None
    resource_field_ref: ResourceFieldRef | None = None
    mode: Mode | None = None


class DownwardVolume(Model):
    items: list[DownwardFile] | None = None
    default_mode: Mode | None = None


class Projection(Model):
    config_map: ConfigMapVolume | None = None
    secret: ConfigMapVolume | None = None
    downward_api: DownwardVolume | None = field(name="downwardAPI", default=None)
    service_account_token: Json | None = None
    cluster_trust_bundle: Json | None = None
    pod_certificate: Json | None = None


class ProjectedVolume(Model):
    sources: list[Projection] | None = None
    default_mode: Mode | None = None


class EmptyDir(Model):
    medium: str | None = None
    size_limit: Size | None = None


class HostPath(Model):
    path: OuterPath
    type: (
        Literal["", "DirectoryOrCreate", "Directory", "FileOrCreate", "File", "Socket", "CharDevice", "BlockDevice"]
        | None
    ) = None


class ClaimVolume(Model):
    claim_name: Name
    read_only: bool | None = None


class Volume(Model):
    name: DnsLabel
    empty_dir: EmptyDir | None = None
    host_path: HostPath | None = None
    persistent_volume_claim: ClaimVolume | None = None
    config_map: ConfigMapVolume | None = None
    secret: SecretVolume | None = None
    downward_api: DownwardVolume | None = field(name="downwardAPI", default=None)
    projected: ProjectedVolume | None = None
    aws_elastic_block_store: Json | None = None
    azure_disk: Json | None = None
    azure_file: Json | None = None
    cephfs: Json | None = None
    cinder: Json | None = None
    csi: Json | None = None
    ephemeral: Json | None = None
    fc: Json | None = None
    flex_volume: Json | None = None
    flocker: Json | None = None
    gce_persistent_disk: Json | None = None
    git_repo: Json | None = None
    glusterfs: Json | None = None
    image: Json | None = None
    iscsi: Json | None = None
    nfs: Json | None = None
    photon_persistent_disk: Json | None = None
    portworx_volume: Json | None = None
    quobyte: Json | None = None
    rbd: Json | None = None
    scale_io: Json | None = field(name="scaleIO", default=None)
    storageos: Json | None = None
    vsphere_volume: Json | None = None

    def faults(self) -> Faults:
        if sum(getattr(self, source) is not None for source in self.__struct_fields__[1:]) > 1:
            yield Cause("", "has more than one source; give each its own entry, with its own name")

    def stored(self, doc: Json) -> Json:
        # Kubernetes' default, which also covers an `emptyDir:` with nothing after it.
        return doc if len(doc) > 1 else doc | {"emptyDir": {}}


class VolumeMount(Model):
    name: DnsLabel
    mount_path: OuterPath
    sub_path: InnerPath | None = None
    sub_path_expr: InnerPath | None = None
    read_only: bool | None = None
    recursive_read_only: Literal["Disabled", "IfPossible", "Enabled"] | None = None
    mount_propagation: Literal["None", "HostToContainer", "Bidirectional"] | None = None


class ClaimResources(Model):
    requests: Amounts | None = None
    limits: Amounts | None = None


class ClaimSpec(Model):
    access_modes: list[Literal["ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany", "ReadWriteOncePod"]] | None = None
    resources: ClaimResources | None = None
    selector: LabelSelector | None = None
    storage_class_name: str | None = None
    volume_attributes_class_name: str | None = None
    volume_mode: Literal["Filesystem", "Block"] | None = None
    volume_name: str | None = None
    data_source: Json | None = None
    data_source_ref: Json | None = None


class ClaimTemplateMeta(TemplateMeta, kw_only=True):
    name: DnsLabel


class ClaimTemplate(Model):
    metadata: ClaimTemplateMeta
    spec: ClaimSpec | None = None
    api_version: str | None = None
    kind: str | None = None
    status: Json | None = None
