"""Two ranks add up their numbers under the real Open MPI, with no sshd."""

import os

import pytest

from tests.node.pods import mpi_job, train_job, variables
from tests.shed import BIN, ROOT

PATH = variables(PATH=f"{BIN}:{ROOT}/.tools/mpi/bin:{os.environ['PATH']}")
ADD_UP = """
import os
from mpi4py import MPI
world = MPI.COMM_WORLD
total, pods = world.allreduce(1000 + world.rank), set(world.allgather(os.environ["TRAINSHED_POD_UID"]))
if world.rank == 0:
    print("sum", total, "over", len(pods), "pods")
"""


def test_train_job(anyones_api):
    job = train_job("train", "mpi-distributed", numNodes=2, env=PATH, command=["mpirun", "python", "-c", ADD_UP])

    assert "sum 2001 over 2 pods" in anyones_api.run(job)


@pytest.mark.parametrize("version", ["v1", "v2beta1"])
def test_mpi_job(api, version):
    # Horovod's usual options, under which Open MPI also uses shared memory.
    options = ["-np", "2", "-mca", "pml", "ob1", "-mca", "btl", "^openib"]
    launcher = {"name": "mpi", "env": PATH, "command": ["mpirun", *options, "python", "-c", ADD_UP]}

    assert "sum 2001 over 2 pods" in api.run(mpi_job(version, launcher, {"name": "mpi", "env": PATH}, 2, version))
