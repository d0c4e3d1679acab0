"""What an attempt's pods say: which to create next, and whether the job has ended."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from trainshed.api import keys
from trainshed.api.objects import Json, annotations_of, labels_of, name_of
from trainshed.jobs.exits import Exit, Retry, exit_of, is_ready, phase_of
from trainshed.jobs.gang import Gang, Goal, Role


@dataclass(frozen=True)
class Succeeded:
    pass


@dataclass(frozen=True)
class Failed:
    pod: Json
    """The pod that failed first."""
    exit_code: int | None
    reason: str
    """For the job's `Failed` condition, in the words of its kind's own controller."""
    retry: Retry


@dataclass(frozen=True)
class Assessment:
    due: list[Json]
    running: bool
    """Whether every pod of the current stage has started."""
    verdict: Succeeded | Failed | None
    done: Mapping[str, int]
    """By role, the places that no pod will need again. A role that has none is left out."""


class _Pod(NamedTuple):
    planned: Json
    actual: Json | None
    exit: Exit | None

    @property
    def succeeded(self) -> bool:
        return self.exit is not None and self.exit.succeeded


_ByRole = Mapping[str, list[_Pod]]


def assess(gang: Gang, planned: list[Json], existing: Mapping[str, Json]) -> Assessment:
    """A planned pod that does not exist is taken as not yet created: noticing one that vanished is up to the caller."""
    pods: _ByRole = defaultdict(list)
    for plan in planned:
        actual = existing.get(name_of(plan))
        pods[labels_of(plan)[keys.ROLE]].append(_Pod(plan, actual, exit_of(actual) if actual else None))
    roles = {role.name: role for role in gang.roles}

    @cache
    def has_reached(name: str, complete: bool) -> bool:
        return all(p.succeeded or (not complete and p.actual and is_ready(p.actual)) for p in pods[name])

    @cache
    def is_later_stage(name: str) -> bool:
        return any(not has_reached(*d) if d.complete else is_later_stage(d.role) for d in roles[name].after)

    verdict = _verdict(gang, pods)
    due: list[Json] = []
    done: dict[str, int] = {}
    running = True
    for role in gang.roles:
        current, places = _current(pods[role.name])
        if len(current) < places:
            done[role.name] = places - len(current)
        # Readiness can flap, and must not hold back the rest of a role that has begun.
        begun = any(pod.actual for pod in pods[role.name])
        if verdict is None and (begun or all(has_reached(*dependency) for dependency in role.after)):
            due += [pod.planned for pod in current if pod.actual is None]
        if not is_later_stage(role.name):
            running &= all(pod.actual and phase_of(pod.actual) != "Pending" for pod in current)
    return Assessment(due, running, verdict, done)


def _current(pods: list[_Pod]) -> tuple[list[_Pod], int]:
    """The pod whose turn it is in each place that is still needed, and the number of places."""
    turns: dict[str, _Pod | None] = {}
    for pod in pods:
        slot = annotations_of(pod.planned)[keys.SLOT]
        turns[slot] = turns.get(slot) or (None if pod.succeeded else pod)
    return [pod for pod in turns.values() if pod], len(turns)


def _verdict(gang: Gang, pods: _ByRole) -> Succeeded | Failed | None:
    met = [at for goal in gang.goals if (at := _met_at(goal, pods)) is not None]
    # The sort is stable, so a tie goes to the lower rank.
    faults = [(role, pod.exit) for role in gang.roles for pod in pods[role.name] if pod.exit and not pod.succeeded]
    faults.sort(key=lambda fault: fault[1].at)
    for role, exit in faults:
        # Once the goal is met, the pods that are left may well die of it.
        if exit.at > min(met, default=math.inf):
            break
        if failed := _failed(gang, role, exit):
            return failed
    if met:
        return Succeeded()
    if faults and not any(_may_be_met(goal, pods) for goal in gang.goals):
        exit = faults[0][1]
        return Failed(exit.pod, exit.code, "", Retry.COUNTED)
    return None


def _failed(gang: Gang, role: Role, exit: Exit) -> Failed | None:
    ruling = gang.dialect.rule(role, exit)
    return Failed(exit.pod, exit.code, ruling.reason, ruling.retry) if ruling else None


def _candidates(goal: Goal, pods: _ByRole) -> list[_Pod]:
    if goal.indexes is None:
        return [pod for role in goal.roles for pod in pods[role]]
    return [pods[role][i] for role in goal.roles for i in goal.indexes if i < len(pods[role])]


def _met_at(goal: Goal, pods: _ByRole) -> float | None:
    candidates = _candidates(goal, pods)
    times = sorted(pod.exit.at for pod in candidates if pod.exit and pod.succeeded)
    enough = goal.enough or len(candidates)
    return times[enough - 1] if 0 < enough <= len(times) else None


def _may_be_met(goal: Goal, pods: _ByRole) -> bool:
    candidates = _candidates(goal, pods)
    return sum(pod.exit is None or pod.succeeded for pod in candidates) >= (goal.enough or len(candidates))
