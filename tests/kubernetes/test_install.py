"""`trainshed manifests` on a fresh API server. No operator runs."""

import json
import subprocess

import pytest

from tests.jobs.builders import CORPUS, batch_job, corpus, legacy_job, prepared, train_job
from tests.kubernetes.lab import eventually
from tests.kubernetes.testcluster import started
from tests.shed import BIN
from trainshed import jobs
from trainshed.api import documents, keys
from trainshed.api.errors import Invalid
from trainshed.api.objects import owner_of, with_metadata
from trainshed.controllers import teams

OPERATOR = "system:serviceaccount:trainshed-system:trainshed"


def manifests(*options):
    return subprocess.run([BIN / "trainshed", "manifests", *options], capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with started(tmp_path_factory.mktemp("fresh")) as cluster:
        cluster.kubectl("apply", "-f", "-", input=manifests())
        cluster.await_definitions()
        cluster.kubectl("create", "rolebinding", "team", "--clusterrole=edit", "--user=ada", "--user=bob")
        cluster.kubectl("create", "clusterrolebinding", "team", "--clusterrole=trainshed-observer", "--user=ada")
        # Roles are aggregated, and policies compiled, a moment after they are stored.
        eventually(lambda: create(cluster, train_job(), "--as=ada", "--dry-run=server").returncode == 0)
        eventually(lambda: create(cluster, train_job(annotations={keys.OWNER: "x"}), "--dry-run=server").returncode)
        yield cluster


def create(cluster, document, *options):
    return cluster.kubectl("create", "-f", "-", "-o", "json", *options, input=json.dumps(document), check=False)


def may(cluster, user, question):
    return cluster.kubectl("auth", "can-i", f"--as={user}", *question.split(), check=False).stdout.strip() == "yes"


def as_stored(cluster, some):
    items = [with_metadata(document, name=f"d{i}", namespace="default") for i, document in enumerate(some)]
    done = create(cluster, {"apiVersion": "v1", "kind": "List", "items": items}, "--dry-run=server")
    assert done.returncode == 0, done.stderr
    return json.loads("[" + done.stdout.replace("}\n{", "},{") + "]")


def test_installing_again_keeps_what_the_operator_wrote(cluster):
    info = ("-n", "trainshed-system", "configmap", "trainshed-info")
    cluster.kubectl("patch", *info, "-p", '{"data": {"checkpoints": "true"}}')

    cluster.kubectl("apply", "-f", "-", input=manifests("--image", "example.com/trainshed:2", "-o", "json"))

    assert cluster.get(*info)["data"] == {"checkpoints": "true"}
    deployment = cluster.get("-n", "trainshed-system", "deployment", "trainshed")
    assert deployment["spec"]["template"]["spec"]["containers"][0]["image"] == "example.com/trainshed:2"


def test_the_crds_come_alone_or_not_at_all():
    everything, only, rest = (json.loads(manifests(*o, "-o", "json"))["items"] for o in ([], ["--crds"], ["--no-crds"]))

    assert only + rest == everything
    assert [item for item in everything if item["kind"] == "CustomResourceDefinition"] == only


def test_the_operators_pods_meet_the_restricted_standard(cluster):
    cluster.kubectl("label", "namespace", "trainshed-system", "pod-security.kubernetes.io/enforce=restricted")
    template = cluster.get("-n", "trainshed-system", "deployment", "trainshed")["spec"]["template"]
    pod = with_metadata(template | {"apiVersion": "v1", "kind": "Pod"}, name="p", namespace="trainshed-system")

    done = create(cluster, pod, "--dry-run=server")

    assert done.returncode == 0, done.stderr


def test_what_we_ship_is_stored_field_for_field(cluster):
    shipped = [*jobs.builtin_runtimes(), *teams.priorities(), *teams.foundation(), teams.cluster_queue("vision", 4)]
    ours = [prepared(document) for document in shipped]

    stored = as_stored(cluster, ours)

    assert [o | {"metadata": None} for o in stored] == [o | {"metadata": None} for o in ours]


def test_every_example_that_the_embedded_server_takes_is_stored_field_for_field(cluster):
    corpus("kubeflow/trainjobs/volcano.yaml")
    ours = []
    for path in sorted([*CORPUS.glob("kubeflow/*/*.yaml"), *CORPUS.glob("yunikorn/*job*.yaml")]):
        for document in corpus(path):
            try:
                if "kubeflow.org" in documents.kind_of(document).group:
                    ours.append(prepared(document))
            except Invalid:
                continue

    stored = as_stored(cluster, ours)

    assert len(ours) > 30
    assert [o["spec"] for o in stored] == [o["spec"] for o in ours]


def test_the_schema_refuses_a_misspelt_field_and_a_wrong_number(cluster):
    assert 'unknown field "spec.trainer.numNode"' in create(cluster, train_job(numNode=2)).stderr
    assert "spec.trainer.numNodes" in create(cluster, train_job(numNodes=0)).stderr


def test_kubectl_shows_a_jobs_queue_and_owner(cluster):
    job = train_job(name="shown", labels={keys.QUEUE_NAME: "vision"}, annotations={keys.OWNER: "ada"})
    create(cluster, job, "--as=ada")

    row = cluster.kubectl("get", "trainjob", "shown", "-o", "wide", "--no-headers").stdout.split()

    assert row[:3] == ["shown", "vision", "ada"]


@pytest.mark.parametrize("job", [train_job(), legacy_job("PyTorchJob", Worker=1), batch_job()], ids=lambda j: j["kind"])
def test_a_jobs_owner_is_its_submitter_or_nobody(cluster, job):
    def submit(**annotations):
        return create(cluster, with_metadata(job, annotations=annotations), "--as=ada", "--dry-run=server")

    assert submit().returncode == 0
    assert submit(**{keys.OWNER: "ada"}).returncode == 0
    assert "must be your own name, ada" in submit(**{keys.OWNER: "bob"}).stderr


def test_a_jobs_owner_never_changes(cluster):
    create(cluster, train_job(name="owned", annotations={keys.OWNER: "ada"}), "--as=ada")
    create(cluster, train_job(name="unowned"), "--as=ada")

    def annotate(name, change):
        return cluster.kubectl("annotate", "--as=bob", "--overwrite", "trainjob", name, change, check=False)

    for name, change in (("owned", "=bob"), ("owned", "-"), ("unowned", "=bob")):
        assert "never changes" in annotate(name, keys.OWNER + change).stderr
    assert annotate("owned", "note=seen").returncode == 0


@pytest.fixture
def reinstall(cluster):
    """Apply the manifests with other options, for one test."""

    def apply(*options):
        cluster.kubectl("apply", "-f", "-", input=manifests("--no-crds", *options))

    yield apply
    apply()
    cluster.kubectl("delete", "mutatingadmissionpolicies,mutatingadmissionpolicybindings", "--all")
    eventually(
        lambda: (done := create(cluster, train_job(), "--dry-run=server")).stdout and keys.OWNER not in done.stdout
    )
    eventually(lambda: not may(cluster, OPERATOR, "delete nodes"))


def test_nodes_are_the_operators_to_change_only_while_elastic_pools_are_asked_for(cluster, reinstall):
    reinstall("--elastic-pools")

    eventually(lambda: may(cluster, OPERATOR, "delete nodes") and may(cluster, OPERATOR, "update nodes"))


def test_where_owners_are_required_no_job_gets_into_a_queue_without_one(cluster, reinstall):
    def refusal(job):
        return create(cluster, job, "--as=ada", "--dry-run=server").stderr

    create(cluster, train_job(name="older"), "--as=ada")
    reinstall("--owners", "required")

    eventually(lambda: f"{keys.OWNER} set to ada" in refusal(train_job()))
    assert "needs an owner" in refusal(with_metadata(batch_job(), labels={keys.QUEUE_NAME: "default"}))
    assert not refusal(train_job(annotations={keys.OWNER: "ada"}))
    assert create(cluster, with_metadata(batch_job(), name="unqueued"), "--as=ada").returncode == 0
    assert (
        "needs an owner" in cluster.kubectl("label", "job/unqueued", f"{keys.QUEUE_NAME}=default", check=False).stderr
    )
    cluster.kubectl("annotate", "trainjob/older", f"{keys.CANCEL}=true")


def test_where_owners_are_stamped_a_job_from_kubectl_is_its_submitters(cluster, reinstall):
    def owner(job):
        done = create(cluster, job, "--as=ada", "--dry-run=server")
        return done.stdout and owner_of(json.loads(done.stdout))

    reinstall("--owners", "stamped-beta")

    queued = with_metadata(batch_job(), labels={keys.QUEUE_NAME: "default"})
    for job in (train_job(), legacy_job("PyTorchJob", Worker=1), with_metadata(queued, annotations={"note": "kept"})):
        eventually(lambda job=job: owner(job) == "ada", lambda job=job: create(cluster, job, "--dry-run=server"), 60)
    assert owner(batch_job()) == ""
    assert "must be your own name" in create(cluster, train_job(annotations={keys.OWNER: "bob"}), "--as=ada").stderr
    create(cluster, train_job(name="stamped"), "--as=ada")
    cluster.kubectl("replace", "--as=bob", "-f", "-", input=json.dumps(train_job(name="stamped")))
    assert owner_of(cluster.get("trainjob/stamped")) == "ada"


@pytest.mark.parametrize(
    ("user", "allowed", "refused"),
    [
        (
            "ada",
            ["create trainjobs", "get pods --subresource=log", "list workloads -A", "list nodes", "list clusterqueues"],
            [
                "create trainjobs -n kube-system",
                "update trainjobs --subresource=status",
                "update workloads",
                "create localqueues",
                "update clusterqueues",
            ],
        ),
        ("eve", ["get configmap/trainshed-info -n trainshed-system"], ["list configmaps -n trainshed-system"]),
        (
            OPERATOR,
            [
                "create pods",
                "update workloads --subresource=status",
                "update leases -n trainshed-system",
            ],
            [
                "get secrets",
                "list secrets -A",
                "create nodes",
                "update nodes",
                "delete nodes",
                "update resourcepools",
                "get nodes --subresource=proxy",
                "create trainjobs",
                "update leases -n kube-system",
            ],
        ),
    ],
)
def test_each_role_can_do_its_work_and_no_more(cluster, user, allowed, refused):
    assert [question for question in allowed + refused if may(cluster, user, question)] == allowed
