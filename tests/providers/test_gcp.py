"""The Compute Engine provider, through Google's real client, against a stand-in that runs on the tests' own loop.

So a call that blocked the loop would never get its answer.
"""

import logging

import pytest
from aiohttp.test_utils import TestServer as Server

from tests.providers.builders import JOIN_TOKEN, LABELS, OWNER, SCRIPT, powers, script_of, supplier
from tests.providers.compute_engine import TOKEN, ComputeEngine
from trainshed.providers import Owner, Power, ProviderError

IMAGE = "projects/lab/global/images/node"


@pytest.fixture
async def cloud():
    cloud = ComputeEngine()
    async with Server(cloud.app, host="127.0.0.1") as server:
        cloud.endpoint = f"http://127.0.0.1:{server.port}"
        yield cloud


def gcp(cloud, *, owner=OWNER, spot=False, secret=None, **settings):
    usual = {"project": "lab", "zone": "z", "machineType": "n1-standard-32", "bootDiskSourceImage": IMAGE}
    settings = usual | {"endpoint": cloud.endpoint} | settings
    return supplier("gcp", settings, secret or {"token": TOKEN}, owner=owner, spot=spot)


async def test_a_machine_is_launched_as_the_pool_describes_it_and_only_once(cloud):
    source = gcp(cloud, spot=True, gpuType="t4", externalIp=True, serviceAccount="default", labels={"team": "vision"})

    await source.launch("gpu-1", LABELS, SCRIPT)
    await source.launch("gpu-1", LABELS, SCRIPT)

    (instance,) = cloud.instances.values()
    assert (instance["name"], instance["machineType"]) == ("trainshed-gpu-1", "zones/z/machineTypes/n1-standard-32")
    assert instance["labels"] == {"team": "vision", "trainshed-machine": "gpu-1", **OWNER.tags}
    assert instance["metadata"]["items"] == [{"key": "startup-script", "value": script_of("gpu-1")}]
    assert instance["guestAccelerators"] == [{"acceleratorType": "zones/z/acceleratorTypes/t4", "acceleratorCount": 4}]
    assert instance["scheduling"] == {
        "automaticRestart": False,
        "provisioningModel": "SPOT",
        "instanceTerminationAction": "DELETE",
        "onHostMaintenance": "TERMINATE",
    }
    (disk,) = instance["disks"]
    assert (disk["boot"], disk["autoDelete"], disk["initializeParams"]["sourceImage"]) == (True, True, IMAGE)
    (network,) = instance["networkInterfaces"]
    assert network == {"network": "global/networks/default", "accessConfigs": [{"type": "ONE_TO_ONE_NAT"}]}
    assert instance["serviceAccounts"][0]["email"] == "default"


@pytest.mark.parametrize("ignores_filters", [False, True])
async def test_only_our_machines_are_listed_over_all_pages(cloud, ignores_filters):
    cloud.ignores_filters = ignores_filters
    await gcp(cloud, owner=Owner("cluster-2", "gpu")).launch("theirs", LABELS, SCRIPT)
    source = gcp(cloud)
    for name, status in {"a": "RUNNING", "b": "STOPPING", "c": "TERMINATED"}.items():
        await source.launch(name, LABELS, SCRIPT)
        cloud.instances[f"trainshed-{name}"]["status"] = status

    assert await powers(source) == {"a": [Power.RUNNING], "b": [Power.RECLAIMED], "c": [Power.STOPPED]}
    for (instance,) in [*(await source.list()).values()] * 2:
        await source.end(instance)
    assert list(cloud.instances) == ["trainshed-theirs"]


async def test_an_operation_that_fails_later_gives_the_clouds_reason(cloud):
    cloud.out_of_stock = True

    with pytest.raises(ProviderError, match="ZONE_RESOURCE_POOL_EXHAUSTED: The zone does not have enough"):
        await gcp(cloud).launch("gpu-1", LABELS, SCRIPT)


async def test_errors_that_quote_secrets_lose_them(cloud, caplog):
    caplog.set_level(logging.DEBUG)
    cloud.quotes_the_request = True

    with pytest.raises(ProviderError, match="Invalid value for field") as launch:
        await gcp(cloud).launch("gpu-1", LABELS, SCRIPT)
    with pytest.raises(ProviderError, match=r"permission, with Bearer \[hidden\]") as listing:
        await gcp(cloud, secret={"token": "wrong-dummy-token"}).list()

    for text in (caplog.text, str(launch.value), str(listing.value)):
        assert JOIN_TOKEN not in text and "wrong-dummy-token" not in text
    assert launch.value.__context__ is None


@pytest.mark.parametrize(
    ("secret", "message"),
    [({"key": "{}"}, "must have the key key.json"), ({"key.json": "{}"}, "is not the key of a service account")],
)
async def test_faulty_credentials_are_named(cloud, secret, message):
    with pytest.raises(ProviderError, match=message):
        await gcp(cloud, secret=secret).list()
