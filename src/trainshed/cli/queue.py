"""`queue create`, `set` and `delete`."""

import click

from trainshed.cli import options
from trainshed.cli.client import connect
from trainshed.cli.printing import counted

_gpus = click.option("--gpus", type=options.count, required=True, help="How many GPUs the team is guaranteed.")


@click.group()
@options.cluster
def queue() -> None:
    """Guarantee teams their share of the GPUs.

    A queue lends the GPUs that it is not using, and takes them back by preemption when it needs them.
    """


@queue.command()
@click.argument("name")
@_gpus
@options.namespace
@options.cluster
def create(name: str, gpus: int, namespace: str | None) -> None:
    """Make a team's queue."""
    connect(namespace).queue("create", name, gpus)
    click.echo(f"Queue {name} is guaranteed {counted(gpus, 'GPU')}. Use it with `trainshed run --queue {name}`.")


@queue.command("set")
@click.argument("name")
@_gpus
@options.cluster
def change(name: str, gpus: int) -> None:
    """Change a queue's guarantee. Running jobs go on."""
    connect().queue("set", name, gpus)
    click.echo(f"Queue {name} is guaranteed {counted(gpus, 'GPU')}.")


@queue.command()
@click.argument("name")
@options.cluster
def delete(name: str) -> None:
    """Remove a queue that has no jobs waiting or running."""
    connect().queue("delete", name)
    click.echo(f"Queue {name} is deleted.")
