"""The API inside the test's own process, with a policy for several users and with clients that misbehave."""

import asyncio
import json
from contextlib import closing

import pytest
from aiohttp import ClientPayloadError, web
from aiohttp.test_utils import TestClient, TestServer

from tests.rest.clients import config_map, kueue
from trainshed.api.errors import Forbidden
from trainshed.api.kinds import CLUSTER_QUEUE, CONFIG_MAP, NAMESPACE, POD
from trainshed.api.objects import annotations_of, labels_of, with_annotations, with_metadata
from trainshed.cluster.store import HISTORY, Store
from trainshed.server import rest
from trainshed.server.identity import USER, User
from trainshed.server.registry import Registry
from trainshed.server.rest import watches

ANN = User("ann", 1000, admin=False)
MAPS = CONFIG_MAP.path("default")


class OwnersOnly:
    """Others may not change an object or see its data, nor see a private one at all."""

    def __init__(self):
        self.admitted = 0

    def authorize(self, user, verb, kind, obj, subresource=""):
        if obj and (verb != "get" or subresource) and annotations_of(obj)["owner"] != user.name:
            raise Forbidden("not yours")

    def admit(self, user, kind, new, old):
        self.admitted += 1
        return with_annotations(new, {"owner": user.name}), []

    def admit_delete(self, user, kind, obj):
        pass

    def visible(self, user, kind, obj):
        if annotations_of(obj)["owner"] == user.name:
            return obj
        return None if "private" in labels_of(obj) else obj | {"data": {}}


class EndlessLog:
    def __init__(self):
        self.closed = asyncio.Event()

    async def __call__(self, pod, container, **options):
        try:
            yield b"hello\n"
            await asyncio.Future()
        finally:
            self.closed.set()


@pytest.fixture
async def store(tmp_path):
    with closing(Store(tmp_path / "store.db")) as store:
        writer = asyncio.create_task(store.run())
        store.insert(NAMESPACE, {"metadata": {"name": "default"}})
        yield store
        await store.durable()
        writer.cancel()


@pytest.fixture
def registry(store):
    return Registry(store, OwnersOnly())


@pytest.fixture
def log():
    return EndlessLog()


@pytest.fixture
async def client(store, registry, log):
    @web.middleware
    async def identify(request, handler):
        request[USER] = User(request.query.get("as", ANN.name), 1000, admin=False)
        return await handler(request)

    app = web.Application(middlewares=[rest.errors, identify])
    app.add_routes(rest.routes(store, registry, log))
    async with TestClient(TestServer(app)) as client:
        yield client


async def next_object(response):
    return json.loads(await response.content.readline())["object"]


async def test_apply_removes_only_what_it_set_and_a_repeat_is_not_admitted_again(registry):
    first = with_metadata(kueue("ClusterQueue", "q", "v1beta1", cohort="lab"), labels={"mine": "1"})
    created = registry.apply(ANN, first)
    registry.update(ANN, CLUSTER_QUEUE, with_metadata(created.obj, labels={"mine": "1", "theirs": "1"}))
    second = kueue("ClusterQueue", "q", "v1beta1", queueingStrategy="StrictFIFO")
    changed, repeated = registry.apply(ANN, second), registry.apply(ANN, second)

    assert [written.action for written in (created, changed, repeated)] == ["created", "configured", "unchanged"]
    assert ("cohortName" in changed.obj["spec"], labels_of(changed.obj)) == (False, {"theirs": "1"})
    assert (repeated.obj, registry.policy.admitted) == (changed.obj, 3)


async def test_each_user_sees_only_what_the_policy_shows_in_gets_lists_and_watches(client):
    anns, bobs = [await client.get(MAPS, params={"watch": "true", "as": user}) for user in ("ann", "bob")]
    await client.post(MAPS, json=config_map("hidden", {"private": ""}, key="1"))
    await client.post(MAPS, json=config_map("shown", key="2"))

    assert [(await next_object(anns))["data"] for _ in range(2)] == [{"key": "1"}, {"key": "2"}]
    seen = await next_object(bobs)
    assert (seen["metadata"]["name"], seen["data"]) == ("shown", {})
    assert (await (await client.get(f"{MAPS}?as=bob")).json())["items"] == [seen]
    assert await (await client.get(f"{MAPS}/shown?as=bob")).json() == seen
    assert (await client.get(f"{MAPS}/hidden?as=bob")).status == 404


async def test_a_collection_is_deleted_whole_or_not_at_all(client, store):
    for user in ("ann", "bob"):
        await client.post(f"{MAPS}?as={user}", json=config_map(user))
    assert (await client.delete(MAPS)).status == 403
    assert len(store.all(CONFIG_MAP)) == 2


async def test_a_jobs_pods_are_found_by_label_as_the_labels_change(client, store):
    label = "jobset.sigs.k8s.io/jobset-name"

    def pod(name, job):
        metadata = {"name": name, "namespace": "default", "labels": {label: job}, "annotations": {"owner": "ann"}}
        return {"metadata": metadata}

    async def pods_of(job):
        response = await client.get(POD.path("default"), params={"labelSelector": f"{label}={job},!other"})
        return [item["metadata"]["name"] for item in (await response.json())["items"]]

    gone, *_ = [store.insert(POD, pod(name, job)) for name, job in (("a", "one"), ("b", "one"), ("c", "two"))]
    store.replace(POD, pod("c", "one"))
    store.remove(POD, gone)
    assert (await pods_of("one"), await pods_of("two")) == (["b", "c"], [])


async def test_a_watcher_that_stops_reading_is_cut_off_and_the_others_miss_nothing(client, store, registry):
    obj = registry.create(ANN, CONFIG_MAP, config_map("c", filler="x" * 2000)).obj
    since = {"watch": "true", "resourceVersion": str(store.version)}
    stalled, reader = [await client.get(MAPS, params=since) for _ in range(2)]

    for _ in range(2 * HISTORY // 1000):
        for count in range(1000):
            obj = store.replace(CONFIG_MAP, with_metadata(obj, labels={"count": str(count)}))
        assert [labels_of(await next_object(reader))["count"] for _ in range(1000)] == list(map(str, range(1000)))

    with pytest.raises(ClientPayloadError):
        await stalled.read()
    assert (await next_object(await client.get(MAPS, params=since)))["code"] == 410


async def test_watches_are_limited_for_each_user_and_a_vanished_one_frees_its_place(client, monkeypatch):
    monkeypatch.setattr(watches, "MOST_WATCHES", 1)
    first = await client.get(f"{MAPS}?watch=true")
    assert (await client.get(f"{MAPS}?watch=true")).status == 429
    assert (await client.get(f"{MAPS}?watch=true&as=bob")).status == 200

    first.close()
    async with asyncio.timeout(30):
        while (await client.get(f"{MAPS}?watch=true")).status == 429:
            pass


async def test_a_log_is_its_owners_to_follow_and_is_closed_when_the_reader_vanishes(client, store, log):
    metadata = {"name": "p", "namespace": "default", "annotations": {"owner": "ann"}}
    store.insert(POD, {"metadata": metadata, "spec": {"containers": [{"name": "node"}]}})
    path = POD.path("default", "p") + "/log?follow=True"
    assert (await client.get(f"{path}&as=bob")).status == 403
    assert "choose one of: node" in await (await client.get(f"{path}&container=main")).text()

    response = await client.get(path)
    assert await response.content.readline() == b"hello\n"
    response.close()
    await asyncio.wait_for(log.closed.wait(), 30)
