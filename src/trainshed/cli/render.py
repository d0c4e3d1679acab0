"""`render`."""

from collections.abc import Iterator
from contextlib import contextmanager

import click
import yaml

from trainshed import jobs
from trainshed.api import documents
from trainshed.api.errors import ApiError, Cause, Invalid
from trainshed.api.kinds import BY_NAME, CLUSTER_TRAINING_RUNTIME, JOB_KINDS, TRAINING_RUNTIME
from trainshed.api.manifests import Manifest
from trainshed.api.objects import Json, name_of, namespace_of, with_metadata
from trainshed.cli import options
from trainshed.cli.manifests import files, located, read
from trainshed.cli.printing import as_json, plain, warn


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def print_manifests(objects: list[Json], output: str) -> None:
    if output == "json":
        as_json({"apiVersion": "v1", "kind": "List", "items": objects})
    else:
        click.echo(yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, allow_unicode=True), nl=False)


@click.command()
@files
@click.argument("more", metavar="[PATH]...", nargs=-1)
@options.namespace
@options.document_format
def render(paths: tuple[str, ...], more: tuple[str, ...], namespace: str | None, output: str) -> None:
    """Print the pods that jobs would get on Kubernetes. It needs no server.

    A job's runtime is one in the same files, or a built-in one.
    """
    checked = [(manifest, _checked(manifest, namespace or "default")) for manifest in read(paths + more)]
    everything = (*jobs.builtin_runtimes(), *(document for _, document in checked))
    known = {(obj["kind"], namespace_of(obj), name_of(obj)): obj for obj in everything}
    pods = []
    for manifest, job in checked:
        if BY_NAME[job["kind"]] in JOB_KINDS:
            with _blaming(manifest):
                gang = jobs.describe(job, _runtime_of(job, known))
                pods += jobs.pods(gang, jobs.Launch(0, {role.name: role.count for role in gang.roles}, None))
            for remark in gang.notes:
                warn(remark)
    if not pods:
        warn("there is no job in these manifests")
    print_manifests(pods, output)


def _checked(manifest: Manifest, namespace: str) -> Json:
    with _blaming(manifest):
        kind = documents.kind_of(manifest.document)
        document, _ = documents.prepare(kind, manifest.document)
        if kind in (TRAINING_RUNTIME, CLUSTER_TRAINING_RUNTIME):
            jobs.check_runtime(document)
    metadata = document["metadata"]
    name = metadata.get("name") or metadata.get("generateName", "") + "xxxxx"
    return with_metadata(
        document, name=name, namespace=(metadata.get("namespace") or namespace) if kind.namespaced else ""
    )


def _runtime_of(job: Json, known: dict[tuple[str, str, str], Json]) -> Json | None:
    if (key := jobs.runtime_key(job)) is None:
        return None
    kind, name = key
    if runtime := known.get((kind.name, namespace_of(job) if kind.namespaced else "", name)):
        return runtime
    message = f'there is no {kind.name} "{name}" in these manifests; add its file with another -f'
    raise Invalid(job["kind"], name_of(job), [Cause("spec.runtimeRef.name", message)])


@contextmanager
def _blaming(manifest: Manifest) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise click.ClickException(plain("\n".join(located(manifest, error.status())).strip())) from error
