"""Whatever is sent gets an answer that is not a 500."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.rest.clients import APPLY, MERGE, patch, workload
from trainshed.api.kinds import CONFIG_MAP, WORKLOAD
from trainshed.server.rest.bodies import PROTOBUF

fuzz = settings(
    max_examples=150,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)

words = st.sampled_from(
    [
        *("metadata", "name", "labels", "annotations", "finalizers", "ownerReferences", "uid", "managedFields"),
        *("kind", "apiVersion", "spec", "podSets", "template", "containers", "status", "conditions", "type", "main"),
        *("$patch", "replace", "delete", "$retainKeys", "$setElementOrder/containers", "0", "-", ""),
        "kubectl.kubernetes.io/last-applied-configuration",
    ]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | words | st.text(st.characters(), max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=8,
)
parts = st.dictionaries(words, values, max_size=2) | values
documents = st.fixed_dictionaries({"metadata": parts | st.just({})}, optional={"spec": parts, "status": parts}) | values
pointers = st.lists(words, max_size=4).map(lambda steps: "".join(f"/{step}" for step in steps)) | values
operations = st.fixed_dictionaries(
    {"op": st.sampled_from(["add", "remove", "replace", "move", "copy", "test"]) | values, "path": pointers},
    optional={"from": pointers, "value": values},
)
patches = st.one_of(
    st.tuples(st.sampled_from([MERGE, APPLY, "application/strategic-merge-patch+json"]), documents),
    st.tuples(st.just("application/json-patch+json"), st.lists(operations | values, max_size=3)),
)


def delimited(number, data):
    return bytes([number << 3 | 2, len(data) & 0x7F | 0x80, len(data) >> 7]) + data


messages = st.recursive(
    st.binary(max_size=12)
    | st.sampled_from([b"name", b"\x08" + b"\xff" * 9 + b"\x01", b"\x08" + b"\xff" * 8 + b"\x01"]),
    lambda inner: st.lists(st.builds(delimited, st.integers(1, 14), inner), max_size=3).map(b"".join),
    max_leaves=6,
)


def assert_answered(response):
    assert response.status_code < 500, response.text
    assert response.is_success or response.json()["message"]


@pytest.fixture
def applied(api, namespace):
    path = WORKLOAD.path(namespace, "w")
    patch(api, path, workload("w"), APPLY, fieldManager="first").raise_for_status()
    return path


@fuzz
@given(patches, st.sampled_from(["", "/status"]), st.sampled_from(["kubectl", "kueue-admission"]))
def test_any_patch(api, applied, typed, subresource, manager):
    content_type, body = typed
    assert_answered(patch(api, applied + subresource, body, content_type, fieldManager=manager, force="true"))


@fuzz
@given(st.sampled_from(["PUT", "POST", "DELETE"]), documents)
def test_any_document(api, applied, method, body):
    path = applied.removesuffix("/w") if method == "POST" else applied
    headers = {"Content-Type": "application/json"}
    assert_answered(api.request(method, f"{path}?dryRun=All", content=json.dumps(body), headers=headers))


@pytest.mark.parametrize("junk", [b"%ff", b"%ed%a0%80", b"%00", b"\xff"])
def test_bytes_that_are_not_text_in_the_url_or_a_header(api, namespace, junk):
    maps, escaped = CONFIG_MAP.path(namespace), junk.decode() if junk.isascii() else f"%{junk.hex()}"
    for url in (f"{maps}/{escaped}", f"/{escaped}", f"{maps}?labelSelector={escaped}", f"{maps}?watch={escaped}"):
        assert_answered(api.get(url))
    headers = {b"Content-Type": b"application/" + junk, b"User-Agent": junk}
    assert_answered(api.post(maps, content=b"{}", headers=headers))


@fuzz
@given(st.sampled_from([b"ConfigMap", b"Job", b"Node", b"Service", b"Pod"]), messages, st.integers(0, 3))
def test_any_protobuf(api, namespace, kind, message, cut):
    body = b"k8s\0" + delimited(1, delimited(1, b"v1") + delimited(2, kind)) + delimited(2, message)
    content = body[: len(body) - cut]
    assert_answered(api.post(CONFIG_MAP.path(namespace), content=content, headers={"Content-Type": PROTOBUF}))
