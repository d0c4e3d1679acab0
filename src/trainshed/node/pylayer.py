"""A pod's own Python: an empty virtual environment that also sees every package of the one on the job's PATH.

pip installs into it, and leaves alone whatever lies outside. It is a handful of small files, written without
running `venv`; the underlying Python is asked about itself once.
"""

import asyncio
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainshed.accounts import Account
from trainshed.node import interpreter
from trainshed.node.errands import errand
from trainshed.node.plan import Entry, File, Link, Programs

_AT_START = """
import os, site, sys

for folder in {sites!r}:
    site.addsitedir(folder)

# MPI ranks that share a pod all run pip at once. They take turns, but a build that pip starts must not wait for it.
if getattr(sys, "orig_argv", [])[1:3] == ["-m", "pip"] and "TRAINSHED_IN_PIP" not in os.environ:
    import fcntl

    os.environ["TRAINSHED_IN_PIP"] = "1"
    fcntl.flock(os.open(__file__, os.O_RDWR), fcntl.LOCK_EX)
"""


@dataclass(frozen=True)
class Python:
    program: str
    """The real file, outside any virtual environment."""
    folder: str
    """Where it is started from, which tells one virtual environment from another."""
    version: str
    packages: str
    """Where an environment keeps its packages, from its top."""
    sites: list[str]
    existing_sites: list[str]
    """Python complains of any other that a .pth file names."""
    scripts: dict[str, list[str]]
    """By folder, the scripts that it runs."""


class Pythons:
    """The pods of a gang start together, and share one answer."""

    def __init__(self) -> None:
        self._asking: dict[object, asyncio.Task[Any]] = {}

    async def on_path(self, account: Account | None, environment: dict[str, str]) -> Python | None:
        """Raises CannotStart."""
        key = account and account.uid, interpreter.settings(environment)
        if key not in self._asking:
            self._asking[key] = asyncio.create_task(errand(account, interpreter.survey, environment))
            self._asking[key].add_done_callback(lambda _: self._asking.pop(key))
        fields = await self._asking[key]
        return Python(**fields) if fields else None


def layer(python: Python, top: Path, path: str) -> tuple[dict[Path, Entry], dict[str, str]]:
    """The files of an environment at `top`, and the variables that make a container use it."""
    programs, packages = top / "bin", top / python.packages
    own = shlex.quote(str(programs / "python"))
    # The folders are also listed by name, so that pip can keep them out of an isolated build.
    paths = "\n".join([*python.existing_sites, "import _trainshed_layer\n"])
    entries: dict[Path, Entry] = {
        top / "pyvenv.cfg": _text(f"home = {os.path.dirname(python.program)}\ninclude-system-site-packages = false\n"),
        packages / "_trainshed_layer.pth": _text(paths),
        packages / "_trainshed_layer.py": _text(_AT_START.format(sites=python.sites)),
        top / "lib64": Link(Path("lib")),
    }
    # A script such as torchrun names the underlying Python in its first line, and would start its workers with that.
    scripts: dict[str, bytes] = {}
    for folder, names in reversed(python.scripts.items()):
        runner = f'#!/bin/sh\nexec {own} {shlex.quote(folder)}/"${{0##*/}}" "$@"\n'
        scripts |= dict.fromkeys(names, os.fsencode(runner))
    for suffix in ("", "3", python.version):
        scripts[f"pip{suffix}"] = os.fsencode(f'#!/bin/sh\nexec {own} -m pip "$@"\n')
        scripts.pop(f"python{suffix}", None)
        entries[programs / f"python{suffix}"] = Link(Path(python.program))
    entries[programs] = Programs(scripts)
    return entries, {"PATH": f"{programs}:{path}", "VIRTUAL_ENV": str(top), "PIP_USER": "false"}


def _text(text: str) -> File:
    return File(os.fsencode(text), 0o644)
