"""`serve`, `stop` and `kubeconfig`."""

import base64
import errno
import grp
import os
import select
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn
lazy import asyncio
lazy from pathlib import Path

import click
lazy import yaml

from trainshed import home
from trainshed.cli import options
from trainshed.cli.client import ALREADY_SERVING, NO_ROOM, EmbeddedClient, Json
from trainshed.cli.printing import as_json, warn
lazy from trainshed import logs
lazy from trainshed.api import configuration
lazy from trainshed.api.errors import ApiError, StorageFailed
lazy from trainshed.cli.manifests import located, read
lazy from trainshed.cluster.database import UnusableStore
lazy from trainshed.node.libc import pidfd_open
lazy from trainshed.server import embedded
lazy from trainshed.server.settings import RETENTION, Settings

MOST_DECLARED_GPUS = 4096


def _group(ctx: click.Context, param: click.Parameter, name: str | None) -> str | None:
    try:
        return None if name is None else grp.getgrnam(name).gr_name
    except KeyError:
        raise click.BadParameter(f'this machine has no group "{name}"; make it with `groupadd`') from None


def server_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Those that `install-service` passes on to `serve`."""
    declare, keep = "Declare this many, instead of detecting.", "How long finished jobs and their logs stay"
    for option in (
        click.option(
            "--admin-group", callback=_group, metavar="NAME", help="Its members are administrators, as root is."
        ),
        click.option("--keep", callback=options.seconds, metavar="T", help=f"{keep}; 0 is for ever. [default: 30d]"),
        click.option("--config", metavar="FILE", help="A Kueue Configuration, for fair sharing."),
        click.option("--port", type=click.IntRange(0, 65535), help="On 127.0.0.1. By default, any free one."),
        click.option("--cpus", type=click.IntRange(1, 1_000_000), help=declare),
        click.option("--gpus", type=click.IntRange(0, MOST_DECLARED_GPUS), help=declare),
    ):
        command = option(command)
    return command


@click.command()
@server_options
@click.option("--system", is_flag=True, help="As root: serve every user of this machine, and run jobs as them.")
@click.option("--as-before", is_flag=True, hidden=True, help="Use the last settings, as client commands do.")
def serve(
    gpus: int | None,
    cpus: int | None,
    port: int | None,
    config: str | None,
    keep: int | None,
    admin_group: str | None,
    system: bool,
    as_before: bool,
) -> None:
    """Run the server in the foreground.

    Other commands start a private one by themselves, with the settings that it last had.
    """
    if admin_group and not system:
        raise click.UsageError("--admin-group goes with --system; any other server serves its owner alone")
    configuration = read_configuration(config) if config else None
    folder = _prepared_folder(system)
    try:
        home.lock(folder)
    except home.AlreadyServing as error:
        if not as_before:
            click.echo(f"Error: {error}", err=True)
        sys.exit(ALREADY_SERVING)

    logs.to_standard_error()
    settings = Settings.load(Path(folder))
    if not as_before:
        retention = RETENTION if keep is None else keep
        settings = Settings(gpus, cpus, port or 0, configuration, settings.last_port, system, admin_group, retention)
    try:
        asyncio.run(embedded.serve(Path(folder), settings, lambda facts: click.echo(f"Trainshed is ready: {facts}")))
    except StorageFailed as error:
        _exit_for_room(str(error))
    except (UnusableStore, OSError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            _exit_for_room(home.unwritable(folder, error.strerror))
        raise click.ClickException(str(error)) from error


def _exit_for_room(message: str) -> NoReturn:
    """The log may be on the full disk. Then the exit code is all that we can say, and a last flush would change it."""
    with suppress(OSError):
        click.echo(f"Error: {message}", err=True)
    os._exit(NO_ROOM)


def _prepared_folder(system: bool) -> str:
    folder = home.locate(system=system)
    if system and os.geteuid():
        raise click.ClickException("only root can run jobs as other users; use sudo, or leave out --system")
    if system:
        home.prepare_system(folder)
    elif home.is_system(folder):
        fix = "add --system, or for a private server set TRAINSHED_HOME to a folder of your own"
        raise click.ClickException(f"{folder} is the folder of this machine's shared server; {fix}")
    else:
        home.prepare(folder)
    return folder


def read_configuration(path: str) -> Json:

    manifest, *others = read((path,))
    if others:
        raise click.ClickException(f"{path} must hold one Configuration, and holds {len(others) + 1} documents")
    try:
        for warning in configuration.load(manifest.document)[1]:
            warn(warning)
    except ApiError as error:
        raise click.ClickException("\n".join(located(manifest, error.status())).strip()) from error
    return manifest.document


@click.command()
def stop() -> None:
    """End the server. Running jobs go on, and the next server adopts them."""
    client = EmbeddedClient()
    if not client.is_serving():
        click.echo("No server is running.")
        return
    pid = client.post("/stop")["pid"]
    with suppress(ProcessLookupError):
        select.select([pidfd_open(pid)], [], [], 60)
    click.echo("The server has stopped. Any running jobs go on.")


@click.command()
@click.option("--revoke", is_flag=True, help="End your token, and whatever is connected with it.")
@click.option("--user", metavar="NAME", help="With --revoke, for administrators: whose token.")
@options.document_format
def kubeconfig(revoke: bool, user: str | None, output: str) -> None:
    """Print a kubeconfig, for kubectl and the Kubeflow SDK.

    It holds your token. Jobs sent with it get the PATH that you have now.
    """
    if revoke:
        done = EmbeddedClient().post("/revoke", {"user": user})
        said = f"The token of {done['user']} is revoked." if done["revoked"] else f"{done['user']} has no token."
        as_json(done) if output == "json" else click.echo(said)
        return
    if user:
        raise click.UsageError("--user goes with --revoke; each user prints their own kubeconfig")

    config = EmbeddedClient().post("/kubeconfig", {"path": base64.b64encode(os.environb.get(b"PATH", b"")).decode()})
    as_json(config) if output == "json" else click.echo(yaml.safe_dump(config, sort_keys=False), nl=False)
