"""The commands. Each module is imported only when one of its commands runs, since start-up is most of their time."""

import atexit
import gc
import importlib
import keyword
import sys

gc.set_threshold(50_000)  # Imports and documents make many objects, and hardly any garbage.

# Most of what these two import is for help pages and mail, and goes unused.
sys.set_lazy_imports("all")
for _slow in ("click", "http.client"):
    importlib.import_module(_slow)
sys.set_lazy_imports("normal")

import click  # noqa: E402

from trainshed.cli import options  # noqa: E402
from trainshed.home import HomeError  # noqa: E402

_MODULES = {
    "run": ("run",),
    "listings": ("jobs", "queues", "pools", "nodes", "runtimes"),
    "job": ("logs", "wait", "why", "cancel", "hold", "release", "move"),
    "queue": ("queue",),
    "node": ("node",),
    "manifests": ("apply", "delete"),
    "render": ("render",),
    "simulate": ("simulate",),
    "checkpoints": ("checkpoints",),
    "service": ("install-service",),
    "serve": ("serve", "stop", "kubeconfig"),
    "operations": ("dashboard", "usage", "backup", "completion"),
    "install": ("manifests",),
    "imports": ("import",),
    "operator": ("operator",),
}
_WITHOUT_CLUSTER = (
    "render",
    "simulate",
    "import",
    "serve",
    "stop",
    "kubeconfig",
    "manifests",
    "checkpoints",
    "install-service",
    "backup",
    "completion",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in _MODULES.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module, names in _MODULES.items():
            if cmd_name in names:
                function = f"{cmd_name}_" if keyword.iskeyword(cmd_name) else cmd_name.replace("-", "_")
                command: click.Command = getattr(importlib.import_module(f"{__name__}.{module}"), function)
                return command
        return None

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except HomeError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="trainshed")
@options.cluster
@click.pass_context
def trainshed(ctx: click.Context) -> None:
    """Share GPUs between teams that train models.

    \b
    Start with:
      trainshed run --nodes 2 --gpus 1 -- torchrun train.py
    """
    if chosen := ctx.meta.get(options.CLUSTER):
        if ctx.invoked_subcommand in _WITHOUT_CLUSTER:
            raise click.UsageError(f"`{ctx.invoked_subcommand}` talks to no cluster; leave out --{next(iter(chosen))}")
        ctx.default_map = {"operator": chosen}


def main() -> None:
    atexit.register(gc.freeze)  # Or Python's exit would search every imported module for garbage.
    trainshed(prog_name="trainshed")
