"""Results for people: the rows of the table, and one page of plots that loads nothing and runs nothing."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape
from itertools import accumulate

from trainshed.api import duration
from trainshed.simulator import measures
from trainshed.simulator.measures import LARGE, Figures, Summary
from trainshed.simulator.plots import Axis, Series, linear, plot
from trainshed.simulator.replay import Habits, Result, Story

Span = tuple[int, int, int]
"""From when, until when, and how many GPUs."""

_STEPS = 240
_WAIT_TICKS = {0: "0", 60: "1m", 600: "10m", 3600: "1h", 6 * 3600: "6h", 86400: "1d", 604800: "7d", 30 * 86400: "30d"}
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 74rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.5rem; margin-bottom: 0 } h2 { font-size: 1.15rem; margin-top: 2rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .8rem; text-align: right; border-bottom: 1px solid #8884 }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(28rem, 100%), 1fr)); gap: 1.2rem 2rem }
figure { margin: 0 } figcaption { font-weight: 600 } svg text { font-size: 12px; fill: currentColor }
.grid { stroke: #8884 } .line { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round }
.default { color: #0b7bd0 } .kueue { color: #e06c00 } .static { color: #009e73 }
.capacity { color: #888; stroke-dasharray: 4 4 } .key { margin-right: 1.2rem; font-weight: 600 }
"""


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f} s"


_ROWS: dict[str, Callable[[Figures], str]] = {
    "Jobs finished": lambda s: f"{s.jobs_finished:,}",
    "Jobs that can never run": lambda s: f"{s.jobs_never_run:,}",
    "Mean wait to first start": lambda s: _seconds(s.mean_wait_s),
    f"p95 wait, {LARGE} GPUs or more": lambda s: _seconds(s.large_job_p95_wait_s),
    "Mean completion time": lambda s: _seconds(s.mean_completion_s),
    "Preemptions": lambda s: f"{s.preemptions:,}",
    "Lost GPU-hours": lambda s: f"{s.lost_gpu_hours:,.1f}",
}


def rows(summaries: Sequence[Summary]) -> list[list[str]]:
    figures = [[label, *map(cell, summaries)] for label, cell in _ROWS.items()]
    return [*figures, ["Utilization", *(f"{summary.utilization:.1%}" for summary in summaries)]]


def page(trace: str, habits: Habits, results: Sequence[Result], summaries: Sequence[Summary]) -> str:
    every = habits.checkpoint_every
    saving = f"save after every {duration.render(every)} of work" if every else "never save"
    by_queue = (
        [queue, summary.policy, *(cell(summary.queues[queue]) for cell in _ROWS.values())]
        for queue in summaries[0].queues
        for summary in summaries
    )
    never = [[group.reason, summary.policy, str(group.jobs)] for summary in summaries for group in summary.never_run]
    key = "".join(f'<span class="key {result.policy}">&#9473; {result.policy}</span>' for result in results)
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Replay of {escape(trace)}</title><style>{_STYLE}</style>
<h1>Replay of {escape(trace)}</h1>
<p>{summaries[0].jobs:,} jobs, which {saving}. A restart costs {duration.render(habits.restart_cost)}.</p>
{_table(["", *(summary.policy for summary in summaries)], rows(summaries))}
<h2>Plots</h2><p>{key}<span class="key capacity">&#9477; capacity</span></p>
<main>{"".join((*_over_time(results), *_waits(results)))}</main>
<h2>By queue</h2>{_table(["Queue", "Policy", *_ROWS], by_queue)}
{"<h2>Jobs that can never run</h2>" + _table(["Why", "Policy", "Jobs"], never) if never else ""}
</html>
"""


def _table(headings: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{row('th', headings)}{''.join(row('td', cells) for cells in body)}</table>"


def _over_time(results: Sequence[Result]) -> Iterator[str]:
    origin = results[0].capacity[0][0]
    length = max(1, max(map(measures.end_of, results)) - origin)
    unit, name = (86400, "days") if length > 3 * 86400 else (3600, "hours") if length > 3 * 3600 else (60, "minutes")
    x = linear(f"{name} from the first submission", length / unit)
    step = length / _STEPS

    def series(style: str, values: Sequence[float]) -> Series:
        return Series(style, [(index * step / unit, value) for index, value in enumerate([*values, values[-1]])])

    def figure(title: str, label: str, lines: list[Series]) -> str:
        return plot(title, x, linear(label, max(value for line in lines for _, value in line.points)), lines)

    def level(spans: Iterable[Span]) -> list[float]:
        return _levels(spans, origin, step)

    offered = [series("capacity", level(measures.offered(result))) for result in results]
    yield figure("GPUs in use", "GPUs", offered + [series(r.policy, level(_running(r))) for r in results])
    yield figure("GPUs waited for", "GPUs", [series(r.policy, level(_waiting(r))) for r in results])
    lost = [series(r.policy, list(accumulate(gpus * step / 3600 for gpus in level(_lost(r))))) for r in results]
    yield figure("Lost work and restarts, summed", "GPU-hours", lost)


def _levels(spans: Iterable[Span], origin: int, step: float) -> list[float]:
    """The mean number of GPUs in each step."""
    whole, part = [0] * (_STEPS + 1), [0.0] * (_STEPS + 1)
    for since, until, gpus in spans:
        for time, change in ((since, gpus), (until, -gpus)):
            index, fraction = divmod((time - origin) / step, 1)
            whole[int(index)] += change
            part[int(index)] -= change * fraction
    return [max(0, a + b) for a, b in zip(accumulate(whole), part[:_STEPS], strict=False)]


def _running(result: Result) -> Iterator[Span]:
    return ((a.start, a.end, story.job.gpus) for story in result.stories for a in story.attempts)


def _waiting(result: Result) -> Iterator[Span]:
    for story in result.stories:
        since = story.job.submit
        for attempt in story.attempts:
            yield since, attempt.start, story.job.gpus
            since = attempt.end


def _lost(result: Result) -> Iterator[Span]:
    return ((a.end - a.lost, a.end, story.job.gpus) for story in result.stories for a in story.attempts if a.lost)


def _waits(results: Sequence[Result]) -> Iterator[str]:
    sizes: dict[str, Callable[[Story], bool]] = {
        "up to 1 GPU": lambda story: story.job.gpus <= 1,
        f"2 to {LARGE - 1} GPUs": lambda story: 1 < story.job.gpus < LARGE,
        f"{LARGE} GPUs or more": lambda story: story.job.gpus >= LARGE,
    }
    for size, has_size in sizes.items():
        waits = {
            result.policy: sorted(measures.time_not_running(s) for s in result.stories if not s.never and has_size(s))
            for result in results
        }
        if not any(waits.values()):
            continue
        longest = max(60, *(ordered[-1] for ordered in waits.values() if ordered))
        end = min((tick for tick in _WAIT_TICKS if tick >= longest), default=longest)
        ticks = [(_stretched(tick), _WAIT_TICKS.get(tick, "")) for tick in sorted({*_WAIT_TICKS, end}) if tick <= end]
        lines = [Series(policy, _distribution(ordered)) for policy, ordered in waits.items() if ordered]
        yield plot(f"Waits of jobs of {size}", Axis("time not running", ticks), linear("% of jobs", 100), lines)


def _distribution(ordered: Sequence[int]) -> list[tuple[float, float]]:
    return [(0, 0), *((_stretched(measures.percentile(ordered, percent)), percent) for percent in range(1, 101))]


def _stretched(wait: int) -> float:
    """A logarithmic scale that has room for 0."""
    return math.log1p(wait / 20)
