"""The real kubectl against a real server."""

import base64
import json

import pytest

from tests.rest.clients import condition, config_map, kueue, workload


def test_apply_creates_then_changes_and_removes_and_then_does_nothing(kubectl, namespace):
    first = kueue("ClusterQueue", namespace, cohortName="lab", queueingStrategy="StrictFIFO")
    second = kueue("ClusterQueue", namespace, cohortName="other")
    assert "created" in kubectl("apply", document=first)
    assert "configured" in kubectl("apply", document=second)
    stored = kubectl.get("cq", namespace)
    assert (stored["spec"]["cohortName"], stored["spec"]["queueingStrategy"]) == ("other", "BestEffortFIFO")
    assert "unchanged" in kubectl("apply", document=second)


def test_a_list_of_core_objects_applies_without_a_warning(kubectl):
    for data in ({"a": "1", "b": "2"}, {"a": "3"}):
        listing = {"apiVersion": "v1", "kind": "List", "items": [config_map("one", **data), config_map("two")]}
        result = kubectl.attempt("apply", document=listing)
        assert (result.returncode, result.stderr) == (0, "")
    assert kubectl.get("cm", "one")["data"] == {"a": "3"}


def test_an_invalid_change_names_its_field_and_the_previous_object_stays(kubectl, namespace):
    kubectl("apply", document=kueue("ClusterQueue", namespace, queueingStrategy="StrictFIFO"))
    before = kubectl.get("cq", namespace)["spec"]

    error = kubectl.refused("apply", document=kueue("ClusterQueue", namespace, queueingStrategy="Random"))

    assert f'The ClusterQueue "{namespace}" is invalid' in error
    assert "spec.queueingStrategy" in error
    assert kubectl.get("cq", namespace)["spec"] == before


def test_an_unknown_field_is_refused_warned_of_or_dropped_as_asked(kubectl):
    def misspelt(name):
        return config_map(name) | {"dota": {}}

    error = kubectl.refused("create", document=misspelt("strict"))
    assert "BadRequest" in error and "dota" in error
    assert "dota" in kubectl.attempt("create", "--validate=warn", document=misspelt("warn")).stderr
    assert kubectl.attempt("create", "--validate=ignore", document=misspelt("ignore")).stderr == ""
    stored = kubectl.get("cm")["items"]
    assert [(obj["metadata"]["name"], "dota" in obj) for obj in stored] == [("ignore", False), ("warn", False)]


def test_both_versions_of_kueue_show_one_object(kubectl, namespace):
    kubectl("apply", document=kueue("ClusterQueue", namespace, "v1beta1", cohort="lab"))
    assert kubectl.get("cq", namespace)["spec"]["cohortName"] == "lab"
    kubectl("apply", document=kueue("ClusterQueue", namespace, "v1beta1", cohort="other"))
    assert kubectl.get("clusterqueues.v1beta1.kueue.x-k8s.io", namespace)["spec"]["cohort"] == "other"


def test_the_create_subcommands_which_send_protobuf(kubectl, namespace):
    kubectl("create", "configmap", "settings", "--from-literal=rate=0.1", "--from-literal=empty=")
    kubectl("create", "secret", "generic", "token", "--from-literal=key=héllo")
    kubectl("create", "priorityclass", namespace, "--value=-5", "--description=spare")
    kubectl("create", "service", "clusterip", "web", "--tcp=80:http", "--tcp=81:8081")
    kubectl("create", "namespace", f"{namespace}-more")

    assert kubectl.get("cm", "settings")["data"] == {"rate": "0.1", "empty": ""}
    assert base64.b64decode(kubectl.get("secret", "token")["data"]["key"]).decode() == "héllo"
    assert kubectl.get("pc", namespace)["value"] == -5
    assert [(p["port"], p["targetPort"]) for p in kubectl.get("svc", "web")["spec"]["ports"]] == [
        (80, "http"),
        (81, 8081),
    ]
    assert kubectl("get", "ns", f"{namespace}-more").split()[3:5] == [f"{namespace}-more", "Active"]


def test_patch_edit_label_and_replace(kubectl):
    kubectl("create", document=config_map("c", old="0"))
    kubectl("patch", "cm", "c", "-p", '{"data": {"strategic": "1"}}')
    kubectl("patch", "cm", "c", "--type=merge", "-p", '{"data": {"merge": "2", "old": null}}')
    kubectl("patch", "cm", "c", "--type=json", "-p", '[{"op": "add", "path": "/data/json", "value": "before"}]')
    kubectl("edit", "cm", "c", KUBE_EDITOR="sed -i s/before/edited/")
    kubectl("label", "cm", "c", "team=vision")

    [stored] = kubectl.get("cm", "-l", "team in (vision, speech)")["items"]
    assert stored["data"] == {"strategic": "1", "merge": "2", "json": "edited"}
    kubectl("replace", document=stored | {"data": {"only": "this"}})
    assert "Conflict" in kubectl.refused("replace", document=stored)
    assert kubectl.get("cm", "c")["data"] == {"only": "this"}


@pytest.mark.parametrize("side", ["--server-side=false", "--server-side=true"])
def test_diff_shows_the_change_and_nothing_else(kubectl, side):
    kubectl("apply", side, document=config_map("c", rate="1"))
    assert kubectl("diff", side, document=config_map("c", rate="1")) == ""

    result = kubectl.attempt("diff", side, document=config_map("c", rate="2"))

    changed = [line for line in result.stdout.splitlines() if line.startswith(("- ", "+ "))]
    assert (result.returncode, changed) == (1, ['-  rate: "1"', '+  rate: "2"'])


def test_no_dry_run_changes_anything(kubectl):
    kubectl("apply", document=config_map("c", rate="1"))
    before = kubectl.get("cm")["items"]
    changed = config_map("c", rate="2")

    for arguments, document in (
        (["create"], config_map("new", rate="2")),
        (["create", "configmap", "new", "--from-literal=rate=2"], None),
        (["apply"], changed),
        (["apply", "--server-side"], changed),
        (["apply", "--server-side"], config_map("new", rate="2")),
        (["replace"], changed),
        (["patch", "cm", "c", "-p", '{"data": {"rate": "2"}}'], None),
    ):
        answer = json.loads(kubectl(*arguments, "--dry-run=server", "-o", "json", document=document))
        assert answer["data"] == {"rate": "2"}, arguments
    assert "deleted" in kubectl("delete", "cm", "c", "--dry-run=server")
    assert "created" in kubectl("apply", "--dry-run=client", document=config_map("new"))
    assert "metadata.name" in kubectl.refused("create", "--dry-run=server", document=config_map("No Good"))

    assert kubectl.get("cm")["items"] == before


def test_server_side_apply_takes_over_from_the_client_side_and_gives_back(kubectl):
    kubectl("apply", document=config_map("c", kept="1", changed="1", dropped="1"))
    kubectl("patch", "cm", "c", "-p", '{"data": {"theirs": "1"}}')

    result = kubectl.attempt("apply", "--server-side", document=config_map("c", kept="1", changed="2", later="1"))
    assert (result.returncode, result.stderr) == (0, "")
    assert kubectl.get("cm", "c")["data"] == {"kept": "1", "changed": "2", "later": "1", "theirs": "1"}

    kubectl("apply", document=config_map("c", kept="1"))
    assert kubectl.get("cm", "c")["data"] == {"kept": "1", "theirs": "1"}


def test_server_side_apply_reports_a_conflict_unless_forced(kubectl):
    kubectl("apply", "--server-side", document=config_map("c", rate="1"))
    kubectl("patch", "cm", "c", "-p", '{"data": {"rate": "2"}}')

    error = kubectl.refused("apply", "--server-side", document=config_map("c", rate="1"))
    assert 'conflict with "kubectl-patch": .data.rate' in error

    kubectl("apply", "--server-side", "--force-conflicts", document=config_map("c", rate="1"))
    stored = kubectl.get("cm", "c")
    assert stored["data"] == {"rate": "1"}
    assert [entry["manager"] for entry in stored["metadata"]["managedFields"]] == ["kubectl"]


def test_conditions_applied_to_the_status_merge_by_type_and_can_be_waited_for(kubectl):
    def apply_status(manager, *conditions):
        document = workload("w", queue="ignored") | {"status": {"conditions": list(conditions)}}
        kubectl("apply", "--server-side", "--subresource=status", f"--field-manager={manager}", document=document)

    kubectl("create", document=workload("w"))
    with kubectl.streaming("wait", "workload/w", "--for=condition=Third", "--timeout=30s") as output:
        apply_status("one", condition("First"))
        apply_status("two", condition("Second"))
        apply_status("one", condition("Third"))
        assert "condition met" in output.read()

    stored = kubectl.get("workload", "w")
    assert {c["type"] for c in stored["status"]["conditions"] if c["reason"] == "Test"} == {"Second", "Third"}
    assert stored["spec"]["queueName"] == "absent"


def test_get_watch_prints_a_row_for_each_change(kubectl):
    kubectl("create", document=config_map("c"))
    with kubectl.streaming("get", "cm", "-w", "--output-watch-events") as lines:
        assert next(lines).split() == ["EVENT", "NAME", "DATA", "AGE"]
        kubectl("patch", "cm", "c", "-p", '{"data": {"a": "1"}}')
        kubectl("delete", "cm", "c")
        rows = [next(lines).split()[:3] for _ in range(3)]
    assert rows == [["ADDED", "c", "0"], ["MODIFIED", "c", "1"], ["DELETED", "c", "1"]]


def test_every_kind_can_be_listed_and_explained(kubectl):
    resources = kubectl("api-resources", "--verbs=list", "-o", "name").split()
    assert {"trainjobs.trainer.kubeflow.org", "clusterqueues.kueue.x-k8s.io", "pods"} <= set(resources)
    assert "PENDING WORKLOADS" in kubectl("get", "-A", "-o", "wide", "--sort-by=.metadata.name", "cq")
    assert "torch-distributed" in kubectl("get", "-A", "-o", "wide", ",".join(resources))
    assert "numNodes" in kubectl("explain", "trainjob.spec.trainer")
    assert "cohort\t<string>" in kubectl("explain", "cq.spec", "--api-version=kueue.x-k8s.io/v1beta1")
    assert "Allocatable" in kubectl("describe", "nodes")
    assert "Server Version" in kubectl("version")


def test_who_am_i_and_what_can_i_do(kubectl):
    kubectl("create", document=config_map("mine"))
    owner = kubectl.get("cm", "mine")["metadata"]["annotations"]["trainshed.dev/owner"]
    assert kubectl("auth", "whoami", "-o", "jsonpath={.status.userInfo.username}") == owner
    assert kubectl("auth", "can-i", "create", "trainjobs") == "yes\n"
    assert kubectl.attempt("auth", "can-i", "create", "deployments").stdout.startswith("no")


def test_a_job_from_creation_through_its_log_to_deletion(kubectl, tmp_path):
    gate = tmp_path / "gate"
    script = f"echo first; until [ -e {gate} ]; do sleep 0.05; done; echo second"
    kubectl("create", "job", "hello", "--image=none", "--", "sh", "-c", script)
    kubectl("wait", "job/hello", "--for=jsonpath={.status.ready}=1", "--timeout=30s")
    assert kubectl("get", "job", "hello").split()[:6] == ["NAME", "STATE", "QUEUE", "AGE", "hello", "Running"]

    with kubectl.streaming("logs", "-f", "job/hello") as lines:
        assert next(lines) == "first\n"
        gate.touch()
        assert lines.read() == "second\n"

    kubectl("wait", "job/hello", "--for=condition=Complete", "--timeout=30s")
    pod = kubectl("get", "pods", "-l", "trainshed.dev/job-name=hello", "-o", "name").strip()
    assert kubectl("logs", pod, "--tail=1", "--timestamps", "--since=1h").split()[1:] == ["second"]
    assert "Succeeded" in kubectl("describe", pod)
    assert "1 Succeeded" in kubectl("describe", "job", "hello")

    assert "Orphan" in kubectl.refused("delete", "job", "hello", "--cascade=orphan")
    kubectl("delete", "job", "hello")
    assert 'jobs.batch "hello" not found' in kubectl.refused("get", "job", "hello")
    assert kubectl.get("pods", "-l", "trainshed.dev/job-name=hello")["items"] == []
