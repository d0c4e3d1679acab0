"""What people get wrong, and what they are told."""

import json

import pytest
import yaml

JOB = """\
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: NAME
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    command: [echo, café]
    numNodes: 1
"""


def names(shed):
    return [job["name"] for job in shed.json("jobs")]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("numNodes", "numNode", ["spec.trainer.numNode", "numNodes"]),
        ("numNodes: 1", "numNodes: two", ["spec.trainer.numNodes"]),
        ("numNodes: 1", "numNodes: 1\n    numNodes: 2", ["numNodes", "twice"]),
        ("torch-distributed", "torch", ["spec.runtimeRef.name", "torch-distributed"]),
        ("NAME", "x\n  labels: {kueue.x-k8s.io/queue-name: nope}", ["queue-name", "trainshed queue create nope"]),
        ("NAME", "x\n  labels: {kueue.x-k8s.io/priority-class: top}", ["priority-class", "high, low, normal"]),
        ("numNodes: 1", "resourcesPerNode: {limits: {nvidia.com/gpu: 9}}", ["spec.trainer", "9 GPUs", "8"]),
        ("numNodes: 1", "resourcesPerNode: {limits: {memory: 100Ti}}", ["spec.trainer", "memory"]),
        ("kind: TrainJob", "kind: TrainJobs", ["kind", "TrainJob"]),
    ],
)
def test_a_bad_manifest_is_refused_by_file_and_field_and_takes_nothing_with_it(shared_shed, old, new, said):
    text = JOB.replace("NAME", "innocent") + "---\n" + JOB.replace(old, new).replace("NAME", "guilty")
    (shared_shed.folder / "jobs.yaml").write_text(text)

    message = shared_shed("apply", "-f", "jobs.yaml", code=1).stderr

    assert [part for part in ("jobs.yaml:", *said) if part not in message] == [], message
    assert "innocent" not in names(shared_shed)


@pytest.mark.parametrize("name", ["a.b", "1st", "a/b", "../up", "Upper", "", "x" * 60, "x" * 64])
def test_v1_a_name_that_would_break_later_is_refused_with_the_rule(shared_shed, name):
    before = names(shared_shed)

    assert "--name: " in shared_shed("run", "--name", name, "--nodes", 11, "--", "true", code=1).stderr
    assert names(shared_shed) == before


def test_v1_a_scripts_name_is_mapped_to_a_safe_and_unique_one(shared_shed):
    script = shared_shed.folder / f"2 Fine_Tune.{'v' * 80}.sh"
    script.write_text("#!/bin/sh\n")
    script.chmod(0o700)

    first, second = (shared_shed("run", "-d", "--", script).stdout.strip() for _ in range(2))

    assert first != second
    shared_shed("wait", first)


@pytest.mark.parametrize(
    "option",
    [
        *(("--gpus", value) for value in (-1, "NaN", 2**63, 0.5)),
        *(("--cpus", value) for value in (-1, "NaN", "1e99")),
        *(("--nodes", 0), ("--memory", 16), ("--memory", "16GB"), ("--time", 90), ("--grace", "soon"), ("--env", "X")),
    ],
)
def test_v2_a_bad_number_is_refused_by_option(shared_shed, option):
    assert option[0] in shared_shed("run", *option, "--", "true", code=2).stderr


@pytest.mark.parametrize("amount", ["-1", ".nan", str(2**63)])
def test_v2_a_bad_number_in_a_manifest_is_refused_by_field_and_creates_no_quota(shared_shed, amount):
    job = JOB.replace("NAME", "odd").replace(
        "numNodes: 1", f"resourcesPerNode: {{limits: {{nvidia.com/gpu: {amount}}}}}"
    )
    flavors = f"[{{name: trainshed, resources: [{{name: nvidia.com/gpu, nominalQuota: {amount}}}]}}]"
    queue = "{apiVersion: kueue.x-k8s.io/v1beta2, kind: ClusterQueue, metadata: {name: odd}, spec: {resourceGroups: "
    queue += f"[{{coveredResources: [nvidia.com/gpu], flavors: {flavors}}}]}}}}"

    assert "nvidia.com/gpu" in shared_shed.apply(job, code=1).stderr
    assert "nominalQuota" in shared_shed.apply(queue, code=1).stderr
    assert [queue["name"] for queue in shared_shed.json("queues")] == ["default"]


def test_v2_zero_nodes_in_a_manifest_are_refused(shared_shed):
    assert "numNodes" in shared_shed.apply(JOB.replace("NAME", "none").replace("s: 1", "s: 0"), code=1).stderr


def test_v3_a_cycle_is_refused_whole_and_the_previous_tree_stays(shared_shed):
    def cohort(name, **spec):
        return {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "Cohort", "metadata": {"name": name}, "spec": spec}

    tree = cohort("lab"), cohort("group", parentName="lab"), cohort("team", parentName="group")
    shared_shed.apply(*tree)

    refusal = shared_shed.apply(cohort("team", parentName="lab"), cohort("lab", parentName="team"), code=1).stderr

    assert "spec.parentName: would make a cycle (lab -> team -> lab)" in refusal
    assert shared_shed.apply(*tree).stdout.count("unchanged") == 3


def test_manifests_as_people_save_them_read_the_same_as_clean_ones(shared_shed):
    clean = JOB.replace("NAME", "saved")
    document = yaml.safe_load(clean)
    forms = [
        clean.encode("utf-8-sig"),
        clean.replace("\n", "\r\n").encode(),
        f"---\n# a note\n---\n{clean}---\n".encode(),
        json.dumps(document, indent="\t").encode(),
        yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [document]}).encode(),
    ]
    assert shared_shed.apply(clean).stdout == "trainjob/saved created\n"

    for form in forms:
        (shared_shed.folder / "saved.yaml").write_bytes(form)
        assert shared_shed("apply", "-f", "saved.yaml").stdout == "trainjob/saved unchanged\n"

    shared_shed("wait", "saved")
    assert shared_shed("logs", "saved").stdout == "café\n"
    assert shared_shed("delete", "-f", "saved.yaml").stdout == "trainjob/saved deleted\n"


def test_a_taken_name_is_refused_and_the_old_job_is_kept(shared_shed):
    shared_shed("run", "--name", "taken", "--", "echo", "first")

    assert "already a job named taken" in shared_shed("run", "--name", "taken", "--", "true", code=1).stderr
    assert shared_shed("logs", "taken").stdout == "first\n"
