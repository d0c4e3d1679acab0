"""The package as users get it."""

import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.shed import ROOT


def pip(*words):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, words)], check=True, capture_output=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_job_from_outside_the_checkout(unstarted, tmp_path, source):
    target = tmp_path / "venv"
    venv.create(target, symlinks=True)
    if source == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    requirement = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    pip("--python", target / "bin" / "python", "install", "--no-compile", requirement)
    script = "import trainshed.training as t, importlib.util as u; print(t.__file__, u.find_spec('torch'))"

    done = subprocess.run(
        ["trainshed", "run", "--", "python", "-c", script],
        env=unstarted.env | {"PATH": f"{target / 'bin'}:/usr/bin:/bin"},
        cwd=unstarted.folder,
        capture_output=True,
        text=True,
    )

    packages = sysconfig.get_path("purelib", vars={"base": target})
    assert done.stdout == f"{packages}/trainshed/training.py None\n", done.stderr
