"""Any kind of job, with its runtime, as one gang: its pods, its verdict and its status. Nothing here has effects."""

from trainshed.jobs.assessment import Assessment, Failed, Succeeded, assess
from trainshed.jobs.conditions import status
from trainshed.jobs.description import describe
from trainshed.jobs.exits import Retry
from trainshed.jobs.gang import Gang, Role
from trainshed.jobs.podsets import pod_sets
from trainshed.jobs.render import companions, pods
from trainshed.jobs.roster import KeyPair, Launch
from trainshed.jobs.trainjob import builtin_runtimes, check_runtime, runtime_key

__all__ = [
    "Assessment",
    "Failed",
    "Gang",
    "KeyPair",
    "Launch",
    "Retry",
    "Role",
    "Succeeded",
    "assess",
    "builtin_runtimes",
    "check_runtime",
    "companions",
    "describe",
    "pod_sets",
    "pods",
    "runtime_key",
    "status",
]
