"""`checkpoints` and `checkpoints delete`."""

import click

from trainshed.cli import options
from trainshed.cli.client import EmbeddedClient
from trainshed.cli.printing import as_json, note, plain, table


@click.group(invoke_without_command=True)
@options.output
@click.pass_context
def checkpoints(ctx: click.Context, output: str) -> None:
    """List your jobs' checkpoint folders. One that holds anything stays until you delete it."""
    if ctx.invoked_subcommand:
        return
    rows = EmbeddedClient().get("/checkpoints")
    if output == "json":
        as_json(rows)
    elif rows:
        table(
            ["NAME", "IN USE", "PATH"], [[row["name"], "yes" if row["in_use"] else None, row["path"]] for row in rows]
        )
    else:
        note("You have no checkpoint folders.")


@checkpoints.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def delete(names: tuple[str, ...]) -> None:
    """Remove checkpoint folders of yours, with all that is in them."""
    client = EmbeddedClient()
    for name in names:
        client.post("/checkpoints/delete", {"name": name})
        click.echo(f"{plain(name)} deleted")
