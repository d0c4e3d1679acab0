"""`install-service`: the system server, under systemd."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import click

from trainshed import home
from trainshed.cli.printing import warn
from trainshed.cli.serve import read_configuration, server_options
from trainshed.node.cgroups import LEAF

UNIT = Path("/etc/systemd/system/trainshed.service")
COMMAND = Path("/usr/local/bin/trainshed")

_TEMPLATE = """\
[Unit]
Description=Trainshed, which shares this machine's GPUs
After=network.target remote-fs.target nss-user-lookup.target nvidia-persistenced.service

[Service]
ExecStart={command}
Environment={folder}
Restart=on-failure
RestartSec=2
# Jobs outlive the server, and one job that runs out of memory ends nothing else.
KillMode=process
OOMPolicy=continue
# Every job is a process of this unit, and has these limits.
TasksMax=infinity
LimitMEMLOCK=infinity
Delegate=cpu memory
{subgroup}

[Install]
WantedBy=multi-user.target
"""
_SUBGROUPS_SINCE = 254
_WITHOUT_SUBGROUP = (
    "# This systemd starts the server in the unit's own cgroup, which the kernel refuses while jobs have limits.\n"
    "ExecStopPost=-/bin/sh -c 'echo -memory -cpu > /sys/fs/cgroup/system.slice/%n/cgroup.subtree_control'"
)
_ELSEWHERE = (
    "Install it where root alone can write and everyone can read:\n"
    "  sudo python3.15 -m venv /opt/trainshed\n"
    "  sudo /opt/trainshed/bin/pip install .    # in Trainshed's source folder\n"
    "  sudo /opt/trainshed/bin/trainshed install-service"
)


@click.command("install-service")
@server_options
@click.option("--print", "only_print", is_flag=True, help="Show the unit, and change nothing.")
def install_service(only_print: bool, **settings: Any) -> None:
    """Serve every user of this machine, from now on and at each boot.

    Run it as root, and again to change the options. Running jobs go on.
    """
    if config := settings["config"]:
        read_configuration(config)
        settings["config"] = os.path.abspath(config)
    folder, fault = home.locate(system=True), _fault_in_code(settings["config"])
    if only_print:
        click.echo(_unit(folder, settings), nl=False)
        if fault:
            warn(f"this installation would be refused, because {fault}")
        return
    if os.geteuid():
        raise click.ClickException("only root can install the service; run this with sudo")
    if fault:
        raise click.ClickException(f"root cannot serve others with this installation, because {fault}. {_ELSEWHERE}")
    if not os.path.isdir("/run/systemd/system"):
        raise click.ClickException("this machine does not run systemd; start `trainshed serve --system` another way")
    home.prepare_system(folder)
    try:
        UNIT.write_text(_unit(folder, settings))
        UNIT.chmod(0o644)
        _link_command()
    except OSError as error:
        raise click.ClickException(f"cannot write {error.filename}: {error.strerror}") from error
    for order in (["daemon-reload"], ["enable", UNIT.name], ["restart", UNIT.name]):
        if subprocess.run(["systemctl", *order]).returncode:
            raise click.ClickException(f"`systemctl {' '.join(order)}` failed; see `journalctl -u {UNIT.stem}`")
    click.echo(f"The service is enabled and starting, with state in {folder}. `journalctl -u trainshed` has its log.")
    if folder != home.SYSTEM_HOME:
        click.echo(f"Users reach it by setting TRAINSHED_HOME={folder}.")


def _unit(folder: str, settings: dict[str, Any]) -> str:
    command = [sys.executable, "-I", "-m", "trainshed", "serve", "--system"]
    for name, value in settings.items():
        if value is not None:
            command += [f"--{name.replace('_', '-')}", f"{value}s" if name == "keep" else str(value)]
    return _TEMPLATE.format(
        command=" ".join(_quoted(word).replace("$", "$$") for word in command),
        folder=_quoted(f"TRAINSHED_HOME={folder}"),
        subgroup=f"DelegateSubgroup={LEAF}" if _systemd_version() >= _SUBGROUPS_SINCE else _WITHOUT_SUBGROUP,
    )


def _quoted(word: str) -> str:
    if re.fullmatch(r"[\w./=-]+", word, re.ASCII):
        return word
    escaped = re.sub(r'["\\\x00-\x1f]', lambda found: f"\\x{ord(found[0]):02x}", word)
    return f'"{escaped.replace("%", "%%")}"'


def _systemd_version() -> int:
    if not shutil.which("systemctl"):
        return _SUBGROUPS_SINCE
    found = re.search(r"\d+", subprocess.run(["systemctl", "--version"], capture_output=True, text=True).stdout)
    return int(found[0]) if found else _SUBGROUPS_SINCE


def _fault_in_code(config: str | None) -> str | None:
    """Root runs this code, so no user may be able to replace it. Users run it too, so all must be able to read it."""
    trees = {sysconfig.get_path("stdlib"), os.path.dirname(home.__file__), *site.getsitepackages()}
    environment = os.path.join(sys.prefix, "pyvenv.cfg")
    for top in filter(os.path.exists, (sys.executable, environment, *sorted(trees), *filter(None, [config]))):
        if fault := home.fault_on_the_way(top):
            return fault
        for folder, folders, files in os.walk(top):
            for path in (os.path.join(folder, name) for name in (*folders, *files)):
                if fault := home.fault_on_the_way(path) if os.path.islink(path) else home.fault_in(path):
                    return fault
    return None


def _link_command() -> None:
    """Put `trainshed` on everyone's PATH."""
    installed = Path(sysconfig.get_path("scripts"), COMMAND.name)
    if COMMAND.resolve() == installed.resolve():
        return
    if os.path.lexists(COMMAND):
        warn(f"{COMMAND} is another installation, and is left as it is; users should run {installed}")
    else:
        COMMAND.symlink_to(installed)
