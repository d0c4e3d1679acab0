"""A supervisor's report, as a Pod's status."""

from datetime import UTC, datetime

from trainshed.api.objects import Json, timestamp
from trainshed.node.environment import LOOPBACK
from trainshed.node.plan import Report, Run


def pod_status(pod: Json, report: Report) -> Json:
    spec = pod["spec"]
    runs = [report.runs.get(container["name"]) for container in spec["containers"]]
    if report.done:
        succeeded = not report.reason and all(run and run.exit_code == 0 for run in runs)
        phase = "Succeeded" if succeeded else "Failed"
    else:
        phase = "Running" if all(runs) else "Pending"
    started = min((run.started for run in report.runs.values()), default=None)
    status: Json = {"phase": phase, "hostIP": LOOPBACK, "podIP": LOOPBACK}
    ready = phase == "Running" and all(run.ready for run in report.runs.values())
    status["conditions"] = [{"type": "Ready", "status": str(ready)}]
    if started is not None:
        status["startTime"] = timestamp(started)
    if report.reason and report.done:
        status |= {"reason": report.reason, "message": report.message}
    for field, listed in (("containerStatuses", "containers"), ("initContainerStatuses", "initContainers")):
        if containers := spec.get(listed):
            status[field] = [_container_status(c, report.runs.get(c["name"]), report.done) for c in containers]
    return status


def _container_status(container: Json, run: Run | None, pod_is_done: bool) -> Json:
    state: Json
    if run is not None and run.finished is not None:
        state = {"terminated": _terminated(run, run.finished)}
    elif run is not None and not pod_is_done:
        state = {"running": {"startedAt": timestamp(run.started)}}
    else:
        state = {"waiting": {"reason": "ContainerStatusUnknown" if pod_is_done else "PodInitializing"}}
    identity = {"name": container["name"], "image": container.get("image", ""), "imageID": ""}
    ready = run is not None and run.ready and "running" in state
    return identity | {"ready": ready, "started": "running" in state, "restartCount": 0, "state": state}


def _terminated(run: Run, finished: float) -> Json:
    return {
        "exitCode": run.exit_code,
        "reason": "OOMKilled" if run.out_of_memory else "Error" if run.exit_code else "Completed",
        "startedAt": timestamp(run.started),
        # Ranks often fail within a second of each other, and users want to know which was first.
        "finishedAt": datetime.fromtimestamp(finished, UTC).strftime("%FT%T.%fZ"),
    }
