"""A pod's own Python: an empty virtual environment that also sees every package of the one on the job's PATH.

pip installs into it, and leaves alone whatever lies outside. It is a handful of small files, written without
running `venv`; the underlying Python is asked about itself once.
"""

import asyncio
import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from trainshed.node.environment import CannotStart
from trainshed.node.plan import Entry, File, Link

_QUESTION = """
import importlib.util, json, os, site, sys, sysconfig
sites = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
scripts = [os.path.join(site.getuserbase(), "bin")] * bool(site.ENABLE_USER_SITE) + [sysconfig.get_path("scripts")]
bundled = os.path.join(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
if not importlib.util.find_spec("pip") and os.path.isdir(bundled):
    sites += [os.path.join(bundled, name) for name in os.listdir(bundled) if name.startswith("pip-")]
print("\\n" + json.dumps({
    "program": os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
    "folder": os.path.realpath(os.path.dirname(sys.executable)),
    "version": "%d.%d" % sys.version_info[:2],
    "packages": sysconfig.get_path("purelib", "posix_prefix", {"base": "."}),
    "sites": sites,
    "scripts": scripts,
}))
"""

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
# Installers write the first form where Python's path is too long for a first line, or has a space in it.
_INTERPRETER = re.compile(rb"""#!/bin/sh\n'{3}exec' (.+) "\$0"|#!([^\s\0]+)""")
_PATIENCE = 60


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
    scripts: list[str]


class Pythons:
    def __init__(self) -> None:
        self._asked: dict[tuple[object, ...], asyncio.Task[Python | None]] = {}

    async def on_path(self, environment: dict[str, str]) -> Python | None:
        """Raises CannotStart."""
        folders = filter(os.path.isabs, os.get_exec_path(environment))
        candidates = (os.path.join(folder, name) for folder in folders for name in ("python3", "python"))
        program = next(filter(shutil.which, candidates), None)
        if program is None:
            return None
        settings = {(name, value) for name, value in environment.items() if name.startswith(("PYTHON", "HOME"))}
        key = (program, os.lstat(program).st_mtime_ns, os.stat(program).st_ino, frozenset(settings))
        if key not in self._asked:
            self._asked[key] = asyncio.create_task(asyncio.to_thread(_ask, program, environment))
        python = None
        try:
            python = await self._asked[key]
        finally:
            # A script, such as one of pyenv's shims, may pick another Python next time.
            if python is None or _head(program).startswith(b"#!"):
                self._asked.pop(key, None)
        return python


def layer(python: Python, top: Path, path: str) -> tuple[dict[Path, Entry], dict[str, str]]:
    """The files of an environment at `top`, and the variables that make a container use it."""
    programs, packages = top / "bin", top / python.packages
    own = shlex.quote(str(programs / "python"))
    # The folders are also listed by name, so that pip can keep them out of an isolated build.
    paths = "\n".join([*python.sites, "import _trainshed_layer\n"])
    entries: dict[Path, Entry] = {
        top / "pyvenv.cfg": _text(f"home = {os.path.dirname(python.program)}\ninclude-system-site-packages = false\n"),
        packages / "_trainshed_layer.pth": _text(paths),
        packages / "_trainshed_layer.py": _text(_AT_START.format(sites=python.sites)),
        top / "lib64": Link(Path("lib")),
    }
    # A script such as torchrun names the underlying Python in its first line, and would start its workers with that.
    for number, folder in reversed(list(enumerate(python.scripts))):
        runner = top / f"run-{number}"
        entries[runner] = _text(f'#!/bin/sh\nexec {own} {shlex.quote(folder)}/"${{0##*/}}" "$@"\n', 0o755)
        if os.path.isdir(folder):
            names = _python_scripts(folder, os.stat(folder).st_mtime_ns, python.program, python.folder)
            entries |= dict.fromkeys((programs / name for name in names), Link(runner))
    for suffix in ("", "3", python.version):
        entries[programs / f"python{suffix}"] = Link(Path(python.program))
        entries[programs / f"pip{suffix}"] = _text(f'#!/bin/sh\nexec {own} -m pip "$@"\n', 0o755)
    return entries, {"PATH": f"{programs}:{path}", "VIRTUAL_ENV": str(top), "PIP_USER": "false"}


def _ask(program: str, environment: dict[str, str]) -> Python | None:
    """None if it does not run. It then installs nothing either, and a job that is not Python's must still start."""
    command = [program, "-c", _QUESTION]
    try:
        answer = subprocess.run(command, env=environment, input=b"", capture_output=True, timeout=_PATIENCE, check=True)
        return Python(**json.loads(answer.stdout.rstrip().rpartition(b"\n")[2]))
    except subprocess.TimeoutExpired as error:
        raise CannotStart(f"{program}, the first Python on the job's PATH, took over {_PATIENCE}s to start") from error
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None


@lru_cache(maxsize=64)
def _python_scripts(folder: str, modified: int, program: str, home: str) -> list[str]:
    """The scripts in a folder that this Python runs. `modified` only keeps the cache current."""

    def is_ours(name: str) -> bool:
        found = _INTERPRETER.match(_head(os.path.join(folder, name)))
        if found is None:
            return False
        named = os.fsdecode(found[1] or found[2]).strip("\"'")
        return os.path.realpath(os.path.dirname(named)) == home and os.path.realpath(named) == program

    return list(filter(is_ours, os.listdir(folder)))


def _head(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(1024)
    except OSError:
        return b""


def _text(text: str, mode: int = 0o644) -> File:
    return File(os.fsencode(text), mode)
