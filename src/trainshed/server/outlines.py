"""What anyone may know of another user's work: whose it is, how large, and how far along.

Each of these keeps a list of fields and drops the rest, so a field that is added elsewhere starts out private.
"""

from typing import Any

from trainshed.api import keys
from trainshed.api.objects import Json, annotations_of
from trainshed.api.record import Outcome, State


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_METADATA = _words(
    "name namespace uid resourceVersion generation creationTimestamp deletionTimestamp labels ownerReferences"
)
_ANNOTATIONS = (keys.OWNER, keys.DEVICES)
_KEPT_WHOLE = _words(
    "name image labels runtimeRef mlPolicy resources resourcesPerNode numNodes count minCount replicas parallelism "
    "completions queueName priority priorityClassRef active suspend nodeName maximumExecutionTimeSeconds "
    "description gpus scheduler placement defaultFor namespaces cohortName fallback"
)
_LOOKED_INTO = _words("spec metadata template trainer replicatedJobs podSets containers initContainers runPolicy")

_JOB_FIELDS = _words(
    "name namespace kind owner queue pool priority state pods gpus preemptions retries outcome exit_code submitted "
    "started finished age_s run_time_s uid api_version version explanation"
)
_ATTEMPT_FIELDS = _words("number started ended checkpoint_saved outcome exit_code failed_pod pods")


def of_object(obj: Json) -> Json:
    """It keeps its kind's shape, because typed clients decode every item of a list."""
    metadata = {field: value for field, value in obj["metadata"].items() if field in _METADATA}
    metadata["annotations"] = {key: value for key, value in annotations_of(obj).items() if key in _ANNOTATIONS}
    outline = {"apiVersion": obj["apiVersion"], "kind": obj["kind"], "metadata": metadata}
    return outline | {
        part: reduce(obj[part]) for part, reduce in (("spec", _sizes), ("status", _states)) if part in obj
    }


def of_job(job: Json) -> Json:
    """Of a row or a detail from `views`. The words of a failure may quote the job; the scheduler's own do not."""
    outline = _only(job, _JOB_FIELDS) | {"outline": True}
    outline["message"] = "" if job["state"] in (State.FAILED, State.STOPPING) else job["message"]
    if "attempts" in job:
        outline["attempts"] = [
            _only(attempt, _ATTEMPT_FIELDS)
            | {"message": "" if attempt["outcome"] == Outcome.FAILED else attempt["message"]}
            for attempt in job["attempts"]
        ]
    return outline


def _only(fields: Json, public: frozenset[str]) -> Json:
    return {field: value if field in public else None for field, value in fields.items()}


def _sizes(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_sizes, value))
    kept = {}
    for field, inner in (value or {}).items():
        if field in _KEPT_WHOLE:
            kept[field] = inner
        elif field in _LOOKED_INTO:
            kept[field] = _sizes(inner)
        elif field.endswith("ReplicaSpecs"):
            kept[field] = {role: _sizes(spec) for role, spec in inner.items()}
    return kept


def _states(value: Any) -> Any:
    """A status is the server's own writing, apart from its messages and the progress that the job reports."""
    if isinstance(value, list):
        return list(map(_states, value))
    if not isinstance(value, dict):
        return value
    return {key: "" if key == "message" else _states(inner) for key, inner in value.items() if key != "trainerStatus"}
