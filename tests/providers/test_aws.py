"""The EC2 provider, through the real boto3, against moto's server."""

import base64
import logging
import sys

import boto3
import pytest
from moto.core import DEFAULT_ACCOUNT_ID
from moto.ec2.models import ec2_backends
from moto.server import ThreadedMotoServer

from tests.providers.builders import JOIN_TOKEN, LABELS, OWNER, SCRIPT, powers, script_of, supplier
from trainshed.providers import Owner, Power, ProviderError

REGION = "us-east-1"
KEYS = {"AWS_ACCESS_KEY_ID": "dummy-key-id", "AWS_SECRET_ACCESS_KEY": "dummy-secret-key"}


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


class Account:
    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.ec2 = boto3.Session(*KEYS.values()).client("ec2", REGION, endpoint_url=endpoint)
        self.image = self.ec2.describe_images(ImageIds=["ami-12c6146b"])["Images"][0]

    def supplier(self, *, owner=OWNER, spot=False, credentials=KEYS, **settings):
        usual = {"region": REGION, "instanceType": "g5.12xlarge", "imageId": self.image["ImageId"]}
        return supplier("aws", usual | {"endpoint": self.endpoint} | settings, credentials, owner=owner, spot=spot)

    def running(self):
        found = self.ec2.describe_instances(Filters=[{"Name": "instance-state-name", "Values": ["running"]}])
        return [instance for reservation in found["Reservations"] for instance in reservation["Instances"]]


@pytest.fixture
def account(endpoint):
    account = Account(endpoint)
    yield account
    if ids := [instance["InstanceId"] for instance in account.running()]:
        account.ec2.terminate_instances(InstanceIds=ids)


async def test_a_machine_is_launched_as_the_pool_describes_it_and_then_ended(account):
    ec2 = account.ec2
    subnet = ec2.describe_subnets()["Subnets"][0]["SubnetId"]
    group = ec2.create_security_group(GroupName="nodes", Description="nodes")["GroupId"]
    tags = {"team": "vision", "trainshed-cluster": "not-yours-to-set"}
    source = account.supplier(subnetId=subnet, securityGroupIds=[group], rootVolumeSize=300, tags=tags)

    await source.launch("gpu-1", LABELS, SCRIPT)

    (instance,) = account.running()
    assert (instance["InstanceType"], instance["SubnetId"]) == ("g5.12xlarge", subnet)
    assert [each["GroupId"] for each in instance["NetworkInterfaces"][0]["Groups"]] == [group]
    assert instance["ClientToken"] == "gpu-1", "EC2 launches once for each token"
    assert instance["MetadataOptions"]["HttpTokens"] == "required"
    assert "InstanceLifecycle" not in instance
    expected = {"Name": "gpu-1", "team": "vision", "trainshed-machine": "gpu-1", **OWNER.tags}
    assert {tag["Key"]: tag["Value"] for tag in instance["Tags"]} == expected
    (disk,) = instance["BlockDeviceMappings"]
    assert disk["DeviceName"] == account.image["RootDeviceName"]
    assert ec2.describe_volumes(VolumeIds=[disk["Ebs"]["VolumeId"]])["Volumes"][0]["Size"] == 300
    data = ec2.describe_instance_attribute(InstanceId=instance["InstanceId"], Attribute="userData")["UserData"]
    assert base64.b64decode(data["Value"]).decode() == script_of("gpu-1")

    (listed,) = (await account.supplier().list())["gpu-1"]
    assert listed.power is Power.RUNNING
    ec2.stop_instances(InstanceIds=[listed.id])
    assert (await powers(source))["gpu-1"] == [Power.STOPPED]
    await source.end(listed)
    await source.end(listed._replace(id="i-0123456789abcdef0"))
    assert (await powers(source))["gpu-1"] == [Power.ENDED]


async def test_the_machines_of_other_pools_and_clusters_are_not_seen(account):
    owners = {"mine": Owner("a", "gpu"), "other-pool": Owner("a", "cpu"), "other-cluster": Owner("b", "gpu")}
    for name, owner in owners.items():
        await account.supplier(owner=owner).launch(name, LABELS, SCRIPT)
    account.ec2.run_instances(ImageId=account.image["ImageId"], MinCount=1, MaxCount=1)

    assert len(account.running()) == 4
    assert await powers(account.supplier(owner=owners["mine"])) == {"mine": [Power.RUNNING]}


async def test_a_spot_machine_shows_its_two_minutes_notice(account):
    source = account.supplier(owner=Owner("a", "spot"), spot=True, spotMaxPrice="2.50")
    await source.launch("spot-1", LABELS, SCRIPT)
    (instance,) = account.running()
    assert instance["InstanceLifecycle"] == "spot"
    assert await powers(source) == {"spot-1": [Power.RUNNING]}

    # EC2 makes a request for each spot instance, and moto neither does that nor ever gives notice.
    account.ec2.request_spot_instances(LaunchSpecification={"ImageId": account.image["ImageId"]})
    backend = ec2_backends[DEFAULT_ACCOUNT_ID][REGION]
    (request,) = backend.spot_instance_requests.values()
    request.instance, request._status_code = backend.get_instance(instance["InstanceId"]), "marked-for-termination"

    assert await powers(source) == {"spot-1": [Power.RECLAIMED]}


async def test_errors_name_the_cause_and_nothing_secret_is_logged(account, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(ProviderError, match="ami-00000000"):
        await account.supplier(imageId="ami-00000000").launch("gpu-2", LABELS, SCRIPT)
    with pytest.raises(ProviderError, match="must have the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"):
        await account.supplier(credentials={}).list()
    with pytest.raises(ProviderError, match=r"startupScript that passes \$TRAINSHED_NODE_LABELS"):
        await account.supplier().launch("gpu-2", LABELS, "#!/bin/sh\njoin\n")
    await account.supplier().launch("gpu-2", LABELS, SCRIPT)

    assert "POST /" in caplog.text
    for secret in (JOIN_TOKEN, base64.b64encode(script_of("gpu-2").encode()).decode()[:40], *KEYS.values()):
        assert secret not in caplog.text


async def test_a_missing_sdk_is_named_with_its_extra(account, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.delitem(sys.modules, "trainshed.providers.aws", raising=False)

    with pytest.raises(ProviderError, match=r"pip install 'trainshed\[aws\]'"):
        await account.supplier().list()
