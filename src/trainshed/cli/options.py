"""Options that several commands share."""

import math
from collections.abc import Callable
from typing import Any

import click

lazy from trainshed.api import duration

CLUSTER = "trainshed.cluster"
"""The key in `Context.meta` of the options that choose a cluster."""


def _remember(ctx: click.Context, param: click.Parameter, value: str | None) -> None:
    """`meta` is shared by a command and the groups above it, so an option can stand before or after its name."""
    if value == "":
        raise click.BadParameter("is empty; give a name, or leave the option out")
    if value is not None:
        ctx.meta.setdefault(CLUSTER, {})[param.name] = value


def cluster[Command: Callable[..., Any]](command: Command) -> Command:
    for flag, metavar, text in (
        ("--context", "NAME", "Use the Kubernetes cluster of this kubeconfig context."),
        ("--kubeconfig", "FILE", "Use a Kubernetes cluster. TRAINSHED_KUBECONFIG does the same."),
    ):
        command = click.option(flag, metavar=metavar, help=text, callback=_remember, expose_value=False)(command)
    return command


def seconds(ctx: click.Context, param: click.Parameter, text: str | None) -> int | None:
    """The callback of an option that takes a duration."""

    try:
        return None if text is None else math.ceil(duration.parse(text))
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


namespace = click.option("-n", "--namespace", help="The namespace. [default: the context's, or `default`]")
output = click.option(
    "-o", "--output", type=click.Choice(["text", "json"]), default="text", help="`json` is for programs."
)
document_format = click.option("-o", "--output", type=click.Choice(["yaml", "json"]), default="yaml", show_default=True)

MOST = 2**31 - 1
count = click.IntRange(0, MOST)
positive = click.IntRange(1, MOST)
