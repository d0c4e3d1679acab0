"""`queue create`, `set` and `delete`."""

import grp
import pwd
from collections.abc import Callable
from typing import Any

import click

from trainshed.api import keys
from trainshed.cli import options
from trainshed.cli.client import Json, connect
from trainshed.cli.printing import counted, warn

_GPUS = "How many GPUs the team is guaranteed."


def _grant_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for flag, text in (
        ("--priorities", "Priorities above normal that its users may use, such as high."),
        ("--groups", "The Unix groups that may use it."),
        ("--users", "The users who may use it, or '*'. With no users or groups, everyone may."),
    ):
        command = click.option(flag, metavar="A,B", help=text)(command)
    return command


def _grants(users: str | None, groups: str | None, priorities: str | None) -> Json:
    for noun, names, look_up in (("user", users, pwd.getpwnam), ("group", groups, grp.getgrnam)):
        for name in sorted({name.strip() for name in (names or "").split(",")} - {"", "*"}):
            try:
                look_up(name)
            except KeyError:
                warn(f'this machine has no {noun} "{name}"')
    given = {keys.USERS: users, keys.GROUPS: groups, keys.PRIORITIES: priorities}
    return {key: names for key, names in given.items() if names is not None}


@click.group()
@options.cluster
def queue() -> None:
    """Guarantee teams their share of the GPUs.

    A queue lends the GPUs that it is not using, and takes them back by preemption when it needs them.
    """


@queue.command()
@click.argument("name")
@click.option("--gpus", type=options.count, required=True, help=_GPUS)
@_grant_options
@options.namespace
@options.cluster
def create(name: str, gpus: int, namespace: str | None, **who: str | None) -> None:
    """Make a team's queue."""
    connect(namespace).queue("create", name, gpus, _grants(**who))
    click.echo(f"Queue {name} is guaranteed {counted(gpus, 'GPU')}. Use it with `trainshed run --queue {name}`.")


@queue.command("set")
@click.argument("name")
@click.option("--gpus", type=options.count, help=_GPUS)
@_grant_options
@options.cluster
def change(name: str, gpus: int | None, **who: str | None) -> None:
    """Change a queue's guarantee, or who may use it. Jobs that are in it go on."""
    if not (grants := _grants(**who)) and gpus is None:
        raise click.UsageError("nothing to change; give --gpus, --users, --groups or --priorities")
    connect().queue("set", name, gpus, grants)
    click.echo(f"Queue {name} is changed." if gpus is None else f"Queue {name} is guaranteed {counted(gpus, 'GPU')}.")


@queue.command()
@click.argument("name")
@options.cluster
def delete(name: str) -> None:
    """Remove a queue that has no jobs waiting or running."""
    connect().queue("delete", name)
    click.echo(f"Queue {name} is deleted.")
