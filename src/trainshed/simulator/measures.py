"""The figures by which policies are compared."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean

from msgspec import Struct

from trainshed.simulator.replay import Outcome, Result, Story

LARGE = 32
"""A job of this many GPUs or more is large."""
_EXAMPLES = 5


class Figures(Struct, kw_only=True):
    """Means and percentiles are over the jobs that finished, and None if there are none."""

    jobs: int
    jobs_finished: int
    jobs_timed_out: int
    """Of those that finished, how many did so at their time limit."""
    jobs_never_run: int
    mean_wait_s: float | None
    """From submission to the first start."""
    large_jobs: int
    large_job_p95_wait_s: int | None
    """Of all the time that a large job spent not running, after preemptions too."""
    mean_completion_s: float | None
    preemptions: int
    gpu_hours: float
    lost_gpu_hours: float
    """Work that was not saved, and restarts."""


class NeverRun(Struct):
    reason: str
    jobs: int
    examples: list[str]


class Summary(Figures, kw_only=True):
    policy: str
    utilization: float
    """GPU time held by jobs, over all that there was from the first submission to the last end."""
    capacity_gpu_hours: float
    """A pool's machines count from their launch."""
    queues: dict[str, Figures]
    never_run: list[NeverRun]


def summary(result: Result) -> Summary:
    by_queue: dict[str, list[Story]] = {}
    by_reason: dict[str, list[str]] = {}
    for story in result.stories:
        by_queue.setdefault(story.job.queue, []).append(story)
        if story.never:
            by_reason.setdefault(story.never, []).append(story.job.name)
    capacity = sum(gpus * (until - since) for since, until, gpus in offered(result))
    total = figures(result.stories)
    return Summary(
        **{name: getattr(total, name) for name in total.__struct_fields__},
        policy=result.policy,
        utilization=round(_held(result.stories) / capacity, 6) if capacity else 0.0,
        capacity_gpu_hours=_hours(capacity),
        queues={queue: figures(by_queue[queue]) for queue in sorted(by_queue)},
        never_run=[NeverRun(reason, len(names), names[:_EXAMPLES]) for reason, names in by_reason.items()],
    )


def end_of(result: Result) -> int:
    return max((story.attempts[-1].end for story in result.stories if story.attempts), default=result.capacity[0][0])


def offered(result: Result) -> Iterator[tuple[int, int, int]]:
    """From when until when there were how many GPUs, up to the last job's end."""
    end = end_of(result)
    for (since, gpus), (until, _) in pairwise([*result.capacity, (end, 0)]):
        yield min(since, end), min(until, end), gpus


def figures(stories: Sequence[Story]) -> Figures:
    finished = [story for story in stories if not story.never]
    large = sorted(time_not_running(story) for story in finished if story.job.gpus >= LARGE)
    return Figures(
        jobs=len(stories),
        jobs_finished=len(finished),
        jobs_timed_out=sum(story.timed_out for story in finished),
        jobs_never_run=len(stories) - len(finished),
        mean_wait_s=_mean([story.attempts[0].start - story.job.submit for story in finished]),
        large_jobs=len(large),
        large_job_p95_wait_s=percentile(large, 95) if large else None,
        mean_completion_s=_mean([story.attempts[-1].end - story.job.submit for story in finished]),
        preemptions=sum(attempt.outcome is Outcome.PREEMPTED for story in stories for attempt in story.attempts),
        gpu_hours=_hours(_held(stories)),
        lost_gpu_hours=_hours(sum(story.job.gpus * attempt.lost for story in stories for attempt in story.attempts)),
    )


def time_not_running(story: Story) -> int:
    return story.attempts[-1].end - story.job.submit - sum(a.end - a.start for a in story.attempts)


def percentile(ordered: Sequence[int], percent: int) -> int:
    """By nearest rank, so it is a wait that some job had."""
    return ordered[math.ceil(len(ordered) * percent / 100) - 1]


ATTEMPT_COLUMNS = ("job", "queue", "gpus", "submit", "start", "end", "outcome")


def attempts(result: Result) -> Iterator[tuple[str | int, ...]]:
    for story in result.stories:
        job = story.job
        yield from ((job.name, job.queue, job.gpus, job.submit, a.start, a.end, a.outcome) for a in story.attempts)


def _held(stories: Sequence[Story]) -> int:
    return sum(story.job.gpus * (attempt.end - attempt.start) for story in stories for attempt in story.attempts)


def _mean(values: Sequence[int]) -> float | None:
    return round(fmean(values), 3) if values else None


def _hours(seconds: int) -> float:
    return round(seconds / 3600, 6)
