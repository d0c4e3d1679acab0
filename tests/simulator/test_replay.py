"""Small traces whose results were worked out by hand, and a real one whose results are known."""

import os
from pathlib import Path

import pytest

from tests.simulator.builders import GPU, Desk, manifests

HEADER = "submit_time,duration,gpus,queue\n"
RECLAIM = HEADER + "0,10000,8,a\n4000,1000,4,b\n"


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path, manifests([8], a=4, b=4))


@pytest.mark.parametrize(
    ("options", "end", "lost"),
    [((), 15060, 4060), (("--checkpoint-every", "30m"), 11460, 460), (("--restart-cost", "0"), 15000, 4000)],
)
def test_a_preempted_job_loses_its_unsaved_work_and_a_restart(desk, options, end, lost):
    figures = desk.figures(RECLAIM, *options)

    assert desk.attempts == [
        "1,a,8,0,0,4000,preempted",
        f"1,a,8,0,5000,{end},finished",
        "2,b,4,4000,4000,5000,finished",
    ]
    assert figures["lost_gpu_hours"] == pytest.approx(8 * lost / 3600)
    assert (figures["jobs_finished"], figures["preemptions"], figures["mean_wait_s"]) == (2, 1, 0)
    assert figures["mean_completion_s"] == (end + 1000) / 2
    assert figures["utilization"] == pytest.approx(1 - 4 * 1000 / (8 * end))


def test_the_checkpoint_clock_waits_for_the_restart(desk):
    desk.run(RECLAIM + "6859,100,4,b\n", "--checkpoint-every", "30m")

    assert desk.attempts[1:3] == ["1,a,8,0,5000,6859,preempted", f"1,a,8,0,6959,{6959 + 60 + 6400},finished"]


def test_a_large_job_s_wait_includes_the_time_after_a_preemption(tmp_path):
    desk = Desk(tmp_path, manifests([8] * 4, a=16, b=16))

    figures = desk.figures(HEADER + "0,50,1,b\n10,1000,32,a\n100,300,1,b\n")

    assert figures["large_job_p95_wait_s"] == 40 + 300


def test_policies_side_by_side(desk):
    trace = HEADER + "0,9000,3,a\n1000,9000,3,a\n1900,100,4,b\n"

    static, kueue, default = desk.figures(
        trace, "--checkpoint-every", "30m", "--policy", "static", "--policy", "kueue", "--policy", "default"
    )

    assert (static["preemptions"], static["mean_wait_s"]) == (0, pytest.approx(8000 / 3))
    assert kueue["lost_gpu_hours"] == pytest.approx(3 * (900 + 60) / 3600)
    assert default["lost_gpu_hours"] == pytest.approx(3 * (100 + 60) / 3600, abs=1e-6)


@pytest.mark.parametrize(
    ("section", "start"), [({}, 3000), ({"reserveAfter": "1m"}, 1200), ({"reservations": False}, 6600)]
)
def test_a_configuration_sets_when_a_gang_gets_a_reservation(tmp_path, section, start):
    configuration = {"apiVersion": "config.kueue.x-k8s.io/v1beta2", "kind": "Configuration", "trainshed": section}
    desk = Desk(tmp_path, [configuration, *manifests([8], a=8)])
    smalls = [f"{submit},1200,1,a\n" for submit in range(0, 6000, 600)]

    desk.run(HEADER + "1,100,8,a\n" + "".join(smalls))

    assert f"1,a,8,1,{start},{start + 100},finished" in desk.attempts


def test_a_job_that_can_never_run_is_counted_with_its_reason(desk):
    result = desk.run(HEADER + "0,10,16,a\n0,10,1,nobody\n0,10,1,a\n")

    assert "can never have more than 8 GPUs" in result.stderr and "no LocalQueue nobody" in result.stderr
    assert "Jobs that can never run    2" in result.stdout


def test_a_job_is_split_over_the_fewest_nodes(tmp_path):
    desk = Desk(tmp_path, manifests([8, 8], a=16))

    desk.run(HEADER + "0,100,11,a\n0,100,3,a\n0,100,2,a\n0,100,4,a\n")

    assert [row.split(",")[4] for row in desk.attempts] == ["0", "0", "0", "100"]


def test_a_job_ends_at_its_time_limit(desk):
    figures = desk.figures("submit_time,duration,gpus,queue,time_limit\n0,1000,1,a,2m\n0,120,1,a,2m\n")

    assert figures["jobs_timed_out"] == 1 and desk.attempts[0] == "1,a,1,0,0,120,finished"


def test_names_stay_text_in_the_report_and_the_attempts(desk):
    page = desk.folder / "report.html"

    desk.run("name,submit_time,duration,gpus,queue\n=1+1,0,10,1,a\nx,0,10,1,<script>\n", "--report", page)

    assert desk.attempts == ["'=1+1,a,1,0,0,10,finished"]
    assert "<svg" in page.read_text() and "&lt;script&gt;" in page.read_text() and "<script" not in page.read_text()


def test_strict_fifo_on_helios_gives_the_reference_waits(tmp_path):
    trace = Path(__file__).parents[3] / "shared/traces/helios-venus/helios_venus_2vc_sept.csv.gz"
    if not trace.exists() and os.environ.get("CI") != "true":
        pytest.skip("the Helios trace is not there")
    for queue, nodes, wait in (("vcvGl", 20, 13_891), ("vcvlY", 2, 360)):
        documents = list(manifests([8] * nodes, **{queue.lower(): 8 * nodes}))
        documents[1]["spec"]["queueingStrategy"] = "StrictFIFO"

        figures = Desk(tmp_path, documents).figures(trace.read_bytes(), "--policy", "static")

        assert round(figures["queues"][queue]["mean_wait_s"]) == wait


def test_an_elastic_pool_boots_machines_and_gives_them_back(tmp_path):
    aws = {"region": "us-east-1", "instanceType": "p4d.24xlarge", "imageId": "ami-0123456789abcdef0"}
    provisioner = {"type": "aws", "aws": aws, "maxInstances": 2}
    provisioner |= {"idleTimeout": "10m", "nodeShape": {"resources": {GPU: 8, "cpu": 8, "memory": "8Gi"}}}
    pool = {"apiVersion": "trainshed.dev/v1alpha1", "kind": "ResourcePool", "metadata": {"name": "cloud"}}
    desk = Desk(tmp_path, [pool | {"spec": {"provisioner": provisioner}}])

    trace = HEADER + "0,1000,16,cloud\n1200,100,8,cloud\n5000,100,8,cloud\n0,1,24,cloud\n"
    figures = desk.figures(trace, "--boot-time", "2m")

    assert [row.split(",")[4] for row in desk.attempts] == ["120", "1200", "5120"]
    assert figures["jobs_never_run"] == 1
    assert figures["capacity_gpu_hours"] == pytest.approx(8 * (1720 + 1900 + 220) / 3600)
