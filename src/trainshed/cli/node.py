"""`node disable`, `drain` and `enable`."""

import click

from trainshed.cli import options
from trainshed.cli.client import connect

_name = click.argument("name", metavar="NODE")
_gpu = click.option("--gpu", metavar="ID", help="Only this GPU, by index or UUID.")


@click.group()
@options.cluster
def node() -> None:
    """Take a node, or one of its GPUs, out of use and put it back."""


def _order(verb: str, name: str, gpu: str | None, outcome: str) -> None:
    connect().node(verb, name, gpu)
    click.echo(f"{f'Node {name}' if gpu is None else f'GPU {gpu} of node {name}'} {outcome}")


@node.command()
@_name
@_gpu
@options.cluster
def drain(name: str, gpu: str | None) -> None:
    """Start nothing new there. Running jobs go on to their end."""
    _order("drain", name, gpu, "is draining: what runs there goes on, and nothing new starts.")


@node.command()
@_name
@_gpu
@options.cluster
def disable(name: str, gpu: str | None) -> None:
    """Start nothing new there, and stop what runs there.

    Stopped jobs get their grace period, and go back in their queues with no retry spent.
    """
    _order("disable", name, gpu, "is disabled: jobs that run there are stopped and queued again.")


@node.command()
@_name
@_gpu
@options.cluster
def enable(name: str, gpu: str | None) -> None:
    """Undo `drain` or `disable`. GPUs that were taken out one by one are put back one by one."""
    _order("enable", name, gpu, "is enabled.")
