"""Staying with a job until it ends, and saying what becomes of it."""

import sys
from collections.abc import Iterator
from typing import NoReturn

import click

from trainshed.api import duration
from trainshed.cli.client import Client, Json, Refusal
from trainshed.cli.output import Output, last_lines
from trainshed.cli.printing import counted, note, plain

FINAL_STATES = ("Succeeded", "Failed", "Cancelled")
INTERRUPTED = 130
_EXIT_CODES = {"Succeeded": 0, "TimedOut": 124, "Cancelled": 143}


def versions(client: Client, name: str) -> Iterator[Json]:
    """The job as it is now, and again after each change, up to its end."""
    job = client.job(name)
    yield job
    while job["state"] not in FINAL_STATES:
        try:
            later = client.job(f"{job['kind']}/{job['name']}", after=job["version"])
        except Refusal as refusal:
            if refusal.status["code"] != 404:
                raise
            later = None
        if later is None or later["uid"] != job["uid"]:
            raise click.ClickException(f"job {job['name']} was deleted")
        yield (job := later)


def attach(client: Client, name: str, output: Output | None) -> Json:
    """Returns the job once it has ended. Ctrl-C leaves it running."""
    story = Story(client, output)
    try:
        for job in versions(client, name):
            story.tell(job)
    except KeyboardInterrupt:
        name = name.rpartition("/")[2]
        click.echo(
            f"\nDetached; job {name} goes on.\n"
            f"  Follow it:  trainshed logs -f{client.flags} {name}\n"
            f"  Cancel it:  trainshed cancel{client.flags} {name}",
            err=True,
        )
        sys.exit(INTERRUPTED)
    return job


def replay(client: Client, job: Json, output: Output) -> None:
    """Print the job's output so far."""
    Story(client, output).tell_attempts(job)


class Story:
    def __init__(self, client: Client, output: Output | None) -> None:
        self._client, self._output = client, output
        self._told = 0
        """Attempts whose end has been told."""
        self._said: set[tuple[str, int]] = set()

    def tell(self, job: Json) -> None:
        self.tell_attempts(job)
        number = len(job["attempts"])
        if job["state"] == "Held":
            self._once("held", number, f"{job['name']} is on hold; `trainshed release {job['name']}` queues it again.")
        elif job["state"] == "Queued" and job["message"] and ("waits", number) not in self._said:
            explanation = self._client.why(f"{job['kind']}/{job['name']}")
            if explanation := explanation["explanation"]:
                self._once("waits", number, f"{job['name']} is waiting. {explanation['summary']}")

    def tell_attempts(self, job: Json) -> None:
        for attempt in job["attempts"][self._told :]:
            number = attempt["number"]
            if number or ("waits", 0) in self._said:
                self._once("starts", number, f"--- attempt {number} starts")
            if self._output:
                self._output.add(job, attempt)
            if not attempt["ended"]:
                return
            if self._output:
                if not self._output.has_shown(attempt):
                    note(f"--- attempt {number} has no pods left, and so no logs")
                self._output.drain()
                if not self._output.ends_a_line and sys.stdout.isatty():
                    click.echo()
            if number < len(job["attempts"]) - 1 or not job["finished"]:
                note(f"--- attempt {number} ended ({attempt['outcome']}): {attempt['message']}")
            self._told += 1

    def _once(self, topic: str, number: int, message: str) -> None:
        if (topic, number) not in self._said:
            self._said.add((topic, number))
            note(message)


def summary(client: Client, job: Json) -> str:
    """How a job ended. A failed one names the rank that failed first, with its last lines."""
    text = f"{job['name']} {job['state'].lower()}" if job["state"] != "Cancelled" else f"{job['name']} was cancelled"
    if job["started"]:
        text += f" after running for {duration.brief(job['run_time_s'])}"
    if job["preemptions"]:
        text += f", with {counted(job['preemptions'], 'preemption')}"
    if job["state"] != "Failed":
        return text + "."
    text += f": {job['message']}." if job["message"] else "."
    if job["attempts"] and (lines := last_lines(client, job["attempts"][-1])):
        text += " Its last lines:" + "".join(f"\n  | {line.expandtabs()}" for line in lines)
    return plain(click.unstyle(text))


def conclude(client: Client, job: Json) -> NoReturn:
    click.secho(summary(client, job), err=True, dim=job["state"] == "Succeeded")
    sys.exit(exit_code(job))


def exit_code(job: Json) -> int:
    return int(_EXIT_CODES.get(job["outcome"] or job["state"], job["exit_code"] or 1))
