"""`import`."""

from collections.abc import Callable
from functools import partial

import click

from trainshed.cli import options
from trainshed.cli.printing import as_json, plain, warn
from trainshed.cli.render import print_manifests
from trainshed.importers import determined as determined_importer
from trainshed.importers import yunikorn as yunikorn_importer
from trainshed.importers.report import Imported, Refused

_ONE_MACHINE = click.IntRange(1, 1024)

_file = click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
_namespaces = click.option(
    "-n",
    "--namespace",
    "namespaces",
    multiple=True,
    default=["default"],
    callback=lambda ctx, param, names: tuple(dict.fromkeys(names)),
    show_default=True,
    help="A namespace from which jobs are submitted. Repeat it for more.",
)


@click.group("import")
def import_() -> None:
    """Print manifests for another scheduler's configuration. It needs no server.

    Each setting that is not carried over is named on standard error, with what to do about it.
    """


def _shares(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str | None, int]:
    parts = (value.rpartition("=") for value in values)
    shares = {pool or None: _ONE_MACHINE(count, param, ctx) for pool, _, count in parts}
    if len(shares) < len(values):
        raise click.BadParameter("is given twice for one pool; write --gpus POOL=N once for each")
    return shares


@import_.command()
@_file
@click.option(
    "--gpus",
    metavar="[POOL=]N",
    multiple=True,
    callback=_shares,
    help="On one machine, how many GPUs a fixed pool gets. By default a pool is as large as its nodes.",
)
@click.option(
    "--migrate", is_flag=True, help="Print the file in Determined's current format instead, secrets included."
)
@_namespaces
@options.document_format
def determined(file: str, gpus: dict[str | None, int], migrate: bool, namespaces: tuple[str, ...], output: str) -> None:
    """Resource pools for Determined's master.yaml, in its current format or an older one."""
    if not migrate:
        _show(_converted(file, partial(determined_importer.convert, gpus=gpus, namespaces=namespaces)), output)
        return
    if gpus or namespaces != ("default",):
        raise click.UsageError("--migrate prints Determined's own file; leave out --gpus and --namespace")
    config, notes = _converted(file, determined_importer.migrate)
    if output == "json":
        as_json(config)
    else:
        print_manifests([config], output)
    for remark in notes:
        warn(remark)


@import_.command()
@_file
@click.option("--gpus", type=options.count, help="The cluster's GPUs. By default, what fits on the nodes decides.")
@_namespaces
@options.document_format
def yunikorn(file: str, gpus: int | None, namespaces: tuple[str, ...], output: str) -> None:
    """Cohorts and queues for YuniKorn's queues.yaml, or for its ConfigMap."""
    _show(_converted(file, partial(yunikorn_importer.convert, gpus=gpus, namespaces=namespaces)), output)


def _converted[Result](file: str, convert: Callable[[bytes, str], Result]) -> Result:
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
