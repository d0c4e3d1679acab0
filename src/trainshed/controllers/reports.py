"""What running jobs tell us: that they watch for notice, that they have saved a checkpoint, and their progress."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from trainshed.api.errors import Cause, Forbidden, Invalid, NotFound
from trainshed.api.kinds import WORKLOAD
from trainshed.api.objects import Json, seconds_of
from trainshed.api.record import record_of, with_record
from trainshed.cluster.interface import Cluster

_Word = Annotated[str, Meta(min_length=1, max_length=64)]


class _Metric(Struct):
    name: _Word
    value: _Word


class _Progress(Struct, rename="camel", omit_defaults=True):
    last_updated_time: str
    progress_percentage: Annotated[int, Meta(ge=0, le=100)] | None = None
    estimated_remaining_seconds: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    metrics: Annotated[list[_Metric], Meta(max_length=256)] | None = None

    def __post_init__(self) -> None:
        seconds_of(self.last_updated_time)


class _Report(Struct, rename="camel"):
    trainer_status: _Progress | None = None
    listening: bool = False
    checkpoint_age: Annotated[float, Meta(ge=0, lt=2**31)] | None = None
    """Seconds since the save. A report may be late, and the job's clock may differ from ours."""


async def take_report(
    cluster: Cluster, workload: Json, attempt_number: int, body: bytes, now: float, pace: float = 0
) -> None:
    """Progress short of 100% is dropped if it comes less than `pace` seconds after the last that was kept."""
    try:
        report = msgspec.json.decode(body, type=_Report)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Invalid("Report", workload["metadata"]["name"], [Cause("", str(error))]) from error

    def edit(workload: Json) -> Json:
        record = record_of(workload)
        attempt = record.current
        if attempt is None or attempt.number != attempt_number:
            raise Forbidden("this token's attempt has ended")
        # A job that has been signalled already cannot be given notice instead.
        if report.listening and attempt.ending is None:
            attempt = replace(attempt, listens=True)
        if report.checkpoint_age is not None:
            attempt = replace(attempt, checkpoint_at=now - report.checkpoint_age)
        progress = msgspec.to_builtins(report.trainer_status) or record.progress
        if attempt == record.current and _is_early(progress, record.progress, pace):
            return workload
        return with_record(workload, replace(record, attempts=(*record.attempts[:-1], attempt), progress=progress))

    if await cluster.modify(WORKLOAD, workload, edit) is None:
        raise NotFound("this token's job is gone")


def _is_early(progress: Json | None, last: Json | None, pace: float) -> bool:
    if not progress or not last or progress.get("progressPercentage") == 100:
        return False
    return abs(seconds_of(progress["lastUpdatedTime"]) - seconds_of(last["lastUpdatedTime"])) < pace
