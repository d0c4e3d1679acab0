"""Setting a shared machine up, and finding its server."""

import shlex
import shutil
import subprocess
import sys

import pytest

from tests.shed import ROOT
from tests.users.box import need, shared

PLACES = ("/var/lib", "/usr/local/bin", "/etc/systemd/system", "/run")


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A machine with nothing installed, and no TRAINSHED_HOME."""
    with shared(tmp_path_factory.mktemp("bare"), *PLACES) as box:
        for shed in (box.root, box.ada, box.bob):
            shed.env = {name: value for name, value in shed.env.items() if name != "TRAINSHED_HOME"}
        box.shell("root", f"chmod 755 {' '.join(PLACES)}").check_returncode()
        yield box


def test_users_find_the_system_server_and_never_start_another(bare):
    assert "only root" in bare.ada("serve", "--system", code=1).stderr
    bare.root.serve("--system", "--gpus", 1)

    assert bare.ada.json("nodes")[0]["gpus"] == 1
    assert "shared server" in bare.ada("serve", code=1).stderr
    bare.root("stop")
    for shed in (bare.ada, bare.root):
        assert "/var/lib/trainshed, is not running" in shed("jobs", code=1).stderr
    assert not (bare.ada.folder.parent / ".local").exists()


def test_a_server_without_the_flag_serves_its_owner_alone(bare):
    private = {"TRAINSHED_HOME": str(bare.root.home)}
    bare.root("jobs", env=private)

    assert bare.root.home.stat().st_mode & 0o777 == 0o700
    assert "belongs to another user" in bare.bob("jobs", env=private, code=1).stderr


def test_systemd_accepts_the_unit(bare, tmp_path):
    need(shutil.which("systemd-analyze"), "systemd-analyze")
    odd = {"TRAINSHED_HOME": '/srv/100% "shed"'}
    unit = bare.ada("install-service", "--print", "--keep", "7d", "--admin-group", "operators", env=odd).stdout
    (tmp_path / "trainshed.service").write_text(unit)

    checked = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / "trainshed.service"], capture_output=True, text=True
    )

    assert (checked.returncode, "trainshed.service" in checked.stderr) == (0, False), checked.stderr
    assert "serve --system --keep 604800s --admin-group operators\n" in unit
    assert "KillMode=process\n" in unit


def test_the_service_is_installed_only_from_code_that_is_roots_alone(bare):
    """systemctl is a stand-in that notes what it is told."""
    top = bare.top
    shutil.copytree(ROOT / "src", top / "code", ignore=shutil.ignore_patterns("__pycache__"))
    (top / "systemctl").write_text(f'#!/bin/sh\necho "$@" >> {top}/told\n')
    (top / "systemctl").chmod(0o755)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", top / "venv"], check=True)
    libraries = ":".join(path for path in sys.path if path.endswith("site-packages"))
    install = (
        f"mkdir -p /run/systemd/system; PATH={top}:$PATH PYTHONDONTWRITEBYTECODE=1 "
        f"PYTHONPATH={top}/code:{shlex.quote(libraries)} {top}/venv/bin/python -m trainshed install-service"
    )
    module = top / "code" / "trainshed" / "training.py"

    for mode, complaint in ((0o666, "other users can write to"), (0o600, "other users cannot read")):
        module.chmod(mode)
        assert f"{complaint} {module}" in bare.shell("root", install).stderr
    module.chmod(0o644)
    (module.parent / "__pycache__").mkdir(mode=0o700)
    done = bare.shell("root", f"{install} && cat /etc/systemd/system/trainshed.service && ls /usr/local/bin")

    assert f"ExecStart={top}/venv/bin/python -I -m trainshed serve --system\n" in done.stdout, done.stderr
    assert done.stdout.endswith("\ntrainshed\n")
    assert (top / "told").read_text().endswith("daemon-reload\nenable trainshed.service\nrestart trainshed.service\n")
