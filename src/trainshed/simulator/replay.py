"""The virtual clock. It plays the jobs and their controller, and leaves every decision to the scheduler."""

import heapq
from collections.abc import Callable, Sequence
from enum import StrEnum

from msgspec import Struct

from trainshed.scheduler import Scheduler, effects, events
from trainshed.scheduler.specs import WorkloadSpec
from trainshed.simulator.gangs import Gangs
from trainshed.simulator.machines import Cloud
from trainshed.simulator.site import Policy, Site
from trainshed.simulator.traces import Job
from trainshed.translate.waits import Speaker


class Habits(Struct, frozen=True):
    """How jobs and machines behave, which no trace records."""

    checkpoint_every: int | None = None
    restart_cost: int = 60
    boot_time: int = 300


class Outcome(StrEnum):
    FINISHED = "finished"
    PREEMPTED = "preempted"


class Attempt(Struct, gc=False):
    start: int
    end: int
    outcome: Outcome
    lost: int
    """The seconds of it that went on restarting, or on work that was not saved."""


class Story(Struct, gc=False):
    """What became of one job."""

    job: Job
    attempts: list[Attempt] = []
    timed_out: bool = False
    never: str = ""
    """Why it could not run to its end."""


class Result(Struct):
    policy: Policy
    stories: list[Story]
    capacity: list[tuple[int, int]]
    """From each of these times on, how many GPUs there were."""


class _Live(Struct, gc=False):
    """A job between its submission and its end."""

    story: Story
    spec: WorkloadSpec
    saved: int = 0
    """Seconds of work, from earlier attempts."""
    start: int = 0
    working_from: int = 0
    """When the current attempt's restart is over."""


Alarm = tuple[int, str, int]
"""A time, a uid, and the number of the attempt that it is for."""


def replay(
    jobs: Sequence[Job], site: Site, policy: Policy, habits: Habits, progress: Callable[[int], None] = lambda jobs: None
) -> Result:
    """`jobs` are in order of submission. `progress` is told how many of them have been submitted."""
    return _Replay(site, policy, habits, jobs[0].submit).run(jobs, progress)


class _Replay:
    def __init__(self, site: Site, policy: Policy, habits: Habits, now: int) -> None:
        self.site, self.policy, self.habits = site, policy, habits
        self.settings = site.settings(policy)
        self.scheduler = Scheduler(self.settings)
        for event in site.events(policy):
            self.scheduler.handle(event)
        self.gangs = Gangs(site, self.scheduler)
        self.cloud = Cloud(site, self.scheduler, habits.boot_time, now)
        self.now = now
        self.live: dict[str, _Live] = {}
        self.ends: list[Alarm] = []
        self.saves: list[Alarm] = []

    def run(self, jobs: Sequence[Job], progress: Callable[[int], None]) -> Result:
        stories = [Story(job) for job in jobs]
        submitted = 0
        while (now := self._next_time(jobs[submitted].submit if submitted < len(jobs) else None)) is not None:
            self.now = now
            self.scheduler.handle(events.TimePassed(now))
            self.cloud.boot(now)
            while self.ends and self.ends[0][0] == now:
                if job := self._current(heapq.heappop(self.ends)):
                    self._finish(job)
            while submitted < len(jobs) and jobs[submitted].submit == now:
                # The scheduler breaks ties by uid, so uids sort as the trace does.
                self._submit(stories[submitted], f"{submitted:09}")
                submitted += 1
                progress(submitted)
            self._report_saves()
            self._settle()
            while self.cloud.scale(now):
                self._settle()
        for job in self.live.values():
            job.story.never = self._why_stranded(job.spec)
        return Result(self.policy, stories, self.cloud.capacity)

    def _next_time(self, arrival: int | None) -> int | None:
        while self.ends and not self._current(self.ends[0]):
            heapq.heappop(self.ends)
        booting = self.cloud.booting
        coming = arrival, self.ends[0][0] if self.ends else None, booting[0][0] if booting else None
        if coming == (None, None, None):
            return None
        return min([time for time in (*coming, self.cloud.due, self.scheduler.next_due()) if time is not None])

    def _current(self, alarm: Alarm) -> _Live | None:
        job = self.live.get(alarm[1])
        return job if job and len(job.story.attempts) == alarm[2] else None

    def _submit(self, story: Story, uid: str) -> None:
        spec = self.gangs.spec(story.job, uid)
        if isinstance(spec, str):
            story.never = spec
        else:
            self.live[uid] = _Live(story, spec)
            self.scheduler.handle(events.WorkloadUpserted(spec))

    def _report_saves(self) -> None:
        """A report starts no decision, so it need not arrive before the next thing happens."""
        every = self.habits.checkpoint_every
        while every and self.saves and self.saves[0][0] <= self.now:
            time, uid, number = alarm = self.saves[0]
            if self._current(alarm):
                last = self.now - (self.now - time) % every
                self.scheduler.handle(events.ProgressReported(uid, last))
                heapq.heapreplace(self.saves, (last + every, uid, number))
            else:
                heapq.heappop(self.saves)

    def _settle(self) -> None:
        """Gangs stop the moment that they are told to."""
        stopped = True
        while stopped:
            stopped = False
            for effect in self.scheduler.schedule():
                if isinstance(effect, effects.Admit):
                    self._start(self.live[effect.uid])
                elif isinstance(effect, effects.Evict):
                    stopped = True
                    self._stop(self.live[effect.uid], effect.cause)

    def _start(self, job: _Live) -> None:
        number = len(job.story.attempts)
        job.start, job.working_from = self.now, self.now + (self.habits.restart_cost if number else 0)
        heapq.heappush(self.ends, (job.working_from + job.story.job.duration - job.saved, job.spec.uid, number))
        if self.settings.spare_work and (every := self.habits.checkpoint_every):
            heapq.heappush(self.saves, (job.working_from + every, job.spec.uid, number))

    def _stop(self, job: _Live, cause: effects.Cause) -> None:
        if isinstance(cause, effects.OutOfTime):
            job.story.timed_out = True
            self._finish(job)
            return
        worked, every = max(0, self.now - job.working_from), self.habits.checkpoint_every
        saved = worked - worked % every if every else 0
        job.saved += saved
        job.story.attempts.append(Attempt(job.start, self.now, Outcome.PREEMPTED, self.now - job.start - saved))
        self.scheduler.handle(events.GangStopped(job.spec.uid))

    def _finish(self, job: _Live) -> None:
        restarting = min(self.now, job.working_from) - job.start
        job.story.attempts.append(Attempt(job.start, self.now, Outcome.FINISHED, restarting))
        del self.live[job.spec.uid]
        self.scheduler.handle(events.WorkloadFinished(job.spec.uid))

    def _why_stranded(self, spec: WorkloadSpec) -> str:
        outlook = self.scheduler.why(spec.uid, remedies=False)
        assert outlook and outlook.reason
        return Speaker(spec, self.site.setup, lambda uid: None, self.now).account(outlook.reason).summary
