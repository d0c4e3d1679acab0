"""The commands that take the name of a job."""

import sys

import click

from trainshed.api import duration
from trainshed.cli import options
from trainshed.cli.attach import FINAL_STATES, attach, conclude, exit_code, replay, summary
from trainshed.cli.client import EmbeddedClient, Json, Refusal, connect
from trainshed.cli.output import Output
from trainshed.cli.printing import as_json, counted, note, plain, warn
lazy from trainshed.cli.run import in_terms_of_options


def _job_names(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    """Pressing Tab starts no server."""
    client = EmbeddedClient(ctx.params.get("namespace"))
    jobs = client.jobs(everywhere=False) if client.is_serving() else []
    return [job["name"] for job in jobs if job["name"].startswith(typed)]


_job = click.argument("job", shell_complete=_job_names)


@click.command()
@_job
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends, through preemptions and retries.")
@click.option("--rank", type=options.count, help="Only this rank.")
@click.option("--tail", type=options.count, metavar="N", help="Only the last N lines of each rank and attempt.")
@options.namespace
@options.cluster
def logs(job: str, follow: bool, rank: int | None, tail: int | None, namespace: str | None) -> None:
    """Print a job's output, from all ranks and attempts."""
    client = connect(namespace)
    detail = client.job(job)
    if detail.get("outline"):
        owner = detail["owner"]
        raise click.ClickException(f"job {job} is {owner}'s; only {owner} or an administrator may read its log")
    if rank is not None and 0 < detail["pods"] <= rank:
        raise click.ClickException(f"job {job} has no rank {rank}; its ranks are 0 to {detail['pods'] - 1}")
    if follow and detail["state"] not in FINAL_STATES:
        note(summary(client, attach(client, job, Output(client, follow=True, rank=rank, tail=tail))))
    elif detail["attempts"]:
        replay(client, detail, Output(client, follow=False, rank=rank, tail=tail))
    else:
        note(f"{job} has not started: it is {detail['state']}. `trainshed why {job}` says more.")


@click.command()
@_job
@options.namespace
@options.cluster
@options.output
def wait(job: str, namespace: str | None, output: str) -> None:
    """Wait for a job to end, and exit with its code."""
    client = connect(namespace)
    detail = attach(client, job, None)
    if output == "json":
        as_json(detail)
        sys.exit(exit_code(detail))
    conclude(client, detail)


@click.command()
@_job
@options.namespace
@options.cluster
@options.output
def why(job: str, namespace: str | None, output: str) -> None:
    """Say why a job waits or was stopped, and what would change that."""
    client = connect(namespace)
    detail = client.why(job)
    if output == "json":
        as_json(detail)
        return
    lines = [summary(client, detail)] if detail["state"] in FINAL_STATES else _present(detail)
    past = [attempt for attempt in detail["attempts"] if attempt["ended"]]
    if detail["finished"] and past and past[-1]["outcome"] == detail["outcome"]:
        past.pop()
    if past:
        lines += ["", "Earlier:", *(f"  attempt {a['number']}, {a['outcome']}: {a['message']}" for a in past[-10:])]
    click.echo(plain("\n".join(lines)))


def _present(job: Json) -> list[str]:
    name, state = job["name"], job["state"]
    if explanation := job["explanation"]:
        return list(explanation["lines"])
    if state == "Held":
        return [f"{name} is on hold. `trainshed release {name}` queues it again."]
    if state == "Stopping":
        return [f"{name} is stopping ({job['attempts'][-1]['outcome']}): {job['message']}"]
    if state != "Running":
        return [f"{name} is starting."]
    attempt = job["attempts"][-1]
    gpus, ran = counted(job["gpus"], "GPU"), duration.brief(job["run_time_s"])
    lines = [f"{name} is running in queue {job['queue']} on {gpus}, {ran} so far."]
    return lines + (
        [f"It last saved a checkpoint at {attempt['checkpoint_saved']}."] if attempt["checkpoint_saved"] else []
    )


def _order(verb: str, names: tuple[str, ...], namespace: str | None, done: str) -> None:
    """One job's refusal does not spare the others."""
    client, failed = connect(namespace), False
    for name in names:
        try:
            job = client.order(verb, name)
        except Refusal as refusal:
            refusal.show()
            failed = True
        else:
            stopping = "; its processes have their grace period to stop" if job["state"] == "Stopping" else ""
            click.echo(f"{job['name']} {done}{stopping}")
    sys.exit(int(failed))


_jobs = click.argument("jobs", metavar="JOB...", nargs=-1, required=True, shell_complete=_job_names)


@click.command()
@_jobs
@options.namespace
@options.cluster
def cancel(jobs: tuple[str, ...], namespace: str | None) -> None:
    """End jobs for good. Their logs and checkpoints stay."""
    _order("cancel", jobs, namespace, "cancelled")


@click.command()
@_jobs
@options.namespace
@options.cluster
def hold(jobs: tuple[str, ...], namespace: str | None) -> None:
    """Keep jobs out of their queue, stopping them if they run."""
    _order("hold", jobs, namespace, "held")


@click.command()
@_jobs
@options.namespace
@options.cluster
def release(jobs: tuple[str, ...], namespace: str | None) -> None:
    """Put held jobs back in their old place in the queue."""
    _order("release", jobs, namespace, "released")


@click.command()
@click.argument("job")
@click.option("--pool", help="Another resource pool. Without --queue, the job leaves its queue for the pool's own.")
@click.option("--queue", help="Another queue. Without --pool, the job leaves its pool.")
@click.option("--priority", metavar="NAME", help="low, normal, high, or a class of your own.")
@options.namespace
@options.cluster
def move(job: str, namespace: str | None, **to: str | None) -> None:
    """Change the pool, queue or priority of a job that waits or is held. It keeps its age."""

    if not (changes := [f"{what} {value}" for what, value in to.items() if value is not None]):
        raise click.UsageError("say where to: give --pool, --queue or --priority")
    try:
        warnings = connect(namespace).move(job, to)
    except Refusal as refusal:
        raise click.ClickException(in_terms_of_options(refusal.status)) from refusal
    for warning in warnings:
        warn(warning)
    click.echo(f"{job} now has {' and '.join(changes)}")
