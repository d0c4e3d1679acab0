"""`simulate`."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

import click
import msgspec

from trainshed.api import keys
from trainshed.cli import options
from trainshed.cli.manifests import files, read
from trainshed.cli.printing import as_csv, as_json, counted, plain, table, warn
from trainshed.simulator import gangs, measures, report, traces
from trainshed.simulator.measures import Summary
from trainshed.simulator.replay import Habits, Result, replay
from trainshed.simulator.site import Policy, Site, SiteError
from trainshed.simulator.traces import Job

_LONG = 5000
"""A trace of this many jobs takes long enough to show progress."""
_REASONS_SHOWN = 8
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command()
@click.argument("trace")
@files
@click.option(
    "--policy",
    "policies",
    type=click.Choice([policy.value for policy in Policy]),
    multiple=True,
    default=[Policy.DEFAULT.value],
    help="`default` is the server's, `kueue` Kueue's, and `static` lends nothing. Repeat it to compare.",
)
@click.option("--checkpoint-every", callback=options.seconds, metavar="T", help="Jobs save after each T of work.")
@click.option(
    "--restart-cost",
    callback=options.seconds,
    metavar="T",
    default="60s",
    show_default=True,
    help="Of a preempted job.",
)
@click.option(
    "--boot-time", callback=options.seconds, metavar="T", default="5m", show_default=True, help="Of a pool's machine."
)
@click.option("--attempts", type=_OUTPUT, metavar="CSV", help="Write every attempt of every job to this file.")
@click.option("--report", "page", type=_OUTPUT, metavar="HTML", help="Write a page of plots to this file.")
@options.output
def simulate(
    trace: str,
    paths: tuple[str, ...],
    policies: tuple[str, ...],
    checkpoint_every: int | None,
    restart_cost: int,
    boot_time: int,
    attempts: Path | None,
    page: Path | None,
    output: str,
) -> None:
    """Replay a trace of jobs on the queues and Nodes of some manifests. It needs no server.

    TRACE is a CSV file with submit_time, duration, gpus and queue, as `trainshed jobs -o csv` writes; the output
    of Slurm's `sacct -P`; or the Philly or Helios trace. It may be gzipped.
    """
    if checkpoint_every == 0:
        raise click.BadParameter(
            "must be at least 1s; leave it out for jobs that never save", param_hint="--checkpoint-every"
        )
    site, jobs = _load(trace, paths)
    if slow := [fleet.spec.pool for fleet in site.fleets if fleet.spec.startup_timeout <= boot_time]:
        raise click.UsageError(f"no machine of pool {slow[0]} would boot within its startupTimeout; lower --boot-time")
    named = [Path(path).resolve() for path in (trace, *paths)]
    for path in filter(None, (attempts, page)):
        if path.resolve() in named:
            raise click.UsageError(f"{path} is named twice, and would be overwritten; write to another file")
        named.append(path.resolve())
    gc.freeze()  # The trace stays to the end, so no collection need look at it again.
    habits = Habits(checkpoint_every, restart_cost, boot_time)
    with ExitStack() as stack:
        # Opened first, so that a mistyped folder does not cost a whole replay.
        attempts_file, page_file = (path and stack.enter_context(_created(path)) for path in (attempts, page))
        results = [_replay(jobs, site, Policy(policy), habits) for policy in dict.fromkeys(policies)]
        summaries = [measures.summary(result) for result in results]
        if attempts_file:
            _write_attempts(results, attempts_file)
        if page_file:
            page_file.write(report.page(Path(trace).name, habits, results, summaries))
    for summary in summaries:
        _warn_of_misfits(summary)
    if output == "json":
        as_json(msgspec.to_builtins(summaries if len(summaries) > 1 else summaries[0]))
    else:
        table(["", *(summary.policy.upper() for summary in summaries)], report.rows(summaries))


def _load(trace: str, paths: tuple[str, ...]) -> tuple[Site, list[Job]]:
    try:
        site = Site(read(paths))
        jobs, notes = traces.read(trace, site.namespaces, site.priorities)
    except (SiteError, traces.TraceError) as error:
        raise click.ClickException(plain(str(error))) from error
    unrationed = {resource for job in jobs for resource in gangs.requests(job)} - site.resources - {keys.GPU}
    notes += [
        f"no ClusterQueue covers {name}, so the jobs' requests for it are left out" for name in sorted(unrationed)
    ]
    for note in (*site.notes, *notes):
        warn(note)
    return site, jobs


@contextmanager
def _created(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("w", encoding="utf-8", newline="") as file:
            yield file
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from error


def _replay(jobs: Sequence[Job], site: Site, policy: Policy, habits: Habits) -> Result:
    if len(jobs) < _LONG:
        return replay(jobs, site, policy, habits)
    on_terminal = sys.stderr.isatty()
    step = len(jobs) // (100 if on_terminal else 10)

    def progress(submitted: int) -> None:
        if submitted % step == 0:
            line = f"{policy}: {submitted:,} of {len(jobs):,} jobs submitted"
            click.echo(f"\r{line}" if on_terminal else line, nl=not on_terminal, err=True)

    result = replay(jobs, site, policy, habits, progress)
    click.echo("\r\x1b[K" if on_terminal else "", nl=False, err=True)
    return result


def _write_attempts(results: Sequence[Result], file: TextIO) -> None:
    if len(results) == 1:
        as_csv(measures.ATTEMPT_COLUMNS, measures.attempts(results[0]), file)
    else:
        rows = ((*row, result.policy) for result in results for row in measures.attempts(result))
        as_csv((*measures.ATTEMPT_COLUMNS, "policy"), rows, file)


def _warn_of_misfits(summary: Summary) -> None:
    for group in summary.never_run[:_REASONS_SHOWN]:
        jobs = f"{counted(group.jobs, 'job')} can never run (first: {group.examples[0]})"
        warn(f"{summary.policy}: {jobs}. {group.reason}")
    if rest := summary.never_run[_REASONS_SHOWN:]:
        warn(f"{summary.policy}: {sum(group.jobs for group in rest)} more can never run; -o json has every reason")
    if summary.jobs_timed_out:
        warn(f"{summary.policy}: {counted(summary.jobs_timed_out, 'job')} ended at the time limit, with work left")
