"""Quantities, durations, selectors, patches and a pod's requests."""

import copy
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.api.builders import GPU
from trainshed.api import duration, kinds, patches, pods, quantity, selectors
from trainshed.api.errors import BadRequest

few = settings(max_examples=150, deadline=None, database=None, derandomize=True)


@pytest.mark.parametrize(
    ("value", "resource", "amount", "canonical"),
    [
        ("1.5", "cpu", 1500, "1500m"),
        (0.1, "cpu", 100, "100m"),
        ("2000m", "cpu", 2000, "2"),
        ("1u", "cpu", 1, "1m"),
        ("1.5Gi", "memory", 3 * 2**29, "1536Mi"),
        ("1e9", "memory", 10**9, "1G"),
        ("1E", "memory", 10**18, "1E"),
        (8.0, GPU, 8, "8"),
        (0, "memory", 0, "0"),
    ],
)
def test_quantities_are_read_and_written_as_kubernetes_does(value, resource, amount, canonical):
    assert quantity.parse(value, resource) == amount
    assert quantity.render(amount, resource) == canonical


@pytest.mark.parametrize(("value", "words"), [("16GB", "write 16Gi"), (True, "not a quantity"), ("1e3Gi", "quantity")])
def test_a_bad_quantity_says_what_to_write(value, words):
    with pytest.raises(ValueError, match=words):
        quantity.parse(value, "memory")


@few
@given(st.integers(0, quantity.LARGEST), st.sampled_from(["cpu", "memory", GPU]))
def test_a_rendered_quantity_reads_back(amount, resource):
    assert quantity.parse(quantity.render(amount, resource), resource) == amount


@pytest.mark.parametrize(
    ("text", "seconds"), [("0s", 0), ("1m30s", 90), ("1h30m", 5400), ("3d", 259200), ("500ms", 0.5)]
)
def test_durations(text, seconds):
    assert (duration.parse(text), duration.render(seconds)) == (seconds, text)


@pytest.mark.parametrize(("text", "words"), [("30", "no unit"), ("-5s", "like 90s"), ("99999d", "too long")])
def test_a_bad_duration_says_what_to_write(text, words):
    with pytest.raises(ValueError, match=words):
        duration.parse(text)


@few
@given(st.integers(0, 2**31 - 1))
def test_a_rendered_duration_reads_back(seconds):
    assert duration.parse(duration.render(seconds)) == seconds


@few
@given(st.text("0123456789.+-eEmsdhKMGi ", max_size=12) | st.text(max_size=5))
def test_any_text_is_an_amount_or_a_value_error(text):
    with suppress(ValueError):
        assert 0 <= quantity.parse(text, "cpu") <= quantity.LARGEST
    with suppress(ValueError):
        assert duration.parse(text) >= 0


@pytest.mark.parametrize(
    ("text", "selected"),
    [
        ("", True),
        ("a.io/job=j,role in (launcher, node)", True),
        ("role notin (node)", False),
        ("missing!=x,!missing,role", True),
        ("missing=", False),
        ("rank>2,rank<4", True),
        ("role>2", False),
    ],
)
def test_label_selectors(text, selected):
    assert selectors.parse_labels(text)({"a.io/job": "j", "role": "node", "rank": "3"}) is selected


def test_field_selectors_take_only_the_fields_of_their_kind():
    running = selectors.parse_fields(kinds.POD, "spec.nodeName=n,status.phase!=Failed")
    assert running({"spec": {"nodeName": "n"}})
    assert not running({"spec": {"nodeName": "n"}, "status": {"phase": "Failed"}})
    with pytest.raises(BadRequest, match=r"not supported: spec\.nodeName"):
        selectors.parse_fields(kinds.TRAIN_JOB, "spec.nodeName=n")


@few
@given(st.lists(st.sampled_from(["a", "1", "=", "!", ",", "(", ")", " in ", ">", "metadata.name"])).map("".join))
def test_any_selector_works_or_is_a_bad_request(text):
    with suppress(BadRequest):
        assert selectors.parse_labels(text)({"a": "1"}) in (True, False)
    with suppress(BadRequest):
        assert selectors.parse_fields(kinds.POD, text)({"metadata": {"name": "a"}}) in (True, False)


def test_a_merge_patch_replaces_lists_and_removes_nulls():
    patched = patches.merge({"a": {"b": 1, "c": 2}, "env": [1]}, {"a": {"b": None}, "env": [2], "d": {"e": None}})
    assert patched == {"a": {"c": 2}, "env": [2], "d": {}}


def test_a_strategic_patch_merges_by_name_and_leaves_its_arguments_alone():
    doc = {"containers": [{"name": "a", "env": [{"name": "X", "value": "1"}]}, {"name": "b"}], "tolerations": [1]}
    before = copy.deepcopy(doc)
    changes = [{"name": "a", "env": [{"name": "Y"}]}, {"name": "b", "$patch": "delete"}, {"name": "c"}]
    order = [{"name": "c"}, {"name": "a"}]

    patched = patches.strategic(doc, {"containers": changes, "$setElementOrder/containers": order, "tolerations": [2]})

    merged = {"name": "a", "env": [{"name": "X", "value": "1"}, {"name": "Y"}]}
    assert patched == {"containers": [{"name": "c"}, merged], "tolerations": [2]}
    assert doc == before
    with pytest.raises(BadRequest, match="needs its name"):
        patches.strategic(doc, {"containers": [{"image": "i"}]})


def test_a_pod_requests_the_larger_of_its_start_and_its_run():
    def container(side="requests", **amounts):
        return {"resources": {side: amounts}}

    sidecar = container(cpu=1, memory=10) | {"restartPolicy": "Always"}
    spec = {
        "initContainers": [sidecar, container(cpu=4, memory=1)],
        "containers": [container(cpu=1), container("limits", cpu=1, memory=100)],
        "overhead": {"cpu": "100m"},
    }
    assert pods.requests(spec) == {"cpu": 5100, "memory": 110}
