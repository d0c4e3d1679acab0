"""`queue create`, `set` and `delete`."""

import click

from trainshed.cli import options
from trainshed.cli.client import Client, segment
from trainshed.cli.printing import counted

_gpus = click.option("--gpus", type=options.count, required=True, help="How many GPUs the team is guaranteed.")


@click.group()
def queue() -> None:
    """Guarantee teams their share of the GPUs.

    A queue lends the GPUs that it is not using, and takes them back by preemption when it needs them.
    """


@queue.command()
@click.argument("name")
@_gpus
@options.namespace
def create(name: str, gpus: int, namespace: str) -> None:
    """Make a team's queue."""
    Client().post(f"/queues/{segment(name)}/create", {"gpus": gpus, "namespace": namespace})
    click.echo(f"Queue {name} is guaranteed {counted(gpus, 'GPU')}. Use it with `trainshed run --queue {name}`.")


@queue.command("set")
@click.argument("name")
@_gpus
def change(name: str, gpus: int) -> None:
    """Change a queue's guarantee. Running jobs go on."""
    Client().post(f"/queues/{segment(name)}/set", {"gpus": gpus})
    click.echo(f"Queue {name} is guaranteed {counted(gpus, 'GPU')}.")


@queue.command()
@click.argument("name")
def delete(name: str) -> None:
    """Remove a queue that has no jobs waiting or running."""
    Client().post(f"/queues/{segment(name)}/delete")
    click.echo(f"Queue {name} is deleted.")
