"""The peers' own examples, unchanged."""

import json

import pytest

from tests.jobs.builders import (
    CORPUS,
    corpus,
    env,
    gang_of,
    main,
    on_kubernetes,
    on_one_machine,
    prepared,
    refusal,
    render,
    train_job,
)
from trainshed import jobs
from trainshed.api.errors import Invalid

TORCH = "kubeflow/runtimes/torch-distributed.yaml"
TORCH_IMAGE = "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime"

# The job's file: its runtime's file, and the nodes, processes on each and image that follow.
TRAIN_JOBS = {
    "kubeflow/trainjobs/multi-node.yaml": (TORCH, 3, "1", TORCH_IMAGE),
    "kubeflow/trainjobs/kueue.yaml": (TORCH, 3, "2", "python:3.11-slim"),
    "kubeflow/trainjobs/runtime-patches.yaml": (TORCH, 2, "2", TORCH_IMAGE),
    "kubeflow/trainjobs/volcano.yaml": ("kubeflow/trainjobs/volcano.yaml", 4, "1", TORCH_IMAGE),
    "kubeflow/guides/deadline-job.yaml": (TORCH, 1, "1", "docker.io/my-training-image:latest"),
    "kubeflow/guides/runtime-patches-job.yaml": (TORCH, 1, "1", "docker.io/custom-training"),
    "kubeflow/guides/migration-trainjob.yaml": (
        "kubeflow/runtimes-v2.0/torch-distributed.yaml",
        2,
        "1",
        "docker.io/kubeflowkatib/pytorch-mnist:v1beta1-45c5727",
    ),
    "kubeflow/guides/cluster-runtime-job.yaml": (
        "kubeflow/guides/cluster-runtime.yaml",
        1,
        "1",
        "pytorch/pytorch:2.7.1-cuda12.8-cudnn9-runtime",
    ),
    "kubeflow/guides/namespaced-runtime-job.yaml": (
        "kubeflow/guides/namespaced-runtime.yaml",
        1,
        "1",
        "pytorch/pytorch:2.7.1-cuda12.8-cudnn9-runtime",
    ),
}
# The host names of a two-node job, without the job's name.
RUNTIMES = {
    "kubeflow/runtimes/deepspeed-distributed.yaml": "launcher-0-0 node-0-0",
    "kubeflow/runtimes/mlx-distributed.yaml": "launcher-0-0 node-0-0",
    "kubeflow/runtimes-v2.0/mpi-distributed.yaml": "launcher-0-0 node-0-0",
    "kubeflow/runtimes/jax-distributed.yaml": "node-0-0 node-0-1",
    "kubeflow/runtimes/xgboost-distributed.yaml": "node-0-0 node-0-1",
    "kubeflow/runtimes/torch-distributed-with-cache.yaml": "node-0-0 node-0-1 dataset-initializer-0-0",
    "kubeflow/runtimes/torchtune-llama3.2-1b.yaml": "node-0-0 node-0-1 dataset-initializer-0-0 model-initializer-0-0",
    "kubeflow/guides/job-template-runtime.yaml": (
        "launcher-0-0 launcher-0-1 dataset-initializer-0-0 model-initializer-0-0 node-0-0"
    ),
}
# The host names without the job's name, and some of the last pod's variables.
OLDER_JOBS = {
    "kubeflow/guides/migration-pytorchjob.yaml": ("master-0 worker-0", {"MASTER_ADDR": "pytorch-simple-master-0"}),
    "kubeflow/legacy/pytorchjob-simple.yaml": ("master-0 worker-0", {"RANK": "1", "WORLD_SIZE": "2"}),
    "kubeflow/legacy/pytorchjob-kueue.yaml": ("master-0 worker-0", {"PET_NODE_RANK": "1", "PET_NNODES": "2"}),
    "kubeflow/legacy/pytorchjob-mnist-gloo.yaml": (
        "master-0 worker-0",
        {"MASTER_PORT": "23456", "PET_NPROC_PER_NODE": "auto"},
    ),
    "kubeflow/legacy/pytorchjob-elastic.yaml": (
        "worker-0 worker-1 worker-2",
        {
            "PET_NNODES": "1:3",
            "PET_RDZV_ENDPOINT": "elastic-example-imagenet-worker-0:23456",
            "PET_RDZV_BACKEND": "c10d",
            "PET_MAX_RESTARTS": "100",
            "LOGLEVEL": "DEBUG",
        },
    ),
    "kubeflow/legacy/jaxjob.yaml": (
        "worker-0 worker-1",
        {
            "COORDINATOR_ADDRESS": "jaxjob-simple-worker-0",
            "COORDINATOR_PORT": "6666",
            "NUM_PROCESSES": "2",
            "PROCESS_ID": "1",
            "PYTHONUNBUFFERED": "1",
        },
    ),
    "kubeflow/legacy/xgboostjob.yaml": (
        "master-0 worker-0 worker-1",
        {
            "MASTER_PORT": "9991",
            "WORKER_PORT": "9991",
            "RANK": "2",
            "WORLD_SIZE": "3",
            "WORKER_ADDRS": "xgboost-dist-iris-test-train-worker-0,xgboost-dist-iris-test-train-worker-1",
        },
    ),
    "kubeflow/legacy/mpijob-v1.yaml": ("launcher worker-0 worker-1", {}),
    "kubeflow/legacy/mpijob-v2beta1.yaml": ("launcher worker-0 worker-1", {"K_MPI_JOB_ROLE": "worker"}),
    "kubeflow/legacy/tfjob-dist-mnist.yaml": ("chief-0 worker-0 worker-1 ps-0", {}),
    "kubeflow/legacy/tfjob-multi-worker.yaml": ("worker-0 worker-1", {}),
    "yunikorn/own-flyte-pytorchjob-hard.yaml": ("master-0 worker-0 worker-1", {"WORLD_SIZE": "3"}),
    "yunikorn/own-tfjob-two-groups-soft.yaml": ("worker-0 worker-1 worker-2 worker-3 ps-0", {}),
    "yunikorn/tf-job-mnist.yaml": ("worker-0 worker-1 worker-2 worker-3 ps-0 ps-1", {}),
}
REFUSED = {
    "kubeflow/runtimes/flux-distributed.yaml",
    "kubeflow/trainjobs/flux-lammps.yaml",
    "kubeflow/legacy/paddlejob.yaml",
}


def test_every_kubeflow_manifest_is_in_one_of_the_tables():
    corpus(TORCH)
    listed = {*TRAIN_JOBS, *(row[0] for row in TRAIN_JOBS.values()), *RUNTIMES, *OLDER_JOBS, *REFUSED}
    assert {str(path.relative_to(CORPUS)) for path in CORPUS.glob("kubeflow/*/*.yaml")} <= listed


@pytest.mark.parametrize("path", TRAIN_JOBS)
def test_train_jobs(path):
    runtime_path, nodes, processes, image = TRAIN_JOBS[path]
    job = corpus(path)[-1]
    name = job["metadata"]["name"]

    pods = render(job, corpus(runtime_path)[0])

    assert list(pods) == [f"{name}-node-0-{i}" for i in range(nodes)]
    for rank, pod in enumerate(pods.values()):
        assert pod["metadata"]["namespace"] == job["metadata"].get("namespace", "default")
        assert (pod["spec"]["subdomain"], main(pod)["image"]) == (name, image)
        assert main(pod)["ports"] == [{"containerPort": 29500}]
        assert env(pod, "PET_") == {
            "PET_NNODES": str(nodes),
            "PET_NPROC_PER_NODE": processes,
            "PET_NODE_RANK": str(rank),
            "PET_MASTER_ADDR": f"{name}-node-0-0.{name}",
            "PET_MASTER_PORT": "29500",
        }


@pytest.mark.parametrize("path", RUNTIMES)
def test_runtimes(path):
    assert list(render(train_job(numNodes=2), corpus(path)[0])) == [f"j-{host}" for host in RUNTIMES[path].split()]


@pytest.mark.parametrize("launch", [on_kubernetes, on_one_machine])
@pytest.mark.parametrize("path", OLDER_JOBS)
def test_older_jobs(path, launch):
    (job,), (hosts, wanted) = corpus(path), OLDER_JOBS[path]

    pods = render(job, launch=launch())

    assert list(pods) == [f"{job['metadata']['name']}-{host}" for host in hosts.split()]
    last = env(pods.popitem()[1])
    if launch is on_kubernetes:
        assert wanted.items() <= last.items()
    else:
        assert job["metadata"]["name"] not in json.dumps(last)


def test_tf_config_lists_every_role():
    pods = render(corpus("yunikorn/tf-job-mnist.yaml")[0])

    address = "dist-mnist-for-e2e-test-{}-{}.kubeflow.svc:2222".format
    assert json.loads(env(pods["dist-mnist-for-e2e-test-ps-1"])["TF_CONFIG"]) == {
        "cluster": {"ps": [address("ps", i) for i in range(2)], "worker": [address("worker", i) for i in range(4)]},
        "task": {"type": "ps", "index": 1},
        "environment": "cloud",
    }


def test_both_mpi_jobs_list_their_workers_as_their_operators_do():
    def hostfile(path):
        found = jobs.companions(gang_of(corpus(path)[0]), on_kubernetes())
        return next(c for c in found if c["kind"] == "ConfigMap")["data"]["hostfile"].splitlines()

    assert hostfile("kubeflow/legacy/mpijob-v1.yaml") == [f"tensorflow-mnist-worker-{i} slots=1" for i in (0, 1)]
    assert hostfile("kubeflow/legacy/mpijob-v2beta1.yaml") == [f"pi-worker-{i}.pi.default.svc slots=1" for i in (0, 1)]


def test_yunikorn_hard_has_a_timeout_and_soft_says_that_it_waits_whole():
    hard = gang_of(corpus("yunikorn/own-flyte-pytorchjob-hard.yaml")[0])
    soft = gang_of(corpus("yunikorn/own-tfjob-two-groups-soft.yaml")[0])

    assert (hard.start_timeout, soft.start_timeout) == (120, None)
    assert any("waits whole" in note for note in soft.notes)
    assert any("root.research.vision" in note for note in hard.notes)


def test_flux_is_refused_by_name():
    (flux,) = corpus("kubeflow/runtimes/flux-distributed.yaml")
    with pytest.raises(Invalid, match="Flux"):
        jobs.check_runtime(prepared(flux))
    with pytest.raises(Invalid, match="Flux"):
        jobs.describe(prepared(corpus("kubeflow/trainjobs/flux-lammps.yaml")[0]), flux)


def test_torchtune_rewriting_and_the_cache_are_refused_by_name():
    (torchtune,) = corpus("kubeflow/runtimes/torchtune-llama3.2-1b.yaml")
    cached = train_job({"initializer": {"dataset": {"storageUri": "cache://schema/table"}}})

    assert "TorchTune" in refusal(train_job(command=["tune", "run"]), torchtune)["spec.trainer.command"]
    assert "cache://" in refusal(cached, torchtune)["spec.initializer.dataset.storageUri"]
