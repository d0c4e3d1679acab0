"""`operator`."""

from pathlib import Path
from urllib.parse import urlsplit
lazy import asyncio

import click

from trainshed.cli.client import Json
from trainshed.cli.serve import read_configuration
lazy from trainshed import logs
lazy from trainshed.api import configuration
lazy from trainshed.api.errors import ApiError
lazy from trainshed.cluster.kubernetes import credentials
lazy from trainshed.operator import process


@click.command()
@click.option("--kubeconfig", metavar="FILE", help="The cluster to run against.")
@click.option("--context", metavar="NAME", help="Which of the kubeconfig's contexts.")
@click.option("--in-cluster", is_flag=True, help="Run against the cluster that this pod is in.")
@click.option("--config", metavar="FILE", help="A Kueue Configuration, for fair sharing and the time to start in.")
@click.option("--checkpoint-claim", metavar="NAME", help="A claim of this name in each job's namespace.")
@click.option("--checkpoint-host-path", metavar="DIR", help="A folder that all nodes share, as over NFS.")
@click.option("--report-url", metavar="URL", help="Where pods reach this process. In a pod, its Service by default.")
@click.option(
    "--pool-programs",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    metavar="DIR",
    help="The programs that a pool's `command` provisioner may run. Without it, none is run.",
)
def operator(
    kubeconfig: str | None,
    context: str | None,
    in_cluster: bool,
    config: str | None,
    checkpoint_claim: str | None,
    checkpoint_host_path: str | None,
    report_url: str | None,
    pool_programs: Path | None,
) -> None:
    """Run the scheduler against Kubernetes, in the foreground.

    It needs the CRDs from `trainshed manifests --crds`. Jobs get a checkpoint folder if it is given a claim or a
    host path to keep those in.
    """
    if in_cluster == bool(kubeconfig or context):
        raise click.UsageError("name one cluster: give --kubeconfig FILE, --context NAME or, in a pod, --in-cluster")
    checkpoints = _checkpoints(checkpoint_claim, checkpoint_host_path)
    report_url = report_url and _origin(report_url)
    document = read_configuration(config) if config else None

    logs.to_standard_error()
    settings = configuration.load(document)[0] if document else configuration.Configuration()
    report_url = report_url or (process.SERVICE_URL if in_cluster else None)
    options = process.Options(settings, in_cluster, checkpoints, report_url, pool_programs)
    try:
        access = credentials.in_cluster() if in_cluster else credentials.load(kubeconfig, context)
        asyncio.run(process.operate(access, options, lambda facts: click.echo(f"Trainshed is ready: {facts}")))
    except (credentials.CredentialsError, process.CannotOperate, ApiError) as error:
        raise click.ClickException(str(error)) from error


def _checkpoints(claim: str | None, host_path: str | None) -> Json | None:
    if claim and host_path:
        raise click.UsageError("give --checkpoint-claim or --checkpoint-host-path, not both")
    if host_path and not host_path.startswith("/"):
        raise click.BadParameter("must be an absolute path on the nodes", param_hint="--checkpoint-host-path")
    if host_path:
        # A node on which the shared folder is not mounted must not be given an empty one in its place.
        return {"hostPath": {"path": host_path, "type": "Directory"}}
    return {"persistentVolumeClaim": {"claimName": claim}} if claim else None


def _origin(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.hostname and parts.port != 0 and url.isascii() and url.rstrip("/") == f"https://{parts.netloc}":
            return url.rstrip("/")
    except ValueError:
        pass
    raise click.BadParameter("must be like https://HOST:PORT, with no path", param_hint="--report-url")
