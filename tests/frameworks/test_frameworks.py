"""Each framework's processes find each other through what their pods are told, and compute a checked result."""

from tests.node.pods import document, train_job

JAX = """
import os, jax
from jax.experimental.multihost_utils import process_allgather
env = os.environ
jax.distributed.initialize(env["JAX_COORDINATOR_ADDRESS"], int(env["JAX_NUM_PROCESSES"]), int(env["JAX_PROCESS_ID"]))
print("sum", process_allgather(jax.numpy.array(1000 + jax.process_index())).sum())
"""
# Each worker has the rows of one label, so only a model trained on both predicts both.
XGBOOST = """
import os, sys
sys.modules["sklearn"] = None
import numpy, xgboost
from xgboost.tracker import RabitTracker
env = os.environ
host, port, rank = env["DMLC_TRACKER_URI"], int(env["DMLC_TRACKER_PORT"]), int(env["DMLC_TASK_ID"])
if rank == 0:
    tracker = RabitTracker(int(env["DMLC_NUM_WORKER"]), host, port)
    tracker.start()
with xgboost.collective.CommunicatorContext(dmlc_tracker_uri=host, dmlc_tracker_port=port, dmlc_task_id=str(rank)):
    rows = xgboost.DMatrix(numpy.full((50, 1), rank), label=numpy.full(50, 10 + 10 * rank))
    model = xgboost.train({"eta": 1}, rows, 5)
    print("predicts", *(round(y) for y in model.inplace_predict(numpy.array([[0], [1]]))))
if rank == 0:
    tracker.wait_for()
"""
TORCH = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(1000 + dist.get_rank())
dist.all_reduce(total)
print("sum", total.item(), flush=True)
dist.barrier()
dist.destroy_process_group()
"""
TENSORFLOW = """
import json, os, socket, time
config = json.loads(os.environ["TF_CONFIG"])
tasks = {f"{role}-{i}": tuple(a.split(":")) for role, all in config["cluster"].items() for i, a in enumerate(all)}
me = "{type}-{index}".format(**config["task"])
host, port = tasks.pop(me)
listener = socket.create_server((host, int(port)))
calls = {}
while left := tasks.keys() - calls.keys():
    try:
        calls[task] = socket.create_connection(tasks[task := left.pop()])
    except ConnectionRefusedError:
        time.sleep(0.05)
for _ in tasks:
    listener.accept()[0].sendall(me.encode())
print(me, "reached", *sorted(task for task, call in calls.items() if call.recv(99).decode() == task))
"""


def older(kind, name, field, container, counts, **spec):
    role = {"restartPolicy": "Never", "template": {"spec": {"containers": [container]}}}
    roles = {key: role | {"replicas": count} for key, count in counts.items()}
    return document(kind, name, "kubeflow.org/v1", spec={field: roles, **spec})


def test_jax(api):
    lines = api.run(train_job("jax", "jax-distributed", numNodes=2, command=["python", "-c", JAX]))

    assert lines.count("sum 2001") == 2


def test_xgboost(api):
    lines = api.run(train_job("xgboost", "xgboost-distributed", numNodes=2, command=["python", "-c", XGBOOST]))

    assert lines.count("predicts 10 20") == 2


def test_pytorch_job(api):
    container = {"name": "pytorch", "command": ["python", "-c", TORCH]}

    assert "sum 2001" in api.run(
        older("PyTorchJob", "torch", "pytorchReplicaSpecs", container, {"Master": 1, "Worker": 1})
    )


def test_an_elastic_pytorch_job_runs_with_as_many_workers_as_fit(api):
    command = ["torchrun", "--nproc-per-node=1", "--no-python", "python", "-c", TORCH]
    container = {"name": "pytorch", "command": command, "resources": {"limits": {"nvidia.com/gpu": 3}}}
    elastic = {"minReplicas": 1, "maxReplicas": 4}

    lines = api.run(
        older("PyTorchJob", "elastic", "pytorchReplicaSpecs", container, {"Worker": 4}, elasticPolicy=elastic)
    )

    assert len(api.pods("elastic")) == 2
    assert "sum 2001" in lines


def test_a_tf_jobs_pods_reach_each_other(api):
    container = {"name": "tensorflow", "command": ["python", "-c", TENSORFLOW]}

    lines = api.run(older("TFJob", "tf", "tfReplicaSpecs", container, {"Worker": 3}, successPolicy="AllWorkers"))

    assert sorted(lines) == [
        "worker-0 reached worker-1 worker-2",
        "worker-1 reached worker-0 worker-2",
        "worker-2 reached worker-0 worker-1",
    ]
