"""Who can reach the server, and whose GPUs are whose."""

import stat

import httpx
import psutil
import pytest

from tests.shed import eventually, opened


def test_p5_real_gpus_are_handed_out_by_uuid(unstarted, cards):
    uuids, env = cards
    unstarted.env |= env

    seen = unstarted("run", "--gpus", 2, "--", "printenv", "CUDA_VISIBLE_DEVICES", env={"CUDA_VISIBLE_DEVICES": "1"})

    assert sorted(seen.stdout.strip().split(",")) == sorted(uuids)


def test_two_servers_never_hand_out_the_same_real_gpu(tmp_path, cards):
    uuids, env = cards
    with opened(tmp_path / "a") as first, opened(tmp_path / "b") as second:
        for shed in (first, second):
            shed.env |= env
            shed.serve()
        first.submit("holder", "echo $CUDA_VISIBLE_DEVICES > got; until [ -e go ]; do sleep 0.05; done", "--gpus", 1)
        taken = first.read("got")
        first.kill()

        other = second("run", "--gpus", 1, "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout.strip()
        second.submit("both", "touch ran", "--nodes", 2, "--gpus", 1)
        eventually(lambda: second.job("both")["message"])

        assert {taken, other} == set(uuids)
        assert "another Trainshed server" in second("nodes").stdout
        assert not (second.folder / "ran").exists()
        first.touch("go")
        second.until("both", "Succeeded", retries=0)


def test_the_server_listens_on_loopback_only_and_wants_tls_and_a_token(shared_shed):
    api = shared_shed.api()
    listening = [c.laddr for c in psutil.Process(shared_shed.server.pid).net_connections() if c.status == "LISTEN"]

    assert listening == [("127.0.0.1", api.base_url.port)]
    assert api.get("/api/v1/secrets").status_code == 200
    for path in ("/api/v1/secrets", "/trainshed/v1/jobs", "/version"):
        assert [api.get(path, headers={"Authorization": t}).status_code for t in ("", "Bearer", "Bearer x")] == [
            401
        ] * 3
    with pytest.raises(httpx.TransportError):
        httpx.get(api.base_url.copy_with(scheme="http"), trust_env=False)


def test_a_jobs_token_is_good_for_its_own_reports_alone(shared_shed):
    shared_shed.submit("reporter", "cat $KUBEFLOW_TRAINER_SERVER_TOKEN > token; echo >> token; sleep 600")
    token, api = shared_shed.read("token"), shared_shed.api()
    progress = {"lastUpdatedTime": "2027-01-01T00:00:00Z", "progressPercentage": 40}

    def report(token, **fields):
        body = {"trainerStatus": progress | fields}
        return api.post("/trainshed/v1/report", json=body, headers={"Authorization": f"Bearer {token}"}).status_code

    assert (report(token), report(token, progressPercentage=101)) == (200, 422)
    assert "40%" in shared_shed("jobs").stdout
    assert report(token.replace("/0/", "/1/")) == 403
    assert api.get("/api/v1/secrets", headers={"Authorization": f"Bearer {token}"}).status_code == 401
    shared_shed("cancel", "reporter")
    shared_shed.until("reporter", "Cancelled")
    assert report(token) == 403


def test_state_is_readable_by_its_owner_alone(unstarted):
    unstarted.home.mkdir(mode=0o755)
    unstarted("run", "--", "echo", "private", umask=0)

    opened_up = [
        p for p in (unstarted.home, *unstarted.home.rglob("*")) if p.lstat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    ]

    assert opened_up == []


def test_every_object_has_an_owner_that_never_changes(shared_shed):
    shared_shed("run", "--name", "owned", "--", "true")
    api, url = shared_shed.api(), "/apis/trainer.kubeflow.org/v1alpha1/namespaces/default/trainjobs/owned"
    me = psutil.Process().username()
    lists = ("/api/v1/pods", "/api/v1/secrets", "/api/v1/nodes", "/apis/kueue.x-k8s.io/v1beta2/workloads")
    objects = [api.get(url).json(), *(item for path in lists for item in api.get(path).json()["items"])]

    patch = {"metadata": {"annotations": {"trainshed.dev/owner": "somebody"}}}
    refused = api.patch(url, json=patch, headers={"Content-Type": "application/merge-patch+json"})

    assert {obj["metadata"]["annotations"]["trainshed.dev/owner"] for obj in objects} == {me}
    assert (refused.status_code, "never changes" in refused.text) == (422, True)
