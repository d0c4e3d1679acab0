"""Signing in, usage, metrics, backups and completion."""

import csv
import json
import re
import shutil
import subprocess
from datetime import UTC, datetime

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.shed import eventually, opened
from trainshed.server.dashboard import passes


def browser_of(shed):
    client = shed.api()
    del client.headers["Authorization"]
    return client


def signed_in(shed):
    browser = browser_of(shed)
    return browser, browser.get(shed("dashboard", "--url").stdout.strip()).headers["Location"]


def test_a_log_shows_the_end_of_a_long_progress_bar(shared_shed):
    shared_shed("run", "--name", "bar", "--", "sh", "-c", r"seq 400000 | tr '\n' '\r'")
    browser, seat = signed_in(shared_shed)

    assert "<pre>400000</pre>" in browser.get(f"{seat}jobs/default/trainjob/bar").text


def test_the_dashboard_needs_a_sign_in_that_opens_nothing_else_and_can_be_revoked(shed):
    browser, link = browser_of(shed), shed("dashboard", "--url").stdout.strip()
    pages = ("", "/", "/a/", "/a/jobs", "/a/pools", "/a/usage", "/a/jobs/default/trainjob/x")

    assert {browser.get(f"/dashboard{page}").status_code for page in pages} == {401}
    assert browser.get(link[:-1] + "x").status_code == 401
    overview = browser.get(link, follow_redirects=True).raise_for_status().url
    # Another user's server on this host could ask for any path that it can guess.
    assert "cookie" not in browser.build_request("GET", "/dashboard/").headers
    assert "cookie" in browser.build_request("GET", overview).headers
    cookie = {"Cookie": "; ".join(f"{name}={value}" for name, value in browser.cookies.items())}
    assert {browser.get(path, headers=cookie).status_code for path in ("/api/v1/secrets", "/metrics")} == {401}

    shed("kubeconfig", "--revoke")
    assert (browser.get(overview).status_code, browser.get(link).status_code) == (401, 401)


def test_a_link_expires_and_is_no_session():
    link = passes.issue("link", "ada", b"key", now=0)

    assert [passes.holder("link", link, lambda _: b"key", now) for now in (599, 600)] == ["ada", None]
    assert passes.holder("session", link, lambda _: b"key", 0) is None
    assert passes.holder("link", passes.issue("link", "ada", b"", 0), lambda _: b"", 0) is None


def test_another_site_cannot_act_through_a_signed_in_browser(shared_shed):
    shared_shed.submit("target", "sleep 600")
    browser, seat = signed_in(shared_shed)
    job = f"{seat}jobs/default/trainjob/target"

    assert [browser.post(f"{job}/cancel", data=form).status_code for form in ({}, {"token": "é"})] == [403, 403]
    assert browser.get(f"{job}/cancel").status_code == 405
    shared_shed.until("target", "Running")
    page = browser.get(job)
    assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
    browser.post(f"{job}/cancel", data={"token": re.search(r'name="token" value="(\w+)"', page.text)[1]})
    shared_shed.until("target", "Cancelled")


def test_usage_counts_gpu_hours_in_a_period_and_outlasts_the_job_and_the_server(shed):
    shed("queue", "create", "vision", "--gpus", 8)
    before = datetime.now(UTC).isoformat()
    shed("run", "--name", "counted", "--queue", "vision", "--nodes", 2, "--gpus", 3, "--", "sleep", 1)
    expected = pytest.approx(6 * shed.job("counted")["run_time_s"] / 3600, abs=1e-5)

    (row,) = shed.json("usage")
    after = datetime.now(UTC).isoformat()
    assert (row["queue"], row["gpu_hours"]) == ("vision", expected)
    assert shed.json("usage", "--since", "2020-01-01", "--until", "2h") == []
    shed("delete", "counted")
    eventually(lambda: not shed.api().get("/apis/kueue.x-k8s.io/v1beta2/workloads").json()["items"])
    shed.kill()

    (kept,) = csv.DictReader(shed("usage", "-o", "csv").stdout.splitlines())
    assert (kept["user"], float(kept["gpu_hours"])) == (row["user"], expected)
    assert shed.json("usage", "--since", before, "--until", after) == [row | {"gpu_hours": expected}]
    assert shed.json("usage", "--until", before) == shed.json("usage", "--since", after) == []
    assert "neither a date" in shed("usage", "--since", "01/02/2027", code=2).stderr


def test_metrics_have_kueues_names_and_health_needs_no_token(shed):
    shed("queue", "create", "vision", "--gpus", 4)
    shed.submit("victim", "sleep 600", "--gpus", 8)
    shed.until("victim", "Running")
    shed.submit("owner", "sleep 600", "--queue", "vision", "--gpus", 3)
    api, cell = shed.api(), ("vision", "trainshed", "trainshed", "nvidia.com/gpu")
    expected = {
        ("kueue_cluster_queue_nominal_quota", *cell): 4,
        ("kueue_cluster_queue_resource_usage", *cell): 3,
        ("kueue_pending_workloads", "default"): 1,
        ("kueue_admitted_workloads_total", "vision", ""): 1,
        ("kueue_admission_wait_time_seconds_count", "vision", ""): 1,
        ("kueue_evicted_workloads_total", "default", "", "Preempted"): 1,
    }

    def scraped():
        families = text_string_to_metric_families(api.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    eventually(lambda: scraped().items() >= expected.items())
    assert [browser_of(shed).get(path).text for path in ("/healthz", "/readyz")] == ["ok", "ok"]


def test_a_backup_of_a_running_server_restores_and_starts_nothing_twice(shed, tmp_path):
    shed("queue", "create", "vision", "--gpus", 8)
    shed.submit("running", "echo $$ >> starts; sleep 600", "--queue", "vision", "--gpus", 8)
    shed.submit("held", "true", "--gpus", 8)
    shed("hold", "held")
    shed.until("running", "Running")

    shed("backup", "copy.db")

    assert (shed.folder / "copy.db").stat().st_mode & 0o777 == 0o600
    assert "File exists" in shed("backup", "copy.db", code=1).stderr
    shed.close()
    with opened(tmp_path / "restored") as restored:
        restored.home.mkdir()
        shutil.copy(shed.folder / "copy.db", restored.home / "store.db")
        restored.serve("--gpus", 8).until("running", "Failed", outcome="Lost")
        assert restored.job("held")["state"] == "Held"
        assert len(shed.read("starts").split()) == 1


def test_bash_completes_commands_and_job_names(shared_shed):
    shared_shed("run", "--name", "completable", "--", "true")
    script = """eval "$(trainshed completion bash)"; COMP_WORDS=(trainshed "$@"); COMP_CWORD=$#
        _trainshed_completion trainshed; echo "${COMPREPLY[@]}" """

    def completed(*words):
        return subprocess.check_output(["bash", "-c", script, "-", *words], env=shared_shed.env, text=True).split()

    assert completed("que") == ["queues", "queue"]
    assert completed("logs", "compl") == ["completable"]


def test_the_servers_log_is_json(unstarted, tmp_path):
    (tmp_path / "pynvml.py").write_text(
        "NVML_ERROR_LIBRARY_NOT_FOUND = 12\nclass NVMLError(Exception): value = 9\ndef nvmlInit(): raise NVMLError()"
    )
    unstarted.env["PYTHONPATH"] = f"{tmp_path}:{unstarted.env.get('PYTHONPATH', '')}"

    entry = json.loads(unstarted.serve().logged().splitlines()[0])

    assert (entry["level"], "driver does not answer" in entry["message"]) == ("warning", True)
