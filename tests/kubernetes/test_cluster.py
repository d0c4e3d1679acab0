"""The cache and the credentials, against a real API server."""

import asyncio
import base64
import json
import secrets
import ssl
import sys

import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.kubernetes.lab import document, eventually, shell_pod
from tests.kubernetes.proxy import proxied
from tests.kubernetes.testcluster import started
from trainshed.api.errors import AlreadyExists, Conflict, Invalid
from trainshed.api.kinds import CONFIG_MAP, POD, Kind
from trainshed.api.objects import with_metadata
from trainshed.cluster.kubernetes import credentials
from trainshed.cluster.kubernetes.cluster import KubernetesCluster, Scope
from trainshed.cluster.kubernetes.connection import Connection
from trainshed.operator.site import Equipment, KubernetesSite
from trainshed.server.credentials import Credentials

ABSENT = Kind("Absent", "absents", "example.com")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """With no kubelet, a pod's status is the test's to write."""
    with started(tmp_path_factory.mktemp("bare")) as cluster:
        yield cluster


@pytest.fixture
def proxy(cluster, tmp_path):
    with proxied(cluster, tmp_path) as proxy:
        yield proxy


@pytest.fixture
def note(cluster):
    """A ConfigMap that does not exist yet, with a label of its own."""
    name = f"note-{secrets.token_hex(3)}"
    yield {"metadata": {"name": name, "namespace": "default", "labels": {name: ""}}, "data": {"count": "0"}}
    cluster.kubectl("delete", "configmaps", "-l", name)


@pytest.fixture
async def cache(proxy, note):
    async with Connection(credentials.load(str(proxy.kubeconfig))) as connection:
        scopes = [Scope(CONFIG_MAP, "default", note["metadata"]["name"]), ABSENT]
        cache = KubernetesCluster(connection, scopes, watch_seconds=2)
        await cache.sync()
        yield cache


@pytest.fixture
async def watching(cache):
    task = asyncio.create_task(cache.run())
    yield
    assert not task.done()
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


async def until(check):
    await asyncio.to_thread(eventually, check, timeout=30)


def counted(obj):
    return obj | {"data": {"count": str(int(obj["data"]["count"]) + 1)}}


async def test_writes_show_at_once_and_the_watch_never_takes_the_cache_back(cluster, cache, note):
    seen = []
    cache.subscribe(CONFIG_MAP, lambda change: seen.append("gone" if change.deleted else change.obj["data"]["count"]))
    latest = await cache.update(CONFIG_MAP, counted(await cache.create(CONFIG_MAP, note)))
    assert cache.all(CONFIG_MAP) == [latest]
    await cache.delete(CONFIG_MAP, latest)
    assert cache.all(CONFIG_MAP) == []
    cluster.apply({"apiVersion": "v1", "kind": "ConfigMap"} | note | {"data": {"count": "namesake"}})

    task = asyncio.create_task(cache.run())
    await until(lambda: "namesake" in seen)
    task.cancel()

    assert seen == ["0", "1", "gone", "namesake"]
    await cache.delete(CONFIG_MAP, latest)
    assert cluster.get("configmap", note["metadata"]["name"])["data"] == {"count": "namesake"}


async def test_a_refusal_leaves_the_cache_current(cluster, cache, note):
    cluster.apply({"apiVersion": "v1", "kind": "ConfigMap"} | note)
    with pytest.raises(AlreadyExists):
        await cache.create(CONFIG_MAP, note)
    (stale,) = cache.all(CONFIG_MAP)
    cluster.apply({"apiVersion": "v1", "kind": "ConfigMap"} | counted(note))

    with pytest.raises(Conflict):
        await cache.update(CONFIG_MAP, counted(stale))

    assert (await cache.modify(CONFIG_MAP, stale, counted))["data"] == {"count": "2"}
    with pytest.raises(Invalid, match=r"metadata\.name"):
        await cache.create(CONFIG_MAP, with_metadata(note, name="No Good"))


async def test_a_listing_holds_only_its_scope_with_kinds_named_and_an_absent_kind_is_empty(cluster, cache, note):
    cluster.apply({"apiVersion": "v1", "kind": "ConfigMap"} | note)

    await cache.sync()

    assert [(obj["apiVersion"], obj["kind"]) for obj in cache.all(CONFIG_MAP)] == [("v1", "ConfigMap")]
    assert (cache.served, cache.all(ABSENT)) == ({CONFIG_MAP}, [])


@pytest.mark.parametrize("grace", [1, 5])
async def test_a_pod_whose_container_has_just_exited_is_stopped_without_losing_its_log(cluster, grace):
    name, exited = f"exited-{grace}", {"name": "node", "state": {"terminated": {"exitCode": 7}}}
    cluster.apply(document("v1", "Pod", name, **shell_pod("exit 7", 0)))
    status = {"status": {"phase": "Running", "containerStatuses": [exited]}}
    cluster.kubectl("patch", "pod", name, "--subresource=status", "--type=merge", "-p", json.dumps(status))

    async with Connection(credentials.load(str(cluster.kubeconfig))) as connection:
        site = KubernetesSite(KubernetesCluster(connection, [POD]), Equipment(None, None))
        await site.stop(cluster.get("pod", name), grace)

    assert cluster.get("pod", name)["spec"]["activeDeadlineSeconds"] == 1


async def test_k1_a_watch_that_hangs_in_silence_gives_way_to_a_fresh_list(cluster, proxy, cache, watching, note):
    await cache.create(CONFIG_MAP, note)
    proxy.deaf = ["configmaps"]

    cluster.kubectl("delete", "configmap", note["metadata"]["name"])

    await until(lambda: not cache.all(CONFIG_MAP))


async def test_watches_and_writes_outlast_a_server_that_is_away(cluster, proxy, cache, watching, note):
    tries = []
    proxy.down, proxy.trouble = True, lambda method, path: tries.append(method)
    write = asyncio.create_task(cache.create(CONFIG_MAP, with_metadata(note, name=f"{note['metadata']['name']}-2")))
    cluster.apply({"apiVersion": "v1", "kind": "ConfigMap"} | note)
    await until(lambda: tries.count("POST") > 1 and tries.count("GET") > 1)

    proxy.down = False

    await write
    await until(lambda: len(cache.all(CONFIG_MAP)) == 2)


def signed_in_as(cluster, folder, user):
    config = yaml.safe_load(cluster.kubeconfig.read_text())
    config["users"][0]["user"] = user
    (folder / "config").write_text(json.dumps(config))
    return credentials.load(str(folder / "config"))


async def whoami(access):
    async with Connection(access) as connection:
        review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
        reply = await connection.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", review)
    return reply["status"]["userInfo"]["username"]


def plugin(status_file):
    script = "import sys; print(open(sys.argv[1]).read())"
    spec = {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable}
    return {"exec": spec | {"args": ["-c", script, str(status_file)]}}


def credential(**status):
    return json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status})


@pytest.mark.parametrize("source", ["token file", "plugin"])
async def test_a_token_that_is_refused_is_read_again(cluster, tmp_path, source):
    file, content = tmp_path / "token", (lambda token: credential(token=token)) if source == "plugin" else str
    file.write_text(content("outdated"))
    access = signed_in_as(cluster, tmp_path, plugin(file) if source == "plugin" else {"tokenFile": "token"})

    file.write_text(content(cluster.kubectl("create", "token", "default").stdout))

    assert await whoami(access) == "system:serviceaccount:default:default"


def test_a_plugin_runs_again_only_when_its_token_expires(cluster, tmp_path):
    file = tmp_path / "credential"
    file.write_text(credential(token="old", expirationTimestamp="2001-01-01T00:00:00Z"))
    access = signed_in_as(cluster, tmp_path, plugin(file))

    for token in ("new", "newer"):
        file.write_text(credential(token=token, expirationTimestamp="2999-01-01T00:00:00Z"))
        assert access.headers() == {"Authorization": "Bearer new"}


def test_a_plugin_that_fails_is_an_error(cluster, tmp_path):
    with pytest.raises(credentials.CredentialsError, match="gave no credentials"):
        signed_in_as(cluster, tmp_path, plugin(tmp_path / "absent"))


def test_no_cluster_is_chosen_for_the_user(cluster, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))

    with pytest.raises(credentials.CredentialsError, match="no cluster was named"):
        credentials.load(None, None)


async def test_a_client_certificate_is_presented(tmp_path):
    """To a server of our own, since the test cluster takes tokens alone."""
    ours, theirs = Credentials(tmp_path / "client.pem"), Credentials(tmp_path / "server.pem")
    theirs.tls.verify_mode = ssl.CERT_REQUIRED
    theirs.tls.load_verify_locations(cadata=ours.certificate.decode())

    async def answer(request):
        return web.json_response({"names": request.get_extra_info("peercert")["subjectAltName"]})

    async with RawTestServer(answer, host="127.0.0.1") as server:
        await web.TCPSite(server.runner, "127.0.0.1", 0, ssl_context=theirs.tls).start()
        place = {"server": f"https://127.0.0.1:{server.runner.addresses[1][1]}"}
        place["certificate-authority-data"] = base64.b64encode(theirs.certificate).decode()
        config = {
            "clusters": [{"name": "it", "cluster": place}],
            "users": [{"name": "me", "user": {"client-certificate": "client.pem", "client-key": "client.pem"}}],
            "contexts": [{"name": "mine", "context": {"cluster": "it", "user": "me"}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        async with Connection(credentials.load(str(tmp_path / "config"), "mine")) as connection:
            assert ["DNS", "localhost"] in (await connection.request("GET", "/"))["names"]


async def test_an_object_that_another_removes_in_the_middle_of_its_deletion_is_gone(cache, note, monkeypatch):
    """The API server answers so when its garbage collector wins the race for a pod that has no node."""
    made, request = await cache.create(CONFIG_MAP, note), cache.connection.request

    async def overtaken(*arguments):
        await request(*arguments)
        last = {name: value for name, value in made["metadata"].items() if name != "resourceVersion"}
        return made | {
            "metadata": last | {"deletionTimestamp": "2027-01-01T00:00:00Z", "deletionGracePeriodSeconds": 0}
        }

    monkeypatch.setattr(cache.connection, "request", overtaken)
    await cache.delete(CONFIG_MAP, made)

    assert not cache.all(CONFIG_MAP)
