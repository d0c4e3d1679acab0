"""What submission says about fields that this node does not honour."""

import sys

from tests.jobs.builders import CORPUS, corpus
from tests.node.pods import container, document, job, mount, replicated, runtime, served, train_job
from tests.shed import ROOT, eventually
from trainshed.api import documents, keys
from trainshed.api.kinds import JOB_KINDS
from trainshed.api.models.pod import Container, PodSpec


def test_a_field_without_effect_is_named_once(api):
    fields = {"image": "lab:1", "ports": [{"containerPort": 80}], "livenessProbe": {"tcpSocket": {"port": 80}}}
    containers = [container("true", name, **fields) for name in ("a", "b")]

    warnings = api.create(job("noted", *containers, serviceAccountName="trainer"))

    assert len(warnings) == 4
    for word in ("image lab:1", "containers[0].ports", "containers[0].livenessProbe", "spec.serviceAccountName"):
        assert sum(word in warning for warning in warnings) == 1


def test_a_runtimes_fields_are_named_when_it_is_applied_and_not_with_each_job(api):
    node = container("true", "node", securityContext={"runAsUser": 1000})

    (warning,) = api.create(runtime("secure", replicated("node", node, step="trainer")))

    assert "securityContext has no effect" in warning
    assert api.create(train_job("quiet", "secure")) == []


def test_a_field_that_would_change_the_outcome_is_refused(api):
    main = container(
        "true",
        lifecycle={"preStop": {"exec": {"command": ["save"]}}},
        readinessProbe={"grpc": {"port": 50051}},
        volumeMounts=[mount("data", "/")],
    )
    spec = {"volumes": [{"name": "data", "nfs": {"server": "files", "path": "/"}}], "schedulingGates": [{"name": "a"}]}

    causes = api.refusal(job("refused", main, **spec))

    assert {field.removeprefix("spec.template.spec.") for field in causes} == {
        "schedulingGates",
        "volumes[data].nfs",
        "containers[main].lifecycle",
        "containers[main].readinessProbe.grpc",
        "containers[main].volumeMounts[/].mountPath",
    }
    assert "hostPath" in causes["spec.template.spec.volumes[data].nfs"]


def test_the_manual_has_every_field_of_a_pod():
    manual = (ROOT / "docs/pods.md").read_text()

    fields = (*PodSpec.__struct_encode_fields__, *Container.__struct_encode_fields__)
    assert [field for field in fields if f"`{field}`" not in manual] == []


ROOMY = "import psutil, runpy, sys; real = psutil.virtual_memory(); " + (
    "psutil.virtual_memory = lambda: real._replace(total=1 << 40); "
    "sys.argv = [*sys.argv[1:], '--cpus', '64']; runpy.run_path(sys.argv[0], run_name='__main__')"
)
"""Some of the examples ask for 72 GiB, and a server can be told its GPUs and CPUs but not its memory."""
REFUSED = {"flux-distributed.yaml": "Flux", "flux-lammps.yaml": "runtime", "paddlejob.yaml": "PaddleJob"}


def test_the_peers_examples_are_accepted_as_they_are(tmp_path):
    torch = corpus("kubeflow/runtimes/torch-distributed.yaml")[0]
    files = sorted([*CORPUS.glob("kubeflow/*/*.yaml"), *CORPUS.glob("yunikorn/*job*.yaml")])
    examples = [(file.name, doc) for file in files for doc in corpus(file)]
    namespaces = {doc["metadata"].get("namespace", "default") for _, doc in examples}
    with served(tmp_path, sys.executable, "-c", ROOMY) as api:
        queue = document("ClusterQueue", "default", "kueue.x-k8s.io/v1beta2")
        api.patch(queue, {"spec": {"stopPolicy": "Hold"}})
        (node,) = api.http.get("/api/v1/nodes").json()["items"]
        labels = {"node-type": "training", "accelerator": "nvidia-tesla-v100"}
        api.patch(document("Node", node["metadata"]["name"]), {"metadata": {"labels": labels}})
        api.create(*(document("Namespace", name) for name in namespaces - {"default"}))
        for name in {doc["metadata"].get("labels", {}).get(keys.QUEUE_NAME) for _, doc in examples} - {None}:
            api.create(document("LocalQueue", name, queue["apiVersion"], spec={"clusterQueue": "default"}))
        api.create(torch | {"metadata": {"name": "pytorch-distributed-gpu"}})

        outcomes = {}
        for name, doc in sorted(examples, key=lambda example: not example[1]["kind"].endswith("Runtime")):
            batch = {"documents": [doc], "namespace": doc["metadata"].get("namespace", "default")}
            reply = api.http.post("/trainshed/v1/apply", json=batch)
            if reply.is_error:
                outcomes[name] = reply.text
            elif documents.kind_of(doc) in JOB_KINDS:
                # Several examples have the same name.
                api.delete(doc)
                eventually(lambda doc=doc: api.get(doc) is None)

    assert len(examples) > len(files) > 35
    assert outcomes.keys() == REFUSED.keys(), outcomes
    assert all(word in outcomes[name] for name, word in REFUSED.items())
