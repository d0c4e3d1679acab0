"""Amazon EC2, on demand and spot."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

from trainshed.api.models.provisioner import Aws
from trainshed.api.objects import Json
from trainshed.providers.interface import MACHINE_TAG, Instance, Order, Owner, Power, ProviderError

_POWER = {"stopping": Power.STOPPED, "stopped": Power.STOPPED, "shutting-down": Power.ENDED, "terminated": Power.ENDED}
_WITH_NOTICE = "SpotInstanceRequests[?Status.Code=='marked-for-termination']"
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


class Ec2:
    def __init__(self, settings: Aws, owner: Owner, credentials: Mapping[str, str] | None, *, spot: bool) -> None:
        self._settings, self._owner, self._spot = settings, owner, spot
        if credentials is None:
            session = boto3.Session()
        elif all(map(credentials.get, _KEYS)):
            session = boto3.Session(*(credentials[key] for key in _KEYS), credentials.get("AWS_SESSION_TOKEN"))
        else:
            raise ProviderError(f"the Secret with the credentials must have the keys {' and '.join(_KEYS)}")
        config = Config(connect_timeout=10, read_timeout=30, retries={"mode": "standard", "total_max_attempts": 3})
        self._ec2 = session.client("ec2", settings.region, endpoint_url=settings.endpoint, config=config)

    def launch(self, order: Order) -> None:
        aws = self._settings
        tags = {"Name": aws.instance_name or order.machine, **(aws.tags or {})}
        tags |= self._owner.tags | {MACHINE_TAG: order.machine}
        listed = [{"Key": key, "Value": value} for key, value in tags.items()]
        disk = {"VolumeSize": aws.root_volume_size, "VolumeType": "gp3", "DeleteOnTermination": True}
        network = _given(SubnetId=aws.subnet_id, Groups=aws.security_group_ids, AssociatePublicIpAddress=aws.public_ip)
        spot = _given(SpotInstanceType="one-time", MaxPrice=aws.spot_max_price)
        request = _given(
            ClientToken=order.machine,
            ImageId=aws.image_id,
            InstanceType=aws.instance_type,
            MinCount=1,
            MaxCount=1,
            UserData=order.script,
            KeyName=aws.ssh_key_name,
            BlockDeviceMappings=[{"DeviceName": self._root_device, "Ebs": disk}],
            IamInstanceProfile=_given(Arn=aws.iam_instance_profile_arn) or None,
            NetworkInterfaces=[{"DeviceIndex": 0, "DeleteOnTermination": True, **network}] if network else None,
            InstanceMarketOptions={"MarketType": "spot", "SpotOptions": spot} if self._spot else None,
            # With one hop, pods that have a network of their own cannot read the start-up script.
            MetadataOptions={"HttpTokens": "required", "HttpPutResponseHopLimit": 1},
            TagSpecifications=[{"ResourceType": kind, "Tags": listed} for kind in ("instance", "volume")],
        )
        self._ec2.run_instances(**request)

    def list(self) -> Iterator[Instance]:
        ours = {f"tag:{key}": value for key, value in self._owner.tags.items()}
        found = [*self._search("describe_instances", ours, "Reservations[].Instances[]")]
        noticed = set()
        if any(instance.get("InstanceLifecycle") == "spot" for instance in found):
            noticed = {
                r["InstanceId"]
                for r in self._search("describe_spot_instance_requests", {"state": "active"}, _WITH_NOTICE)
            }
        for instance in found:
            alive = Power.RECLAIMED if instance["InstanceId"] in noticed else Power.RUNNING
            tags = {tag["Key"]: tag["Value"] for tag in instance.get("Tags", ())}
            yield Instance(instance["InstanceId"], _POWER.get(instance["State"]["Name"], alive), tags)

    def end(self, instance: Instance) -> None:
        try:
            self._ec2.terminate_instances(InstanceIds=[instance.id])
        except ClientError as error:
            if error.response["Error"]["Code"] != "InvalidInstanceID.NotFound":
                raise

    @cached_property
    def _root_device(self) -> str:
        """Under any other name, the volume would be a second disk."""
        for image in self._ec2.describe_images(ImageIds=[self._settings.image_id])["Images"]:
            return str(image["RootDeviceName"])
        raise ProviderError(f"there is no image {self._settings.image_id} in {self._settings.region}")

    def _search(self, action: str, filters: Mapping[str, str], path: str) -> Iterator[Json]:
        listed = [{"Name": name, "Values": [value]} for name, value in filters.items()]
        yield from self._ec2.get_paginator(action).paginate(Filters=listed).search(path)


def _given(**fields: object) -> Json:
    return {key: value for key, value in fields.items() if value is not None}
