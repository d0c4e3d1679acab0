"""`manifests`."""

import click

from trainshed.cli import options
from trainshed.cli.render import print_manifests
from trainshed.operator import install


@click.command()
@click.option(
    "--crds/--no-crds",
    default=None,
    help="Only the CRDs; or all but them, for a cluster that has Kueue's or Kubeflow's own.",
)
@click.option("--image", default=install.DEFAULT_IMAGE, show_default=True, help="Built from the Containerfile.")
@click.option(
    "--elastic-pools", is_flag=True, help="Let the operator update and delete Nodes, as pools that grow need."
)
@click.option(
    "--owners",
    type=click.Choice(["optional", "required", "stamped", "stamped-beta"]),
    default="optional",
    show_default=True,
    help="Whether a job that names no owner is accepted, refused, or given one by a MutatingAdmissionPolicy.",
)
@options.document_format
def manifests(crds: bool | None, image: str, elastic_pools: bool, owners: str, output: str) -> None:
    """Print what to install on Kubernetes.

    \b
    Example:
      trainshed manifests --image registry.example.com/trainshed:1 | kubectl apply -f -
    """
    if image.split() != [image]:
        raise click.BadParameter(f"{image!r} is not the name of an image", param_hint="--image")
    kinds = [] if crds is False else install.definitions()
    rules = install.access(elastic_pools=elastic_pools) + install.owners(owners)
    operator = [] if crds else [install.namespace(), *rules, *install.deployment(image)]
    print_manifests(kinds + operator, output)
