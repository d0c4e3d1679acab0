"""`dashboard`, `usage`, `backup` and `completion`."""

import os
import sys
import time
from datetime import datetime
from pathlib import Path
lazy import html
lazy import tempfile

import click
from click.shell_completion import get_completion_class

from trainshed import home
from trainshed.api import duration
from trainshed.cli import options
from trainshed.cli.client import connect
from trainshed.cli.printing import as_csv, as_json, note, table
lazy from trainshed.cluster import database

_USAGE_FIELDS = ("queue", "user", "gpu_hours")


@click.command()
@click.option("--url", is_flag=True, help="Only print the sign-in link.")
@options.cluster
def dashboard(url: bool) -> None:
    """Open the dashboard, or print its sign-in link.

    The link signs its holder in as you, for the next ten minutes.
    """
    client = connect()
    link = client.sign_in_link()
    click.echo(link)
    if not url and client.is_local and {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        _open(link)
    elif not url and client.is_local:
        port = link.split("/")[2].rpartition(":")[2]
        note(f"From another computer, forward the port first: ssh -L {port}:127.0.0.1:{port} THIS-MACHINE")


def _open(link: str) -> None:
    """Through a private file, because every user can read a browser's arguments."""

    with tempfile.NamedTemporaryFile("w", prefix="trainshed-sign-in-", suffix=".html", dir=Path.home()) as page:
        page.write(f'<meta http-equiv="refresh" content="0;url={html.escape(link)}">')
        page.flush()
        click.launch(Path(page.name).as_uri())
        time.sleep(5)  # For the browser to read it.


def _moment(ctx: click.Context, param: click.Parameter, text: str | None) -> float:
    if text is None:
        return time.time()
    try:
        return datetime.fromisoformat(text).timestamp() if "-" in text else time.time() - duration.parse(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither a date, like 2027-01-31, nor a time ago, like 7d") from None


@click.command()
@click.option(
    "--since", default="30d", show_default=True, callback=_moment, help="A local date or time, or a time ago."
)
@click.option("--until", callback=_moment, help="The same. A date means the start of that day. [default: now]")
@click.option("-o", "--output", type=click.Choice(["text", "csv", "json"]), default="text")
@options.cluster
def usage(since: float, until: float, output: str) -> None:
    """Report GPU-hours by queue and user."""
    if since >= until:
        raise click.UsageError("--since must be earlier than --until")
    rows = connect().usage(since, until)
    if output == "json":
        as_json(rows)
    elif output == "csv":
        as_csv(_USAGE_FIELDS, [[row[field] for field in _USAGE_FIELDS] for row in rows], sys.stdout)
    elif rows:
        rows = [*rows, {"queue": "total", "user": "", "gpu_hours": sum(row["gpu_hours"] for row in rows)}]
        table(("QUEUE", "USER", "GPU-HOURS"), [(row["queue"], row["user"], f"{row['gpu_hours']:.2f}") for row in rows])
    else:
        note("No GPU was used in that period.")


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
def backup(file: Path) -> None:
    """Copy the store to FILE, while the server runs or not.

    It holds every job, queue and token. It does not hold logs or checkpoints.
    """

    try:
        database.back_up(Path(home.locate(), "store.db"), file)
    except database.UnusableStore as error:
        raise click.ClickException(str(error)) from error
    except OSError as error:
        raise click.ClickException(f"{error.filename}: {error.strerror}") from error
    click.echo(f"The store is copied to {file}.")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print a script that completes commands, options and job names.

    \b
    In ~/.bashrc:
      eval "$(trainshed completion bash)"
    """
    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(ctx.find_root().command, {}, "trainshed", "_TRAINSHED_COMPLETE").source())
