"""What one user of a shared machine may do to, and learn of, another's work."""

import base64
import re

import httpx
import pytest

from tests.dashboard.test_operations import signed_in
from tests.node.pods import container, document, job, mount, mpi_job, replicated, runtime, train_job
from tests.shed import eventually
from tests.users.box import SERVERS_SECRET
from trainshed.api import keys
from trainshed.api.kinds import KINDS

TOKEN = "ada-private-token"
COMMANDS = "/trainshed/v1"
JOBS = f"{COMMANDS}/namespaces/default/jobs"
MERGE, JSON_PATCH = ({"Content-Type": f"application/{kind}-patch+json"} for kind in ("merge", "json"))
KUEUE = "kueue.x-k8s.io/v1beta2"


def marked(doc, field="labels", **values):
    return doc | {"metadata": doc["metadata"] | {field: values}}


def idle(name, labels=None, **spec):
    return marked(job(name, container("sleep 600"), **spec), **(labels or {}))


def suspended(api, doc):
    api.create(doc)
    api.patch(doc, {"spec": {"suspend": True}})
    api.shed.until(doc["metadata"]["name"], "Held")
    return doc


def own_runtime(name, script, **spec):
    node = replicated("node", container(script, "node", image="lab/torch"), step="trainer", spec=spec)
    return runtime(name, node) | {"kind": "TrainingRuntime"}


def on_runtime(name, runtime_name):
    return train_job(name, runtime_name, {"runtimeRef": {"name": runtime_name, "kind": "TrainingRuntime"}})


def forbidden(reply):
    assert reply.status_code == 403, reply.text
    return reply.json()["message"]


@pytest.fixture(scope="module")
def adas(box):
    """A running job with a token in its variables, its command, its runtime, its progress and its log."""
    report = f"from trainshed.training import report_progress as r; r(1, 2, note='{TOKEN}')"
    doc = on_runtime("adas", "adas-runtime")
    doc["spec"]["trainer"] = {"env": [{"name": "KEY", "value": TOKEN}]}
    missing = {"name": "v", "hostPath": {"path": f"/{TOKEN}"}}
    box.ada.apply(
        own_runtime("adas-runtime", f'python -c "{report}"; echo {TOKEN}; sleep 600'),
        marked(doc, "annotations", note=TOKEN),
        document("Secret", "adas-secret", stringData={"key": TOKEN}),
        document("ConfigMap", "adas-map", data={"key": TOKEN}),
        job("adas-failure", container("true", volumeMounts=[mount("v", "/v")]), volumes=[missing]),
        env={"EXPORTED": TOKEN},
    )
    eventually(lambda: box.root.job("adas")["progress"] and box.api("ada").lines("adas") == [TOKEN])
    assert TOKEN in box.root.until("adas-failure", "Failed")["message"]
    return doc


def test_the_dashboard_shows_and_allows_each_user_what_their_commands_would(box, adas):
    (ada, adas_seat), (bob, bobs_seat) = signed_in(box.ada), signed_in(box.bob)
    box.bob.submit("bobs-page", "sleep 600")
    theirs = ("jobs/default/trainjob/adas", "jobs/default/job/adas-failure")

    assert adas_seat != bobs_seat
    assert all(TOKEN in ada.get(adas_seat + page).text for page in theirs)
    for page in ("", "jobs", "jobs?show=ended", "pools", "usage", *theirs):
        assert TOKEN not in bob.get(bobs_seat + page).raise_for_status().text, page
    assert "Only ada and administrators" in bob.get(bobs_seat + theirs[0]).text
    assert bob.get(adas_seat).status_code == 401

    own = f"{bobs_seat}jobs/default/trainjob/bobs-page"
    form = {"token": re.search(r'name="token" value="(\w+)"', bob.get(own).text)[1]}
    assert bob.post(f"{bobs_seat}{theirs[0]}/cancel", data=form).status_code == 403
    assert ada.post(f"{adas_seat}{theirs[0]}/cancel", data=form).status_code == 403
    assert bob.post(f"{own}/cancel", data=form).status_code == 303
    box.root.until("bobs-page", "Cancelled")
    assert box.root.job("adas")["state"] == "Running"


def test_m1_nobody_acts_on_anothers_job(box, adas):
    bob = box.api("bob")
    url, (pod,) = bob.url(adas, "adas"), bob.pods("adas")

    assert "is ada's" in box.bob("cancel", "adas", code=1).stderr
    assert "is ada's" in box.bob("logs", "adas", code=1).stderr
    forbidden(bob.http.post(f"{JOBS}/adas/hold"))
    forbidden(bob.http.patch(url, json={"metadata": {"labels": {keys.PRIORITY_CLASS: "low"}}}, headers=MERGE))
    forbidden(bob.http.delete(url))
    forbidden(bob.http.delete(bob.url(adas)))
    forbidden(bob.http.delete(bob.url(pod, pod["metadata"]["name"])))
    forbidden(bob.http.post(f"{COMMANDS}/stop"))
    assert bob.attempt(train_job("adas", "torch-distributed", command=["true"])).status_code == 409

    assert box.root.job("adas")["state"] == "Running"
    assert box.api("olga").lines("adas") == [TOKEN]


def test_m1_identity_comes_from_the_connection_or_a_token(box):
    bob = box.api("bob")
    bob.create(claimed := marked(document("ConfigMap", "claimed"), "annotations", **{keys.OWNER: "ada"}))
    assert bob.get(claimed)["metadata"]["annotations"][keys.OWNER] == "bob"

    secret = bob.http.headers["Authorization"].partition(".")[2]
    adas_name = box.api("ada").http.headers["Authorization"].partition(".")[0]
    for wrong in ("", "Bearer", adas_name, f"{adas_name}.", f"{adas_name}.{secret}"):
        assert bob.http.get("/api/v1/pods", headers={"Authorization": wrong}).status_code == 401
    assert bob.http.base_url.host == "127.0.0.1"


def test_a_revoked_token_ends_its_watches_and_no_one_elses(box):
    olga, bob = box.olga.api(), box.api("bob")
    forbidden(bob.http.post(f"{COMMANDS}/revoke", json={"user": "olga"}))

    with olga.stream("GET", "/api/v1/namespaces", params={"watch": "true"}) as watch:
        box.olga("kubeconfig", "--revoke")
        with pytest.raises(httpx.TransportError):
            watch.read()

    assert olga.get("/api/v1/pods").status_code == 401
    assert bob.http.get("/api/v1/pods").status_code == 200
    box.api("olga").http = box.olga.api()
    assert box.api("olga").http.get("/api/v1/pods").status_code == 200


def everything(api):
    """All that a user can read, as text."""
    lists = [kind.path() for kind in KINDS]
    commands = [f"{COMMANDS}/{listing}" for listing in ("jobs", "queues", "nodes", "runtimes")]
    commands += [f"{JOBS}/{name}{part}" for name in ("adas", "adas-failure") for part in ("", "/why")]
    table = {"Accept": "application/json;as=Table;v=v1;g=meta.k8s.io"}
    replies = [api.http.get(path) for path in (*lists, *commands)]
    replies += [api.http.get(path, headers=table) for path in lists]
    history = {"watch": "true", "resourceVersion": "1", "timeoutSeconds": "1"}
    watched = ("trainjobs", "workloads", "pods", "events", "secrets")
    replies += [api.http.get(kind.path(), params=history) for kind in KINDS if kind.plural in watched]
    return "\n".join(reply.raise_for_status().text for reply in replies)


def test_m3_others_see_who_runs_what_and_no_secret(box, adas):
    seen = everything(box.api("bob"))

    for secret in (TOKEN, base64.b64encode(TOKEN.encode()).decode(), SERVERS_SECRET, "adas-secret"):
        assert secret not in seen
    assert TOKEN not in box.root.logged()
    rows = {row["name"]: row for row in box.bob.json("jobs")}
    assert (rows["adas"]["owner"], rows["adas"]["state"], rows["adas"]["progress"]) == ("ada", "Running", None)
    assert TOKEN in box.api("ada").http.get(f"{COMMANDS}/jobs").text


def test_m3_a_patch_tells_nothing_of_what_it_would_find(box, adas):
    bob = box.api("bob")

    def guess(value):
        test = [{"op": "test", "path": "/spec/trainer/env/0/value", "value": value}]
        return forbidden(bob.http.patch(bob.url(adas, "adas"), json=test, headers=JSON_PATCH, params={"dryRun": "All"}))

    assert guess(TOKEN) == guess("wrong")


def test_m3_a_secret_is_hidden_even_from_administrators(box, adas):
    secret = document("Secret", "adas-secret")

    assert box.api("ada").get(secret)
    assert box.api("olga").get(secret) is None


def test_the_kubeflow_sdk_lists_a_namespace_that_holds_others_jobs(box, adas):
    from kubeflow.common.types import KubernetesBackendConfig
    from kubeflow.trainer import TrainerClient

    framework = {
        "metadata": {"labels": {"trainer.kubeflow.org/framework": "torch"}},
        "spec": {"mlPolicy": {"numNodes": 1}},
    }
    box.api("ada").patch(own_runtime("adas-runtime", ""), framework)
    client = TrainerClient(KubernetesBackendConfig(config_file=str(box.bob.kubeconfig()), namespace="default"))

    assert {found.name: found.status for found in client.list_jobs()}["adas"] == "Running"


@pytest.mark.parametrize(
    ("name", "source"),
    [("secret", {"secretRef": {"name": "adas-secret"}}), ("map", {"configMapRef": {"name": "adas-map"}})],
)
def test_a_pod_cannot_use_anothers_secret_or_config_map(box, adas, name, source):
    told = box.api("bob").failure(job(f"borrow-{name}", container("env", envFrom=[source])))

    assert "a job may use only its owner" in told
    assert TOKEN not in told


def test_a_pod_can_use_an_administrators_config_map(box):
    box.api("olga").create(document("ConfigMap", "site", data={"MIRROR": "nearby"}))

    reader = job("reader", container("echo $MIRROR", envFrom=[{"configMapRef": {"name": "site"}}]))
    assert box.api("bob").run(reader) == ["nearby"]


def test_a_users_runtime_never_runs_as_somebody_else(box, adas):
    for name in ("bob", "olga"):
        assert "would run as you" in forbidden(box.api(name).attempt(on_runtime("trusting", "adas-runtime")))
    forbidden(box.api("ada").attempt(own_runtime("torch-distributed", "true")))

    box.api("ada").create(early := own_runtime("added-later", "true"))
    box.api("olga").create(early | {"kind": "ClusterTrainingRuntime"})
    assert box.api("bob").get(early) is None


def test_nobody_takes_the_name_of_what_anothers_job_will_need(box, adas):
    ada, bob = box.api("ada"), box.api("bob")
    box.api("olga").http.post(f"{COMMANDS}/queues/shut/create", json={"gpus": 0}).raise_for_status()
    box.api("olga").patch(document("ClusterQueue", "shut", KUEUE), {"spec": {"stopPolicy": "Hold"}})
    ada.create(marked(mpi_job("later", container("true"), container("true")), **{keys.QUEUE_NAME: "shut"}))

    assert "ada's job later" in forbidden(bob.attempt(document("ConfigMap", "later-config")))
    forbidden(bob.attempt(document("Secret", f"submission-{box.root.job('later')['uid']}")))
    forbidden(bob.attempt(document("Secret", "x") | {"metadata": {"name": "x", "namespace": "trainshed-system"}}))
    bob.create(document("ConfigMap", "early-config"))
    assert "rename the job" in forbidden(ada.attempt(mpi_job("early", container("true"), container("true"))))


def test_m4_a_queue_is_for_the_users_and_groups_that_it_names(box):
    box.olga("queue", "create", "vision", "--gpus", 2, "--groups", "vision")
    bob, in_vision = box.api("bob"), {keys.QUEUE_NAME: "vision"}

    assert "is for the group vision" in box.bob("run", "--queue", "vision", "--", "true", code=1).stderr
    box.api("ada").run(marked(job("member", container("true")), **in_vision))
    forbidden(bob.attempt(document("LocalQueue", "back-door", KUEUE, spec={"clusterQueue": "vision"})))
    forbidden(bob.http.post(f"{COMMANDS}/queues/vision/set", json={"grants": {keys.USERS: "bob"}}))

    mover = suspended(bob, idle("mover"))
    forbidden(bob.http.patch(bob.url(mover, "mover"), json={"metadata": {"labels": in_vision}}, headers=MERGE))
    box.olga("queue", "set", "vision", "--users", "bob")
    bob.patch(mover, {"metadata": {"labels": in_vision}})
    box.root.until("mover", "Held", queue="vision", owner="bob")


def test_m4_a_pool_is_for_those_that_it_names(box):
    pool = document("ResourcePool", "reserved", "trainshed.dev/v1alpha1", spec={"gpus": [7]})
    box.api("olga").create(marked(pool, "annotations", **{keys.USERS: "ada"}))

    for label in (keys.POOL, keys.QUEUE_NAME):
        assert "pool reserved is for ada" in forbidden(
            box.api("bob").attempt(idle("gate-crasher", {label: "reserved"}))
        )
    box.api("ada").create(idle("invited", {keys.POOL: "reserved"}))


def test_m4_a_priority_above_normal_has_to_be_given(box):
    bob, olga, high = box.api("bob"), box.api("olga"), {keys.PRIORITY_CLASS: "high"}
    olga.create(document("PriorityClass", "urgent", "scheduling.k8s.io/v1", value=5000))

    assert "--priorities high" in forbidden(bob.attempt(idle("pushy", high)))
    forbidden(bob.attempt(idle("pushy", priorityClassName="urgent")))
    forbidden(bob.attempt(own_runtime("pushy", "true", priorityClassName="urgent")))
    modest = suspended(bob, idle("modest", {keys.PRIORITY_CLASS: "low"}))
    forbidden(bob.http.patch(bob.url(modest, "modest"), json={"metadata": {"labels": high}}, headers=MERGE))

    order = {"gpus": 0, "grants": {keys.PRIORITIES: "high"}}
    olga.http.post(f"{COMMANDS}/queues/deadline/create", json=order).raise_for_status()
    bob.create(idle("allowed", high | {keys.QUEUE_NAME: "deadline"}))
    granted = {"metadata": {"annotations": {keys.USERS: "bob"}}}
    olga.patch(document("PriorityClass", "urgent", "scheduling.k8s.io/v1"), granted)
    bob.create(idle("named", priorityClassName="urgent"))


def test_m4_the_servers_own_records_are_not_a_users_to_write(box, adas):
    bob, uid = box.api("bob"), box.root.job("adas")["uid"]
    disguised = idle("disguised")
    disguised["spec"]["template"]["metadata"] = {"labels": {keys.JOB_UID: uid}}
    reference = {"apiVersion": adas["apiVersion"], "kind": "TrainJob", "name": "adas", "uid": uid}

    assert keys.JOB_UID in forbidden(bob.attempt(disguised))
    for metadata in ({"ownerReferences": [reference]}, {"finalizers": ["example.com/stay"]}):
        forbidden(bob.attempt(idle("clinging") | {"metadata": {"name": "clinging", **metadata}}))
    for kind in KINDS:
        if kind.name in ("Pod", "Workload", "ClusterQueue", "ClusterTrainingRuntime", "ResourcePool", "Namespace"):
            forbidden(bob.attempt(document(kind.name, "mine", kind.api_version)))
    bob.create(own := idle("own"))
    forbidden(bob.http.patch(bob.url(own, "own") + "/status", json={"status": {"succeeded": 1}}, headers=MERGE))
