"""Kubeflow Trainer's TrainJob and its runtimes."""

from trainshed.jobs.trainjob.merge import read
from trainshed.jobs.trainjob.runtime import builtin_runtimes, check_runtime, runtime_key

__all__ = ["builtin_runtimes", "check_runtime", "read", "runtime_key"]
