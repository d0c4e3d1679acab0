"""Tables, JSON and notes. Results go to standard output, and everything said about them to standard error."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO
lazy import csv

import click

_STATE_COLORS = {"Running": "green", "Starting": "cyan", "Stopping": "yellow", "Held": "yellow", "Failed": "red"}


def as_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def as_csv(headings: Sequence[str], rows: Iterable[Sequence[object]], file: TextIO) -> None:

    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(headings)
    writer.writerows([_inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


def _inert(text: str) -> str:
    """Text that a spreadsheet shows and does not evaluate."""
    return f"'{plain(text)}" if text.lstrip().startswith(("=", "+", "-", "@")) else plain(text)


def note(message: str) -> None:
    click.secho(plain(message), err=True, dim=True)


def warn(message: str) -> None:
    click.secho(f"Warning: {plain(message)}", err=True, fg="yellow")


def plain(text: str) -> str:
    """Text that a terminal shows and does not obey."""
    return text if text.isprintable() else "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Columns with nothing in them are left out. On a terminal, the last one is cut to fit."""
    cells = [["" if cell is None else plain(str(cell)).replace("\n", " ") for cell in row] for row in rows]
    shown = [i for i in range(len(headings)) if any(row[i] for row in cells)]
    widths = {i: max(len(row[i]) for row in (headings, *cells)) for i in shown}
    room = os.get_terminal_size().columns - sum(widths[i] + 2 for i in shown[:-1]) if sys.stdout.isatty() else 0

    def line(row: Sequence[str]) -> str:
        last = row[shown[-1]]
        if room > 10 and len(last) > room:
            last = last[: room - 1] + "…"
        padded = (_colored(headings[i], row[i]) + " " * (widths[i] - len(row[i])) for i in shown[:-1])
        return "  ".join((*padded, last)).rstrip()

    click.echo("\n".join((click.style(line(headings), bold=True), *map(line, cells))))


def _colored(heading: str, cell: str) -> str:
    color = _STATE_COLORS.get(cell) if heading == "STATE" else None
    return click.style(cell, fg=color) if color else cell


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
