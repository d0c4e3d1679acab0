"""Kubernetes has no transactions, so it is first asked whether it would take each write."""

from collections.abc import Mapping, Sequence

from trainshed.api import kinds
from trainshed.api.errors import ApiError, Conflict, NotFound
from trainshed.api.kinds import BY_NAME
from trainshed.api.models.job import is_suspended
from trainshed.api.objects import Json, name_of
from trainshed.api.patches import merge
from trainshed.cli.kubernetes.rehearsal import Step
from trainshed.cli.kubernetes.session import Session
from trainshed.cli.kubernetes.watch import JobWatch
from trainshed.cluster.interface import Key
from trainshed.server.desk import Refused

OPERATOR_PATIENCE = 30.0


async def perform(
    session: Session, steps: Sequence[Step], positions: Mapping[Key, int] | None = None, *, dry_run: bool = False
) -> None:
    """`positions` says which document each step is for, so that every fault can be told with its file and line."""
    new_namespaces = {step.key.name for step in steps if step.key.kind is kinds.NAMESPACE and not step.old}
    faults: dict[int, ApiError] = {}
    for step in steps:
        try:
            await session.send(step, dry_run=True)
        except ApiError as error:
            if isinstance(error, NotFound) and step.key.namespace in new_namespaces:
                continue
            if positions is None or step.key not in positions:
                raise
            faults[positions[step.key]] = error
    if faults:
        raise Refused(faults)
    for count, step in enumerate(() if dry_run else steps):
        try:
            await session.send(step)
        except ApiError as error:
            done = ", ".join(_title(step.key) for step in steps[:count]) or "nothing"
            raise Conflict(
                f"{_title(step.key)} may not have been written: {error}. Written before it: {done}"
            ) from error


async def suspend(session: Session, job: Json, wanted: bool) -> None:
    """Hold or release a job without writing its Workload.

    The operator acts on a change of `suspend` alone, since at submission it means "queue me". So a field that has the
    wanted value already is first given the other, which leaves the job as it is.
    """
    watch = await JobWatch.start(session.connection, job)
    for value in (not wanted, wanted) if is_suspended(job) == wanted else (wanted,):
        field = {"suspend": value}
        edited = merge(job, {"spec": field if job["kind"] == kinds.TRAIN_JOB.name else {"runPolicy": field}})
        await session.send(Step(Key.of(BY_NAME[job["kind"]], job), job, edited))
        job = edited
        if not await watch.until_operator_sees(suspend=value, limit=OPERATOR_PATIENCE):
            raise Conflict(f"the operator has not noticed the change to job {name_of(job)}; is it running? Try again")


def _title(key: Key) -> str:
    return f"{key.kind.name.lower()}/{key.name}"
