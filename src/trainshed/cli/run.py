"""`run`: a command line, as a TrainJob."""

import os
import re
import sys
import time
from typing import Any

import click

from trainshed.api import keys, quantity
from trainshed.cli import options
from trainshed.cli.attach import attach, conclude
from trainshed.cli.client import RETRY_INTERVAL, Client, Disconnected, EmbeddedClient, Json, Refusal, connect
from trainshed.cli.output import Output
from trainshed.cli.printing import as_json, counted, note, plain, warn
lazy from trainshed.cli.terminal import interact

_OPTION_OF_FIELD = {
    "metadata.name": "--name",
    f"metadata.labels[{keys.QUEUE_NAME}]": "--queue",
    f"metadata.labels[{keys.POOL}]": "--pool",
    f"metadata.labels[{keys.GROUP}]": "--group",
    f"metadata.labels[{keys.PRIORITY_CLASS}]": "--priority",
    f"metadata.annotations[{keys.WEIGHT}]": "--weight",
    "spec.runtimeRef": "--runtime",
    "spec.trainer.numNodes": "--nodes",
    "spec.trainer.env": "--env",
    "spec.trainer.command": "COMMAND",
}


def _time_limit(ctx: click.Context, param: click.Parameter, text: str | None) -> int | None:
    if (seconds := options.seconds(ctx, param, text)) == 0:
        raise click.BadParameter("must be at least 1s; leave it out for no limit")
    return seconds


def _amount(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    resource = "cpu" if param.name == "cpus" else "memory"
    try:
        amount = quantity.parse(text, resource)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error
    if resource == "memory" and amount < 1 << 20:
        raise click.BadParameter(f"{text} is {counted(amount, 'byte')}; give a unit, as in 512Mi or 16Gi")
    return text


def _variables(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if bad := [pair for pair in pairs if "=" not in pair[1:]]:
        raise click.BadParameter(f"{bad[0]!r} is not NAME=VALUE")
    variables = {name: value for name, _, value in (pair.partition("=") for pair in pairs)}
    if "CUDA_VISIBLE_DEVICES" in variables:
        raise click.BadParameter("CUDA_VISIBLE_DEVICES is the scheduler's to set; ask for GPUs with --gpus")
    return variables


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--name", help="The job's name. By default, the script's name and a random ending.")
@click.option("--queue", help="The team's queue. By default `default`, which only borrows.")
@click.option("--pool", help="The resource pool. See `trainshed pools`.")
@click.option("--group", metavar="NAME", help="Jobs of one group have one share of a pool between them.")
@click.option("--weight", metavar="W", help="The group's weight in a fair-share pool. [default: 1]")
@click.option("--max-slots", type=options.positive, metavar="N", help="The most GPUs that the group may hold there.")
@click.option("--nodes", type=options.positive, metavar="N", help="Run N copies as one gang. [default: 1]")
@click.option("--gpus", type=options.count, metavar="N", help="GPUs per node. Without this the job sees none.")
@click.option("--cpus", callback=_amount, metavar="N", help="CPUs per node, such as 4 or 0.5.")
@click.option("--memory", callback=_amount, metavar="SIZE", help="Memory per node, such as 16Gi.")
@click.option("--priority", metavar="NAME", help="low, normal (the default), high, or a class of your own.")
@click.option("--runtime", default="torch-distributed", show_default=True, help="See `trainshed runtimes`.")
@click.option("--image", help="The container image, on Kubernetes.")
@click.option("--env", multiple=True, callback=_variables, metavar="NAME=VALUE", help="Set a variable. Repeatable.")
@click.option("--time", "time_limit", callback=_time_limit, metavar="T", help="A limit on running time, such as 2h.")
@click.option(
    "--grace", callback=options.seconds, metavar="T", help="Time to save and exit when stopped. [default: 30s]"
)
@click.option("--retries", type=options.count, default=0, metavar="N", help="Restarts after a failure. [default: 0]")
@click.option("--dry-run", is_flag=True, help="Say whether it would start now, where, and whom it would preempt.")
@click.option("-d", "--detach", is_flag=True, help="Print the job's name and return.")
@click.option("-it", "-ti", "interactive", is_flag=True, help="Give the job this terminal, as for a shell.")
@options.namespace
@options.cluster
@options.output
@click.argument("command", nargs=-1, required=True)
def run(dry_run: bool, detach: bool, interactive: bool, namespace: str | None, output: str, **job: Any) -> None:
    """Run a command as a job, in this folder and environment, or on Kubernetes in an image.

    It streams the job's output and exits with its code. Ctrl-C only detaches.
    With -it, Ctrl-C goes to the job, and the job ends with the terminal.

    \b
    Example:
      trainshed run --queue vision --nodes 2 --gpus 2 -- torchrun train.py
    """
    _check_command(job["command"], job["env"])
    client = connect(namespace)
    if interactive:
        _check_interactive(client, job, detach)
        job["env"] |= {keys.TERMINAL: "true"}
    result = _submit(client, _train_job(**job), dry_run)
    for warning in result["warnings"]:
        warn(warning)
    if not client.is_local:
        image = job["image"] or "its runtime's image (--image names another)"
        note(f"The job runs in {image}. Your folder and environment are not sent; set variables with --env.")
    if job["gpus"] is None and (gpus := result["cluster_gpus"]):
        note(f"This job asks for no GPU, so it will see none of the {gpus} here. Add --gpus N to get some.")
    if dry_run:
        as_json(result["preview"]) if output == "json" else click.echo(plain("\n".join(result["preview"]["lines"])))
    elif detach:
        as_json(result) if output == "json" else click.echo(result["name"])
    elif interactive and isinstance(client, EmbeddedClient):
        interact(client, f"trainjob/{result['name']}")
    else:
        note(f"Submitted {result['name']}.")
        conclude(client, attach(client, f"trainjob/{result['name']}", Output(client, follow=True)))


def _check_interactive(client: Client, job: Json, detach: bool) -> None:
    if not client.is_local:
        raise click.UsageError("-it is for the embedded server; on Kubernetes, use `kubectl exec -it` on a running job")
    for option, is_given in (("-d", detach), ("--nodes", (job["nodes"] or 1) > 1), ("--retries", job["retries"])):
        if is_given:
            raise click.UsageError(f"-it joins this terminal to one run of one process; leave out {option}")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise click.UsageError("-it needs a terminal; leave it out, or over ssh use `ssh -t`")


def _check_command(command: tuple[str, ...], variables: dict[str, str]) -> None:
    for word in (*command, *variables, *variables.values()):
        try:
            word.encode()
        except UnicodeEncodeError:
            raise click.UsageError(f"{os.fsencode(word)!r} is not UTF-8; pass it in an exported variable") from None


def _train_job(
    *,
    name: str | None,
    queue: str | None,
    pool: str | None,
    group: str | None,
    weight: str | None,
    max_slots: int | None,
    nodes: int | None,
    gpus: int | None,
    cpus: str | None,
    memory: str | None,
    priority: str | None,
    runtime: str,
    image: str | None,
    env: dict[str, str],
    time_limit: int | None,
    grace: int | None,
    retries: int,
    command: tuple[str, ...],
) -> Json:
    amounts = _given({keys.GPU: gpus, "cpu": cpus, "memory": memory})
    # Kubeflow's SDK cannot list any job of a namespace in which one pod has a limit on memory alone.
    limits = {} if amounts.keys() == {"memory"} else amounts
    trainer = {
        "image": image,
        "command": [_literal(word) for word in command],
        "args": [],
        "env": [{"name": key, "value": _literal(value)} for key, value in env.items()],
        "numNodes": nodes,
        "resourcesPerNode": {"requests": amounts, "limits": limits} if amounts else None,
    }
    labels = {keys.QUEUE_NAME: queue, keys.PRIORITY_CLASS: priority, keys.MAX_EXEC_TIME: time_limit and str(time_limit)}
    annotations = {keys.GRACE: None if grace is None else f"{grace}s", keys.RETRIES: str(retries)}
    labels |= {keys.POOL: pool, keys.GROUP: group}
    annotations |= {keys.WEIGHT: weight, keys.MAX_SLOTS: str(max_slots) if max_slots else None}
    return {
        "apiVersion": "trainer.kubeflow.org/v1alpha1",
        "kind": "TrainJob",
        "metadata": {
            "name": _name_after(command) if name is None else name,
            "labels": _given(labels),
            "annotations": _given(annotations),
        },
        "spec": {"runtimeRef": {"name": runtime}, "trainer": _given(trainer)},
    }


def _given(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def _literal(text: str) -> str:
    """Kubernetes expands `$(NAME)` in commands and variables, and the user's shell has had its turn already."""
    return text.replace("$", "$$")


def _name_after(command: tuple[str, ...]) -> str:
    programs = [os.path.basename(word) for word in command if re.fullmatch(r"[\w./+-]+", word)]
    scripts = [program for program in programs if program.endswith((".py", ".sh"))]
    stem = os.path.splitext((scripts or [os.path.basename(command[0])])[0])[0]
    stem = re.sub("^[^a-z]+|[^a-z0-9]+", "-", stem.lower()[:20]).strip("-")
    return f"{stem or 'job'}-{os.urandom(3).hex()}"


def _submit(client: Client, job: Json, dry_run: bool) -> Json:
    create_only = True
    while True:
        try:
            return client.apply([job], dry_run=dry_run, create_only=create_only, in_folder=True)[0]
        except Disconnected:
            # The job may or may not have been stored. Applying it is right either way.
            create_only = False
            time.sleep(RETRY_INTERVAL)
        except Refusal as refusal:
            raise click.ClickException(in_terms_of_options(refusal.status)) from refusal


def in_terms_of_options(status: Json) -> str:
    (fault,) = status.get("faults", [status])
    if fault["reason"] == "AlreadyExists":
        name = fault["details"]["name"]
        return f"there is already a job named {name}; choose another --name, or `trainshed delete {name}` first"
    lines = []
    for cause in fault.get("details", {}).get("causes", ()):
        option = next((option for field, option in _OPTION_OF_FIELD.items() if cause["field"].startswith(field)), None)
        lines.append(f"{option}: {cause['message']}" if option else cause["message"])
    return plain("\n".join(lines) or fault["message"])
