"""What other clients rely on and kubectl does not show."""

import json
from itertools import islice

import pytest

from tests.rest.clients import APPLY, condition, config_map, kueue, patch, watching, workload
from trainshed.api.kinds import CLUSTER_QUEUE, CONFIG_MAP, WORKLOAD
from trainshed.server.rest.bodies import DEEPEST, LARGEST

JSON = {"Content-Type": "application/json"}


@pytest.fixture
def maps(namespace):
    return CONFIG_MAP.path(namespace)


def names(response):
    return [item["metadata"]["name"] for item in response.json()["items"]]


def summary(events, count):
    return [(event["type"], event["object"]["metadata"].get("name")) for event in islice(events, count)]


def test_a_missing_object_or_namespace_is_named_in_the_details(api, namespace):
    status = api.get(WORKLOAD.path(namespace, "nope")).json()
    assert (status["code"], status["reason"]) == (404, "NotFound")
    assert status["details"] == {"name": "nope", "group": "kueue.x-k8s.io", "kind": "workloads"}
    status = api.post(CONFIG_MAP.path("nowhere"), json=config_map("c")).json()
    assert (status["code"], status["details"]["kind"], status["details"]["name"]) == (404, "namespaces", "nowhere")


@pytest.mark.parametrize(
    ("method", "path", "code", "words"),
    [
        ("GET", "/apis/apps/v1/deployments", 404, "api-resources"),
        ("GET", "/no/such/page", 404, "/no/such/page"),
        ("GET", "/api/v1/pods/p", 404, "NAMESPACE"),
        ("GET", "/api/v1/namespaces/default/pods/p/exec", 404, "does not serve"),
        ("POST", "/api/v1/secrets", 405, "POST"),
        ("DELETE", "/api/v1/pods", 405, "DELETE"),
        ("GET", "/api/v1/pods?fieldSelector=spec.colour=red", 400, "spec.colour"),
        ("GET", "/api/v1/pods?labelSelector=a in b", 400, "label selector"),
        ("GET", "/api/v1/pods?watch=true&resourceVersion=soon", 400, "resourceVersion"),
        ("DELETE", "/api/v1/namespaces/default/pods/p?dryRun=Some", 400, "dryRun"),
    ],
)
def test_a_wrong_request_gets_a_status_that_says_why(api, method, path, code, words):
    response = api.request(method, path)
    assert (response.status_code, response.json()["code"], response.json()["kind"]) == (code, code, "Status")
    assert words in response.json()["message"]


def test_names_are_generated_and_never_taken_twice(api, maps):
    unnamed = config_map("") | {"metadata": {"generateName": "run-"}}
    first, second = (api.post(maps, json=unnamed).json()["metadata"]["name"] for _ in range(2))
    assert first != second and first.startswith("run-")
    assert api.post(maps, json=config_map(first)).json()["reason"] == "AlreadyExists"


def test_a_write_that_changes_nothing_keeps_its_version(api, maps):
    created = patch(api, f"{maps}/c", config_map("c", a="1"), APPLY, fieldManager="me")
    assert created.status_code == 201
    assert patch(api, f"{maps}/c", config_map("c", a="1"), APPLY, fieldManager="me").json() == created.json()
    assert patch(api, f"{maps}/c", {"data": {"a": "1"}}).json() == created.json()
    assert api.put(f"{maps}/c", json=created.json()).json() == created.json()


def test_the_document_must_agree_with_the_url(api, maps):
    api.post(maps, json=config_map("c"))
    for change in ({"kind": "Secret"}, {"metadata": {"name": "d"}}, {"metadata": {"namespace": "default"}}):
        assert "in the URL" in patch(api, f"{maps}/c", change).json()["message"]


def test_a_repeated_key_is_refused_or_warned_of(api, maps):
    body = '{"metadata": {"name": "c"}, "data": {"a": "1", "a": "2"}}'
    strict = api.post(maps, content=body, headers=JSON, params={"fieldValidation": "Strict"})
    assert (strict.status_code, 'duplicate field "a"' in strict.json()["message"]) == (400, True)
    assert api.post(maps, content=body, headers=JSON).headers["Warning"] == r'299 - "duplicate field \"a\""'


def test_users_text_in_warnings_cannot_break_the_headers(api, maps):
    fields = {'x"\r\nInjected: yes\\': 1, "y" * 20_000: 1} | {f"extra{index}": 1 for index in range(200)}
    response = api.post(maps, json=config_map("c") | fields)
    warnings = response.headers.get_list("Warning")
    assert (response.status_code, "Injected" in response.headers) == (201, False)
    assert 1 < len(warnings) < 50
    assert "Injected: yes" in json.loads(warnings[0].removeprefix("299 - "))


def test_yaml_is_read_too(api, maps):
    body = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: c}\ndata: {a: b}\n"
    response = api.patch(f"{maps}/c?fieldManager=me", content=body, headers={"Content-Type": APPLY})
    assert response.json()["data"] == {"a": "b"}


def test_yaml_cannot_bring_in_what_json_cannot(api, maps):
    half_a_character = json.dumps(config_map("c", a="\ud800"))
    multiplied = f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 50}]"
    for body, code in ((half_a_character, 400), (multiplied, 413)):
        assert api.post(maps, content=body, headers={"Content-Type": "application/yaml"}).status_code == code


def test_bodies_and_the_objects_that_patches_make_have_limits(api, maps):
    assert api.post(maps, json=config_map("c", a="x" * LARGEST)).status_code == 413
    for depth in (DEEPEST + 1, 100_000):
        assert "nested" in api.post(maps, content="[" * depth + "]" * depth, headers=JSON).json()["message"]

    api.post(maps, json=config_map("c", a="x"))
    doubling = [{"op": "copy", "from": "/data", "path": f"/data/{index}"} for index in range(60)]
    assert patch(api, f"{maps}/c", doubling, "application/json-patch+json").status_code == 413


def test_deleting_honours_preconditions_selectors_and_finalizers(api, maps):
    for name, team in (("a", "vision"), ("b", "vision"), ("c", "speech")):
        api.post(maps, json=config_map(name, {"team": team}))
    assert api.request("DELETE", f"{maps}/c", json={"preconditions": {"uid": "another"}}).status_code == 409
    assert names(api.delete(maps, params={"labelSelector": "team=vision", "dryRun": "All"})) == ["a", "b"]
    assert names(api.get(maps)) == ["a", "b", "c"]

    api.delete(maps, params={"labelSelector": "team=vision"})
    patch(api, f"{maps}/c", {"metadata": {"finalizers": ["example.com/wait"]}})
    assert "deletionTimestamp" in api.delete(f"{maps}/c").json()["metadata"]
    assert names(api.get(maps)) == ["c"]
    patch(api, f"{maps}/c", {"metadata": {"finalizers": None}})
    assert names(api.get(maps)) == []


def test_a_watch_gives_every_change_since_the_list_as_objects_enter_and_leave_it(api, maps):
    api.post(maps, json=config_map("early", {"team": "vision"}))
    version = api.get(maps).json()["metadata"]["resourceVersion"]
    api.post(maps, json=config_map("missed", {"team": "vision"}))
    api.post(maps, json=config_map("mover"))

    with watching(api, maps, resourceVersion=version, labelSelector="team=vision") as events:
        for labels in ({"team": "vision"}, {"more": "yes"}, {"team": "speech"}):
            patch(api, f"{maps}/mover", {"metadata": {"labels": labels}})
        api.delete(f"{maps}/mover")
        api.delete(f"{maps}/early")
        assert summary(events, 5) == [
            ("ADDED", "missed"),
            ("ADDED", "mover"),
            ("MODIFIED", "mover"),
            ("DELETED", "mover"),
            ("DELETED", "early"),
        ]


def test_a_watch_can_send_what_exists_mark_its_end_and_time_out(api, maps):
    api.post(maps, json=config_map("c"))
    metadata_only = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}
    with watching(api, maps, metadata_only, sendInitialEvents="true", timeoutSeconds=1) as events:
        added, bookmark = events
    assert (added["type"], added["object"]["kind"], bookmark["type"]) == ("ADDED", "PartialObjectMetadata", "BOOKMARK")
    assert bookmark["object"]["metadata"]["annotations"] == {"k8s.io/initial-events-end": "true"}


def test_a_watch_from_a_version_that_the_store_does_not_know_is_told_to_list_again(api, maps):
    with watching(api, maps, resourceVersion=10**15) as events:
        [event] = events
    assert (event["type"], event["object"]["code"], event["object"]["reason"]) == ("ERROR", 410, "Expired")


def test_an_applied_field_stays_until_its_last_manager_drops_it(api, namespace):
    def apply(manager, **spec):
        document = kueue("ClusterQueue", namespace, **spec)
        return patch(api, CLUSTER_QUEUE.path(name=namespace), document, APPLY, fieldManager=manager).json()

    apply("one", cohortName="lab", fairSharing={"weight": "2"})
    assert apply("two", cohortName="other")["details"]["causes"][0]["field"] == ".spec.cohortName"
    apply("two", cohortName="lab", queueingStrategy="StrictFIFO")

    spec = apply("one")["spec"]
    assert (spec["cohortName"], spec["queueingStrategy"], "fairSharing" in spec) == ("lab", "StrictFIFO", False)
    assert "cohortName" not in apply("two")["spec"]


def test_a_controller_built_on_kueue_can_give_back_an_admission_that_we_made(api, namespace):
    quota = {
        "coveredResources": ["cpu"],
        "flavors": [{"name": namespace, "resources": [{"name": "cpu", "nominalQuota": 1}]}],
    }
    for plural, document in (
        ("resourceflavors", kueue("ResourceFlavor", namespace)),
        ("clusterqueues", kueue("ClusterQueue", namespace, namespaceSelector={}, resourceGroups=[quota])),
        (f"namespaces/{namespace}/localqueues", kueue("LocalQueue", "team", clusterQueue=namespace)),
        (f"namespaces/{namespace}/workloads", workload("w", queue="team")),
    ):
        api.post(f"/apis/kueue.x-k8s.io/v1beta2/{plural}", json=document).raise_for_status()
    with watching(api, WORKLOAD.path(namespace)) as events:
        admitted = next(e["object"] for e in events if "admission" in e["object"].get("status", {}))

    # As Go encodes an otherwise empty Workload.
    metadata = {"name": "w", "uid": admitted["metadata"]["uid"], "creationTimestamp": None}
    conditions = [condition("QuotaReserved", "False"), condition("Admitted", "False")]
    release = {"metadata": metadata, "spec": {"podSets": None}, "status": {"conditions": conditions}}
    path = WORKLOAD.path(namespace, "w") + "/status"
    assert 'conflict with "trainshed"' in patch(api, path, release, APPLY, fieldManager="other").json()["message"]
    released = patch(api, path, release, APPLY, fieldManager="kueue-admission", force="true").json()

    assert "admission" not in released["status"]
    assert released["spec"] == admitted["spec"]
