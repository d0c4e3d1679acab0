"""What each framework's processes are told, on Kubernetes and on one machine."""

import json

import pytest

from tests.jobs.builders import (
    Attempt,
    builtin,
    env,
    gang_of,
    legacy_job,
    main,
    on_kubernetes,
    on_one_machine,
    pod,
    refusal,
    render,
    replicated,
    runtime,
    train_job,
    variables,
)
from trainshed import jobs
from trainshed.api import keys

GPUS = {"limits": {keys.GPU: 4, "cpu": "2500m"}}
SCRIPT_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_")


@pytest.mark.parametrize(
    ("trainer", "processes"),
    [
        ({}, "1"),
        ({"resourcesPerNode": {"requests": {"cpu": "1500m"}, "limits": {"cpu": 8}}}, "2"),
        ({"resourcesPerNode": GPUS}, "auto"),
        ({"resourcesPerNode": {"limits": {"nvidia.com/mig-1g.5gb": 1, "cpu": 8}}}, "auto"),
        ({"resourcesPerNode": GPUS, "numProcPerNode": "cpu"}, "3"),
        ({"resourcesPerNode": GPUS, "numProcPerNode": "gpu"}, "4"),
        ({"resourcesPerNode": GPUS, "numProcPerNode": 7}, "7"),
    ],
)
def test_torch_processes_per_node(trainer, processes):
    assert env(render(train_job(**trainer))["j-node-0-0"])["PET_NPROC_PER_NODE"] == processes


def test_a_plain_script_gets_the_variables_that_torchrun_would_have_given_it():
    script = train_job(numNodes=2, command=["python", "train.py"], env=variables(LOCAL_RANK="5"))
    launched = train_job(numNodes=2, command=["/opt/bin/torchrun", "train.py"])

    assert env(render(script, launch=on_one_machine())["j-node-0-1"], *SCRIPT_VARIABLES) == {
        "RANK": "1",
        "WORLD_SIZE": "2",
        "LOCAL_RANK": "5",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "40000",
    }
    assert env(render(launched)["j-node-0-1"], *SCRIPT_VARIABLES) == {}


def test_torch_variables_reach_the_containers_that_the_runtime_lists():
    template = pod("node", {"initContainers": [{"name": name, "image": "image"} for name in ("check", "other")]})
    policy = {"torch": {"envInjection": {"targets": [{"jobName": "node", "containerNames": ["check"]}]}}}

    pods = render(train_job(numNodes=2), runtime(replicated("node", "trainer", template), policy=policy))

    check, other = pods["j-node-0-1"]["spec"]["initContainers"]
    assert {"name": "PET_NODE_RANK", "value": "1"} in check["env"]
    assert "PET_" not in str(other)


def test_jax_variables_may_be_overridden_and_xgboosts_may_not():
    jax = render(train_job(numNodes=2, env=variables(JAX_NUM_PROCESSES="9")), "jax-distributed")["j-node-0-1"]
    xgboost = render(train_job(numNodes=2, resourcesPerNode=GPUS), "xgboost-distributed")["j-node-0-1"]

    assert env(jax, "JAX") == {
        "JAX_NUM_PROCESSES": "9",
        "JAX_PROCESS_ID": "1",
        "JAX_COORDINATOR_ADDRESS": "j-node-0-0.j:29500",
    }
    assert env(xgboost, "DMLC") == {
        "DMLC_TRACKER_URI": "j-node-0-0.j",
        "DMLC_TRACKER_PORT": "29500",
        "DMLC_TASK_ID": "1",
        "DMLC_NUM_WORKER": "8",
    }
    assert list(refusal(train_job(env=variables(DMLC_TASK_ID="0")), "xgboost-distributed")) == [
        "spec.trainer.env[0].name"
    ]


@pytest.mark.parametrize(
    ("job", "on"),
    [
        *((train_job(numNodes=2), f"{name}-distributed") for name in ("torch", "jax", "xgboost")),
        *((legacy_job(kind, Master=1, Worker=2), None) for kind in ("PyTorchJob", "TFJob", "XGBoostJob")),
        (legacy_job("PyTorchJob", Worker=2), None),
        (legacy_job("PyTorchJob", {"elasticPolicy": {"rdzvPort": 29400, "rdzvHost": "j-worker-1"}}, Worker=2), None),
        (legacy_job("JAXJob", Worker=2), None),
    ],
)
def test_on_one_machine_no_usual_port_or_pod_name_is_left(job, on):
    for rendered in render(job, on, on_one_machine()).values():
        text = json.dumps(main(rendered))
        assert "127.0.0.1" in text
        assert "40000" in text
        assert [word for word in ("j-", "29500", "29400", "23456", "2222", "9999", "6666") if word in text] == []


@pytest.mark.parametrize(
    ("written", "local"),
    [
        ("--rdzv=j-node-0-0.j:29500", "--rdzv=127.0.0.1:40000"),
        ("http://j-node-0-1.j.default.svc.cluster.local:8080/x", "http://127.0.0.1:8080/x"),
        ("ping j-node-0-1; ping j-node-0-0.j", "ping 127.0.0.1; ping 127.0.0.1"),
        *((text, text) for text in ("/logs/j-node-0-0", "j-node-0-0.log", "j-node-0-10", "obj-node-0-0")),
    ],
)
def test_on_one_machine_pod_names_that_users_wrote_become_addresses(written, local):
    job = train_job(numNodes=2, command=["run", written], args=[written], env=variables(PEER=written))

    here, there = (render(job, launch=launch)["j-node-0-1"] for launch in (on_one_machine(), on_kubernetes()))

    assert (main(here)["command"][1], main(here)["args"], env(here)["PEER"]) == (local, [local], local)
    assert main(there)["args"] == [written]


def companions(job, on, launch):
    return {companion["kind"]: companion for companion in jobs.companions(gang_of(job, on), launch)}


def test_mpi_on_kubernetes_has_a_hostfile_and_ssh_keys():
    job = train_job(numNodes=3, command=["mpirun", "pi"], resourcesPerNode=GPUS, env=variables(A="1"))

    launcher, node, _ = render(job, "mpi-distributed").values()
    made = companions(job, "mpi-distributed", on_kubernetes())

    assert (
        made["ConfigMap"]["data"]["hostfile"]
        == "j-launcher-0-0.j slots=4\nj-node-0-0.j slots=4\nj-node-0-1.j slots=4\n"
    )
    assert made["Secret"]["data"] == {"ssh-privatekey": "cHJpdmF0ZQ==", "ssh-publickey": "cHVibGlj"}
    assert env(launcher, "OMPI") == {
        "OMPI_MCA_orte_default_hostfile": "/etc/mpi/hostfile",
        "OMPI_MCA_orte_keep_fqdn_hostnames": "true",
        "OMPI_MCA_orte_set_default_slots": "4",
        "OMPI_MCA_plm_rsh_args": "-o ConnectionAttempts=10",
    }
    assert [mount["mountPath"] for mount in main(launcher)["volumeMounts"]] == ["/etc/mpi", "/home/mpiuser/.ssh"]
    assert [volume["secret"]["secretName"] for volume in node["spec"]["volumes"]] == ["j-mpi-ssh-auth"]
    assert (main(node)["command"][0], main(node)["resources"], env(node)["A"]) == ("/usr/sbin/sshd", GPUS, "1")


@pytest.mark.parametrize(("launcher_works", "hosts"), [(True, ["j-launcher-0-0"]), (False, ["j-node-0-0"])])
def test_one_mpi_node_is_one_host(launcher_works, hosts):
    base = builtin("mpi-distributed")
    base["spec"]["mlPolicy"]["mpi"]["runLauncherAsNode"] = launcher_works

    hostfile = companions(train_job(), base, on_one_machine())["ConfigMap"]["data"]["hostfile"]

    assert hostfile.splitlines() == [f"{host}.j slots=1" for host in hosts]
    assert Attempt(gang_of(train_job(), base)).start_due() == hosts


def test_mpi_on_one_machine_needs_no_sshd():
    command = ["mpirun", "-H", "j-node-0-0.j", "bash", "-c", "x --host j-node-0-0.j --peer j-node-0-0.j"]
    job = train_job(numNodes=2, command=command)

    launcher, node = render(job, "mpi-distributed", on_one_machine()).values()

    assert list(companions(job, "mpi-distributed", on_one_machine())) == ["ConfigMap"]
    assert main(launcher)["command"] == [*command[:-1], "x --host j-node-0-0.j --peer 127.0.0.1"]
    agents = ("OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent", "HYDRA_LAUNCHER_EXEC", "I_MPI_HYDRA_BOOTSTRAP_EXEC")
    assert env(launcher, *agents, "OMPI_MCA_plm_rsh_args") == dict.fromkeys(agents, "trainshed-rsh")
    assert main(node)["command"] == ["sleep", "infinity"]
    assert "ssh" not in json.dumps(node)
    assert "readinessProbe" not in main(node)


def test_an_mpi_worker_with_a_program_of_its_own_keeps_it():
    job = legacy_job(
        "MPIJob", {"mpiImplementation": "MPICH", "slotsPerWorker": 2}, version="v2beta1", Launcher=1, Worker=1
    )

    launcher, worker = render(job, launch=on_one_machine()).values()

    assert main(worker)["command"] == ["work"]
    assert env(launcher)["HYDRA_HOST_FILE"] == "/etc/mpi/hostfile"
    assert companions(job, None, on_one_machine())["ConfigMap"]["data"]["hostfile"] == "j-worker-0.j.default.svc:2\n"
