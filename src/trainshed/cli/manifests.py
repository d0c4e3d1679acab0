"""`apply` and `delete`."""

from collections.abc import Callable
from functools import partial

import click

from trainshed.api import manifests
from trainshed.api.manifests import Manifest, ManifestError
from trainshed.cli import options
from trainshed.cli.client import Json, Refusal, connect
from trainshed.cli.printing import as_json, plain, warn

files = click.option(
    "-f", "--filename", "paths", multiple=True, metavar="PATH", help="A file, a folder, or - for standard input."
)


def read(paths: tuple[str, ...]) -> list[Manifest]:
    if not paths:
        raise click.UsageError("name the manifests with -f PATH")
    try:
        found = [manifest for path in paths for manifest in manifests.read(path)]
    except ManifestError as error:
        raise click.ClickException(plain(str(error))) from error
    if not found:
        raise click.ClickException(f"there is no manifest in {', '.join(paths)}")
    return found


@click.command()
@files
@click.option("--dry-run", is_flag=True, help="Check everything, and store nothing.")
@options.namespace
@options.cluster
@options.output
def apply(paths: tuple[str, ...], dry_run: bool, namespace: str | None, output: str) -> None:
    """Create or update what manifests describe: all of it, or none."""
    found = read(paths)
    send = partial(connect(namespace).apply, dry_run=dry_run, create_only=False, in_folder=False)
    _show(_send(send, found), output, " (dry run)" if dry_run else "")


@click.command()
@click.argument("jobs", metavar="[JOB]...", nargs=-1)
@files
@options.namespace
@options.cluster
@options.output
def delete(jobs: tuple[str, ...], paths: tuple[str, ...], namespace: str | None, output: str) -> None:
    """Delete jobs with their logs, or what manifests describe. Checkpoints stay."""
    if not jobs and not paths:
        raise click.UsageError("name a job, or a manifest with -f")
    found = read(paths) if paths else []
    client = connect(namespace)
    for name in jobs:
        job = client.job(name)
        document = {"apiVersion": job["api_version"], "kind": job["kind"], "metadata": {"name": job["name"]}}
        found.append(Manifest(document, name))
    _show(_send(client.delete, found), output, "")


def _send(send: Callable[[list[Json]], list[Json]], found: list[Manifest]) -> list[Json]:
    try:
        return send([manifest.document for manifest in found])
    except Refusal as refusal:
        if "faults" not in refusal.status:
            raise
        lines = [line for fault in refusal.status["faults"] for line in located(found[fault["document"]], fault)]
        raise click.ClickException(plain("\n".join(["nothing was changed, because:", *lines]))) from refusal


def located(manifest: Manifest, status: Json) -> list[str]:
    """A refusal as lines that each name the file, the object, the field and the fix."""
    details = status.get("details", {})
    if "causes" not in details:
        return [f"  {manifest.source}: {status['message']}"]
    what = " ".join(filter(None, (details["kind"], details["name"])))
    return [
        f"  {manifest.source}: " + ": ".join(filter(None, (what, c["field"], c["message"]))) for c in details["causes"]
    ]


def _show(results: list[Json], output: str, suffix: str) -> None:
    for warning in dict.fromkeys(warning for result in results for warning in result["warnings"]):
        warn(warning)
    if output == "json":
        as_json(results)
    else:
        click.echo("\n".join(f"{r['kind'].lower()}/{r['name']} {r['action']}{suffix}" for r in results))
