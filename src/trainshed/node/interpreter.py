"""Finds the first Python on a job's PATH, and asks it about itself. This is an errand, done as the job's user."""

import json
import os
import re
import shutil
import subprocess
from functools import lru_cache
from typing import Any

from trainshed.node.plan import CannotStart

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
    "existing_sites": list(filter(os.path.exists, sites)),
    "scripts": scripts,
}))
"""

# Installers write the first form where Python's path is too long for a first line, or has a space in it.
_INTERPRETER = re.compile(rb"""#!/bin/sh\n'{3}exec' (.+) "\$0"|#!([^\s\0]+)""")
_PATIENCE = 60

_answers: dict[tuple[object, ...], dict[str, Any]] = {}


def settings(environment: dict[str, str]) -> frozenset[tuple[str, str]]:
    """The variables that decide which Python that is, and what it sees."""
    return frozenset(entry for entry in environment.items() if entry[0].startswith(("PATH", "PYTHON", "HOME")))


def survey(environment: dict[str, str]) -> dict[str, Any] | None:
    """The fields of a `pylayer.Python`, or None if there is none. Raises CannotStart."""
    folders = filter(os.path.isabs, os.get_exec_path(environment))
    candidates = (os.path.join(folder, name) for folder in folders for name in ("python3", "python"))
    program = next(filter(shutil.which, candidates), None)
    if program is None:
        return None
    key = (program, os.lstat(program).st_mtime_ns, os.stat(program).st_ino, settings(environment))
    python = _answers.get(key) or _ask(program, environment)
    if python is None:
        return None
    # A script, such as one of pyenv's shims, may pick another Python next time.
    if not _head(program).startswith(b"#!"):
        _answers[key] = python
    scripts = {
        folder: _python_scripts(folder, os.stat(folder).st_mtime_ns, python["program"], python["folder"])
        for folder in filter(os.path.isdir, python["scripts"])
    }
    return python | {"scripts": scripts}


def _ask(program: str, environment: dict[str, str]) -> dict[str, Any] | None:
    """None if it does not run. It then installs nothing either, and a job that is not Python's must still start."""
    command = [program, "-c", _QUESTION]
    try:
        answer = subprocess.run(command, env=environment, input=b"", capture_output=True, timeout=_PATIENCE, check=True)
        return dict(json.loads(answer.stdout.rstrip().rpartition(b"\n")[2]))
    except subprocess.TimeoutExpired as error:
        raise CannotStart(f"{program}, the first Python on the job's PATH, took over {_PATIENCE}s to start") from error
    except OSError, ValueError, subprocess.CalledProcessError:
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
