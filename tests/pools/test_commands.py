"""Pools of one machine's GPUs, through the commands."""

from tests.shed import eventually
from trainshed.controllers import teams

WAIT = "while [ ! -e go ]; do sleep 0.1; done"


def pool(name, **spec):
    return {"apiVersion": "trainshed.dev/v1alpha1", "kind": "ResourcePool", "metadata": {"name": name}, "spec": spec}


def devices(job):
    return [device for pod in job["attempts"][-1]["pods"] for device in pod["devices"]]


def why(shed, name):
    return eventually(lambda: " ".join((shed.job(name)["explanation"] or {}).get("lines", ())))


def test_gpus_kept_for_a_pool_are_lost_to_the_teams_and_come_back_with_its_end(shed):
    shed("queue", "create", "vision", "--gpus", 6)
    assert "vision has 6" in shed.apply(pool("desk", gpus=[0, 1, 2]), code=1).stderr
    defaults = {"env": [{"name": "A", "value": "pool"}, {"name": "B", "value": "pool"}]}
    shed.apply(pool("desk", gpus=[0, 1], taskDefaults=defaults, scheduler={"defaultPriority": "low"}))

    shed.submit("first", f"echo $A $B > said; {WAIT}", "--pool", "desk", "--gpus", 2, "--env", "B=job")
    shed.submit("second", "echo $A > kept", "--pool", "desk", "--gpus", 1)
    shed.submit("team", WAIT, "--gpus", 6)

    assert shed.read("said") == "pool job"
    assert devices(shed.until("first", "Running", priority="low", pool="desk")) == ["0", "1"]
    assert devices(shed.until("team", "Running")) == list("234567")
    (row,) = shed.json("pools")
    assert (row["gpus"], row["used_gpus"], row["running"], row["waiting"], row["message"]) == (2, 2, 1, 1, "")
    assert "6 outside pools" in shed("queue", "set", "vision", "--gpus", 7, code=1).stderr
    assert "pool desk has only 2 GPUs" in shed("run", "--pool", "desk", "--gpus", 3, "true", code=1).stderr

    shed.apply(pool("desk", gpus=[0, 1]))
    shed.touch("go")
    assert shed.read("kept") == "pool"

    shed("delete", "-f", "-", input=str(pool("desk")))
    eventually(lambda: [queue["name"] for queue in shed.json("queues")] == ["default", "vision"])
    shed("run", "--gpus", 8, "true")


def test_jobs_go_to_the_default_pools_fall_back_and_can_be_moved(shed):
    shed.apply(
        pool("default", gpus=[0, 1], defaultFor=["Compute"], fallback=["spare"]),
        pool("spare", gpus=[2, 3]),
        pool("rest", nodeSelector={}, defaultFor=["Aux"], maxAuxPerNode=1),
    )
    for name in ("own", "guest", "stuck"):
        shed.submit(name, WAIT, "--gpus", 2)
    for name in ("aux", "capped"):
        shed.submit(name, WAIT)

    assert devices(shed.until("guest", "Running", queue="default")) == ["2", "3"]
    shed.until("aux", "Running", queue="rest")
    assert "Pool rest runs at most 1 pod without GPUs on each node" in why(shed, "capped")
    assert "only while it waits" in shed("move", "own", "--pool", "rest", code=1).stderr
    assert 'no ResourcePool "nowhere"' in shed("move", "stuck", "--pool", "nowhere", code=1).stderr

    shed("move", "stuck", "--pool", "rest", "--priority", "high")
    assert devices(shed.until("stuck", "Running", queue="rest", priority="high")) == ["4", "5"]

    shed.submit("owner", WAIT, "--pool", "spare", "--gpus", 2)
    shed.until("owner", "Running")
    shed.until("guest", "Queued", preemptions=1)


def test_a_disabled_gpu_requeues_its_job_and_stays_out_after_a_restart(shed):
    node = shed.json("nodes")[0]["name"]
    shed.submit("train", WAIT, "--gpus", 8)
    shed.until("train", "Running")

    shed("node", "drain", node)
    assert shed.json("nodes")[0]["state"] == "Draining"
    assert shed.job("train")["state"] == "Running"
    shed("node", "enable", node)
    assert "index from 0 to 7" in shed("node", "disable", node, "--gpu", 8, code=1).stderr
    shed("node", "disable", node, "--gpu", 3)

    assert shed.until("train", "Queued", retries=0)["attempts"][0]["message"] == f"GPU 3 of node {node} was disabled."
    shed.kill()
    shed.serve("--gpus", 8, "--cpus", 16)
    assert f"GPU 3 on {node} is unavailable: disabled" in why(shed, "train")

    shed("node", "enable", node, "--gpu", 3)
    shed.until("train", "Running", retries=0)
    shed("node", "disable", node)
    shed.until("train", "Queued", retries=0)


def test_a_group_gives_up_what_is_above_its_fair_share(shed):
    shed.apply(pool("lab", gpus=[0, 1], scheduler={"type": "FairShare"}))
    for name in ("one", "two"):
        shed.submit(name, WAIT, "--pool", "lab", "--gpus", 1, "--group", "sweep")
    shed.until("two", "Running")

    shed.submit("other", WAIT, "--pool", "lab", "--gpus", 1)

    shed.until("other", "Running")
    (victim,) = (job["name"] for job in shed.json("jobs") if job["preemptions"])
    assert "above their fair share" in shed.job(victim)["attempts"][0]["message"]
    refused = shed("run", "--pool", "lab", "--gpus", 2, "--max-slots", 1, "true", code=1)
    assert "may hold 1 GPU of pool lab" in refused.stderr


def test_who_may_use_a_pool_and_what_is_refused(shed):
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "speech"}}
    container = {"name": "main", "command": ["true"], "resources": {"limits": {"nvidia.com/gpu": 1}}}
    metadata = {"name": "along", "namespace": "speech", "labels": {"trainshed.dev/pool": "theirs"}}
    spec = {"template": {"spec": {"containers": [container], "restartPolicy": "Never"}}}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}
    team = teams.cluster_queue("team", 0)
    flavors = team["spec"]["resourceGroups"][0]["flavors"]
    quotas = [quota | {"nominalQuota": 1} for quota in flavors[0]["resources"]]
    flavors.append({"name": "open", "resources": quotas})
    pools = pool("theirs", gpus=[7], namespaces=["speech"]), pool("open", gpus=[6])
    shed.apply(job, namespace, *pools, team, teams.local_queue("team", "default"))

    assert devices(shed.until("along", "Succeeded", "speech")) == ["7"]
    shed.submit("kept", "true", "--queue", "team", "--pool", "open", "--gpus", 1)
    assert devices(shed.until("kept", "Succeeded")) == ["6"]
    for words, expected in (
        (("run", "--pool", "theirs", "true"), "--pool: pool theirs is not open to namespace default"),
        (("run", "--pool", "open", "--queue", "default", "true"), "default has no quota in pool open"),
        (("queue", "delete", "open"), "belongs to the pool open"),
    ):
        assert expected in shed(*words, code=1).stderr
    refused = shed.apply(pool("a", gpus=[9]), pool("b", gpus=[7]), pool("team"), code=1).stderr
    for expected in ("there is no GPU 9", "GPU 7 is in pool theirs", 'a ClusterQueue is named "team" already'):
        assert expected in refused
