"""The kinds of Kubeflow's Training Operator and MPI Operator: a module each, over what `replicas` has in common."""

from trainshed.api import kinds
from trainshed.jobs.legacy import jax, mpi, pytorch, tensorflow, xgboost

READERS = {
    kinds.PYTORCH_JOB.name: pytorch.read,
    kinds.TF_JOB.name: tensorflow.read,
    kinds.XGBOOST_JOB.name: xgboost.read,
    kinds.JAX_JOB.name: jax.read,
    kinds.MPI_JOB.name: mpi.read,
}
