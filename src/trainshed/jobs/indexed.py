"""How Kubernetes' Job controller marks its pods, which holds for the Jobs of a JobSet too."""

from trainshed.jobs.gang import Marks

_INDEX = "batch.kubernetes.io/job-completion-index"


def index_marks(job_name: str, index: int | None) -> Marks:
    labels = {"batch.kubernetes.io/job-name": job_name, "job-name": job_name}
    if index is None:
        return Marks(labels)
    return Marks(labels | {_INDEX: str(index)}, {_INDEX: str(index)}, {"JOB_COMPLETION_INDEX": str(index)})
