"""Cancel, hold and release: when a job can take each, and what is written. Who may give them is the caller's to say."""

import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from trainshed.api import keys
from trainshed.api.errors import Conflict
from trainshed.api.kinds import BY_NAME, WORKLOAD, Kind
from trainshed.api.objects import Json, annotations_of, name_of, with_annotations
from trainshed.cluster.interface import Cluster
from trainshed.controllers.workloads import workload_of
from trainshed.server import views

Verb = Literal["hold", "release", "cancel"]


class Edit(NamedTuple):
    kind: Kind
    obj: Json
    change: Callable[[Json], Json]


def check_unfinished(cluster: Cluster, job: Json) -> None:
    state = views.job_row(job, workload_of(cluster, job), time.time())["state"]
    if state.is_final:
        raise Conflict(f"job {name_of(job)} has already ended: it is {state}")


def edit_for(cluster: Cluster, job: Json, verb: Verb) -> Edit:
    check_unfinished(cluster, job)
    if verb == "cancel":
        return Edit(BY_NAME[job["kind"]], job, lambda job: with_annotations(job, {keys.CANCEL: "true"}))
    if annotations_of(job).get(keys.CANCEL) == "true":
        raise Conflict(f"job {name_of(job)} was cancelled, which cannot be undone; submit it again")
    if (workload := workload_of(cluster, job)) is None:
        raise Conflict(f"job {name_of(job)} is in no queue yet; `trainshed why {name_of(job)}` says more")
    return Edit(WORKLOAD, workload, lambda w: w | {"spec": w["spec"] | {"active": verb == "release"}})
