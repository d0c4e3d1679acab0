"""`import`."""

from collections.abc import Callable
from typing import TypeVar

import click

from trainshed.cli import options
from trainshed.cli.printing import plain, warn
from trainshed.cli.render import print_manifests
from trainshed.importers import yunikorn as yunikorn_importer
from trainshed.importers.report import Imported, Refused

_Result = TypeVar("_Result")

_file = click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
_namespaces = click.option(
    "-n",
    "--namespace",
    "namespaces",
    multiple=True,
    default=["default"],
    show_default=True,
    help="A namespace from which jobs are submitted. Repeat it for more.",
)


@click.group("import")
def import_() -> None:
    """Print manifests for another scheduler's configuration. It needs no server.

    Each setting that is not carried over is named on standard error, with what to do about it.
    """


@import_.command()
@_file
@click.option("--gpus", type=options.count, help="The cluster's GPUs. By default, what fits on the nodes decides.")
@_namespaces
@options.document_format
def yunikorn(file: str, gpus: int | None, namespaces: tuple[str, ...], output: str) -> None:
    """Cohorts and queues for YuniKorn's queues.yaml, or for its ConfigMap."""
    _show(_converted(file, lambda data, source: yunikorn_importer.convert(data, source, gpus, namespaces)), output)


def _converted(file: str, convert: Callable[[bytes, str], _Result]) -> _Result:
    with click.open_file(file, "rb") as stream:
        data = stream.read()
    try:
        return convert(data, "standard input" if file == "-" else file)
    except Refused as refusal:
        raise click.ClickException(plain(str(refusal))) from refusal


def _show(imported: Imported, output: str) -> None:
    print_manifests(imported.objects, output)
    for remark in imported.notes:
        warn(remark)
