"""What `prepare` does for every kind, and for the core kinds."""

import copy
import json
from contextlib import suppress
from pathlib import Path

import kubernetes.client
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.api import builders
from tests.api.builders import CONFIG_MAP, GPU, NAMESPACE, POD, QUEUE, SECRET, TRAIN_JOB, edited, prepared, refusal
from tests.jobs.builders import CORPUS, corpus
from trainshed.api import documents, kinds, schema
from trainshed.api.errors import Invalid

CONTAINER = "spec.containers[0]"
SAMPLES = [value for value in vars(builders).values() if isinstance(value, dict) and "kind" in value]


def assert_accepted_and_settled(doc):
    before = copy.deepcopy(doc)
    stored = prepared(doc)
    assert prepared(stored, stored) == stored
    assert doc == before


def test_the_peers_own_examples_are_accepted():
    corpus("kubeflow/runtimes/torch-distributed.yaml")
    files = [*CORPUS.glob("kubeflow/**/*.yaml"), *CORPUS.glob("yunikorn/*.yaml")]
    examples = [doc for file in files for doc in corpus(file) if doc.get("kind") not in (None, "PaddleJob")]
    assert len(examples) >= 40
    for doc in examples:
        assert_accepted_and_settled(doc)


def test_everything_that_kueue_accepted_is_accepted():
    for line in (Path(__file__).parents[1] / "conformance/kueue/cases.jsonl").read_text().splitlines():
        case = json.loads(line)
        for doc in case["manifests"] + [step["submit"] for step in case["steps"] if "submit" in step]:
            assert_accepted_and_settled(doc)


def test_one_reply_names_every_fault_with_its_fix():
    faults = {
        f"{CONTAINER}.env": [{"name": "A", "value": 1}, {"name": "B", "value": True}, {"name": "C", "value": "\0"}],
        f"{CONTAINER}.comand": ["true"],
        f"{CONTAINER}.imagePullPolicy": "always",
        f"{CONTAINER}.nodeSelector": {},
        f"{CONTAINER}.resources.limits": {"gpu": 1},
        "spec.tolerations": {"key": "a"},
        "spec.args": ["a"],
    }
    assert refusal(edited(POD, faults)) == {
        f"{CONTAINER}.env[0].value": "must be text, not 1; put quotes around it",
        f"{CONTAINER}.env[1].value": "must be text, not true; put quotes around it, since YAML reads a bare yes, no, "
        "on, off, true or false as a switch",
        f"{CONTAINER}.env[2].value": '"\\u0000" must be free of NUL characters, which no process can be given',
        f"{CONTAINER}.comand": 'unknown field; did you mean "command"?',
        f"{CONTAINER}.imagePullPolicy": 'must be Always, IfNotPresent or Never, not "always"',
        f"{CONTAINER}.nodeSelector": "unknown field; it belongs one level further out, so check its indentation",
        f"{CONTAINER}.resources.limits[gpu]": "is not a resource; write nvidia.com/gpu",
        "spec.tolerations": 'must be a list, not a mapping; start each entry with "- "',
        "spec.args": "unknown field; it belongs under containers[] or initContainers[], so check its indentation",
    }


def test_an_unknown_field_is_refused_when_strict_and_otherwise_dropped_with_a_warning():
    doc = edited(TRAIN_JOB, {"spec.trainer.numNode": 3})
    with pytest.raises(documents.UnknownFields):
        documents.prepare(kinds.TRAIN_JOB, doc)
    warning = 'unknown field "spec.trainer.numNode" was dropped; did you mean "numNodes"?'
    assert documents.prepare(kinds.TRAIN_JOB, doc, strict=False) == (prepared(TRAIN_JOB), [warning])


def test_null_reads_as_absent():
    nulls = ["metadata.creationTimestamp", "spec.suspend", "spec.trainer.env", "spec.whatever", "status"]
    assert prepared(edited(TRAIN_JOB, dict.fromkeys(nulls))) == prepared(TRAIN_JOB)
    volumes = prepared(edited(POD, {"spec.volumes": [{"name": "v", "emptyDir": None}]}))["spec"]["volumes"]
    assert volumes == [{"name": "v", "emptyDir": {}}]


@pytest.mark.parametrize("name", ["a.b", "1st", "a/b", "..", "A", "a\n", "a" * 64, "", 7])
def test_v1_a_name_that_would_break_later_is_refused(name):
    assert list(refusal(edited(TRAIN_JOB, {"metadata.name": name}))) == ["metadata.name"]


def test_v1_a_generated_name_keeps_the_same_rule():
    assert prepared(TRAIN_JOB | {"metadata": {"generateName": "run-"}})["metadata"] == {"generateName": "run-"}
    assert list(refusal(TRAIN_JOB | {"metadata": {"generateName": "../"}})) == ["metadata.generateName"]


@pytest.mark.parametrize("amount", [-1, "NaN", float("nan"), float("inf"), 2**63, "1e999", 0.5, "500m", True])
def test_v2_bad_numbers_are_refused_by_field(amount):
    for doc, field in (
        (TRAIN_JOB, f"spec.trainer.resourcesPerNode.requests[{GPU}]"),
        (TRAIN_JOB, "spec.trainer.numNodes"),
        (QUEUE, "spec.resourceGroups[0].flavors[0].resources[0].nominalQuota"),
    ):
        assert list(refusal(edited(doc, {field: amount}))) == [field]


def test_v2_zero_nodes_are_refused_and_a_weight_of_zero_is_not():
    assert refusal(edited(TRAIN_JOB, {"spec.trainer.numNodes": 0})) == {
        "spec.trainer.numNodes": "must be at least 1, not 0"
    }
    assert prepared(edited(QUEUE, {"spec.fairSharing.weight": 0}))["spec"]["fairSharing"] == {"weight": 0}


@pytest.mark.parametrize(
    ("doc", "changes", "field", "words"),
    [
        (POD, {"kind": "pod"}, "kind", 'did you mean "Pod"'),
        (POD, {"kind": "PaddleJob"}, "kind", "PaddleJob is not supported"),
        (POD, {"kind": "AdmissionCheck"}, "kind", "admission checks"),
        (POD, {"kind": "MultiKueueCluster"}, "kind", "MultiKueue"),
        (QUEUE, {"apiVersion": "kueue.x-k8s.io/v1"}, "apiVersion", "v1beta2 or kueue.x-k8s.io/v1beta1"),
        (POD, {"spec.resourceClaims": [{"name": "gpu"}]}, "spec.resourceClaims", "DRA"),
        (POD, {f"{CONTAINER}.resources.limits[{GPU}]": 0}, f"{CONTAINER}.resources.requests[{GPU}]", "above the limit"),
        (POD, {"spec.initContainers": [{"name": "node"}]}, f"{CONTAINER}.name", "already listed"),
        (POD, {"metadata.labels[a b]": "c"}, "metadata.labels[a b]", "the key must be"),
        (POD, {"metadata.labels[a]": "b/c"}, "metadata.labels[a]", "must be at most 63"),
        (
            POD,
            {f"{CONTAINER}.volumeMounts": [{"name": "v", "mountPath": "/v", "subPath": "a/../.."}]},
            f"{CONTAINER}.volumeMounts[0].subPath",
            "inside the volume",
        ),
        (CONFIG_MAP, {"data[..]": ""}, "data[..]", "the key must be"),
        (CONFIG_MAP, {"data[a/b]": ""}, "data[a/b]", "the key must be"),
        (SECRET, {"data[password]": "plain text"}, "data[password]", "stringData"),
    ],
)
def test_refusals(doc, changes, field, words):
    assert words in refusal(edited(doc, changes))[field]


def test_a_secret_stores_its_plain_text_encoded_and_can_be_sealed():
    sealed = prepared(SECRET | {"immutable": True})
    assert (sealed["data"], sealed["type"], "stringData" in sealed) == ({"token": "YWJj"}, "Opaque", False)
    assert prepared(SECRET | {"immutable": True}, sealed) == sealed
    assert list(refusal(edited(SECRET, {"stringData.token": "new"}), sealed)) == ["data.token", "immutable"]


def test_a_namespace_is_active_and_labelled_with_its_name():
    stored = prepared(edited(NAMESPACE, {"metadata.labels[kubernetes.io/metadata.name]": "another"}))
    assert (stored["metadata"]["labels"], stored["status"]) == (
        {"kubernetes.io/metadata.name": "x"},
        {"phase": "Active"},
    )


def test_a_pod_may_have_every_field_that_the_kubernetes_client_knows():
    def missing(model, described, path):
        for attribute, name in model.attribute_map.items():
            inner = getattr(kubernetes.client, model.openapi_types[attribute].removeprefix("list[").rstrip("]"), None)
            child = described["properties"].get(name)
            if child is None:
                yield f"{path}.{name}"
            elif inner and "properties" in child.get("items", child):
                yield from missing(inner, child.get("items", child), f"{path}.{name}")

    pod = schema.openapi(kinds.POD, "v1")["properties"]["spec"]
    added_after_1_34 = {"spec.workloadRef"}
    assert set(missing(kubernetes.client.V1PodSpec, pod, "spec")) <= added_after_1_34


def test_schemas_describe_each_version_in_its_own_words():
    described = {(k, v): json.dumps(schema.openapi(k, v)) for k in kinds.KINDS for v in k.versions}
    assert not any("$ref" in text for text in described.values())
    old, new = (
        schema.openapi(kinds.CLUSTER_QUEUE, v)["properties"]["spec"]["properties"] for v in ("v1beta1", "v1beta2")
    )
    assert (old.keys() - new.keys(), new.keys() - old.keys()) == ({"cohort", "admissionChecks"}, {"cohortName"})
    assert new["stopPolicy"] == {
        "type": "string",
        "enum": ["Hold", "HoldAndDrain", "None"],
        "default": "None",
        "description": "Hold admits nothing new. HoldAndDrain also evicts what is running.",
    }


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "a", "1", "auto", "\0"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("name"), inner))


@settings(max_examples=200, deadline=None, database=None, derandomize=True)
@given(st.data())
def test_any_value_in_any_field_is_stored_for_good_or_is_invalid(data):
    old = prepared(data.draw(st.sampled_from(SAMPLES)))
    kind, part = documents.kind_of(old), (doc := copy.deepcopy(old))
    described = schema.openapi(kind, kind.versions[0])
    while True:
        key = 0 if isinstance(part, list) else data.draw(st.sampled_from([*part, *described.get("properties", ["a"])]))
        child = part[key] if key == 0 else part.get(key)
        if not (child and isinstance(child, dict | list) and data.draw(st.integers(0, 5))):
            break
        part, described = child, described.get("items") or described.get("properties", {}).get(key, {})
    part[key] = data.draw(VALUES)

    with suppress(Invalid):
        stored = prepared(doc)
        assert prepared(stored) == stored
        prepared(doc, old)
    with suppress(Invalid):
        assert not kind.has_status or documents.prepare_status(kind, doc, old).get("spec") == old.get("spec")
