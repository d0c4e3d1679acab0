"""Options that several commands share."""

import click

namespace = click.option("-n", "--namespace", default="default", show_default=True, help="The namespace.")
output = click.option(
    "-o", "--output", type=click.Choice(["text", "json"]), default="text", help="`json` is for programs."
)
document_format = click.option("-o", "--output", type=click.Choice(["yaml", "json"]), default="yaml", show_default=True)

MOST = 2**31 - 1
count = click.IntRange(0, MOST)
positive = click.IntRange(1, MOST)
