"""The limits in docs/limits.md that the commands meet. Those of the REST API are in tests/rest."""

import json

import psutil
import pytest

from bench.latency import peak_memory
from tests.e2e.test_recovery import shell_job
from tests.node.pods import container, job
from trainshed.server.desk import MOST_FAULTS

GANG = 10_001


def refusal(shed, *documents):
    """It must store nothing, and cost the server little memory."""
    (shed.folder / "large.json").write_text(json.dumps(documents))
    before, server = shed.json("jobs"), psutil.Process(shed.server.pid)
    with open(f"/proc/{server.pid}/clear_refs", "w") as peak:
        peak.write("5")
    memory = server.memory_info().rss

    said = shed("apply", "-f", "large.json", code=1).stderr

    assert peak_memory(server) - memory < 50 << 20
    assert [row["name"] for row in shed.json("jobs")] == [row["name"] for row in before]
    return said


def test_a_batch_over_64_mib_is_refused_unread(shared_shed):
    jobs = (shell_job(f"job-{n}", "#" * 100_000) for n in range(700))

    assert "at most 64 MiB of manifests; split them up" in refusal(shared_shed, *jobs)


@pytest.mark.parametrize(
    "document",
    [lambda n: {"number": n}, lambda n: {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": f"No {n}"}}],
    ids=["no kind", "bad name"],
)
def test_a_batch_of_nothing_but_faults_is_given_up_on(shared_shed, document):
    said = refusal(shared_shed, *map(document, range(20_000)))

    assert said.count("large.json") == MOST_FAULTS


def test_no_kind_of_job_has_a_gang_over_the_limit(shared_shed):
    train, batch = shell_job("train", "true"), job("batch", container("true"))
    train["spec"]["trainer"]["numNodes"] = batch["spec"]["parallelism"] = batch["spec"]["completions"] = GANG
    half = {"replicas": GANG // 2 + 1, "template": {"spec": {"containers": [container("true", "tensorflow")]}}}
    older = {"apiVersion": "kubeflow.org/v1", "kind": "TFJob", "metadata": {"name": "older"}}
    older["spec"] = {"tfReplicaSpecs": {"PS": half, "Worker": half}}

    assert refusal(shared_shed, train, batch, older).count("limit is 10,000") == 3


def test_free_form_parts_lie_at_most_64_deep(shared_shed):
    deep = job("deep", container("true"))
    deep["spec"]["template"]["spec"]["volumes"] = [{"name": "v", "csi": json.loads('{"a":' * 70 + "1" + "}" * 70)}]

    assert "64" in refusal(shared_shed, deep)


def test_a_report_over_64_kib_is_refused(shared_shed):
    shared_shed.submit("reporter", 'cat "$KUBEFLOW_TRAINER_SERVER_TOKEN" > token; echo >> token; sleep 600')
    api, headers = shared_shed.api(), {"Authorization": f"Bearer {shared_shed.read('token')}"}

    def report(size):
        return api.post("/trainshed/v1/report", content=b"{}".ljust(size), headers=headers).status_code

    assert (report(64 << 10), report((64 << 10) + 1)) == (200, 413)


def test_an_order_has_the_limit_of_any_other_request(shared_shed):
    reply = shared_shed.api().post("/trainshed/v1/queues/large/create", content=b"{}".ljust(4 << 20))

    assert "at most 3 MiB" in reply.json()["message"]
