"""`jobs`, `queues`, `pools`, `nodes` and `runtimes`."""

import sys
import time
from collections.abc import Callable, Mapping
lazy from datetime import datetime

import click

from trainshed.api import duration
from trainshed.cli import options
from trainshed.cli.client import Json, connect
from trainshed.cli.printing import as_csv, as_json, note, table

Columns = Mapping[str, Callable[[Json], object]]

_HISTORY: Columns = {
    "name": lambda job: job["name"],
    "namespace": lambda job: job["namespace"],
    "user": lambda job: job["owner"],
    "queue": lambda job: job["queue"],
    "state": lambda job: job["state"],
    "submit_time": lambda job: job["submitted"],
    "duration": lambda job: round(job["run_time_s"]) if job["started"] else None,
    "gpus": lambda job: job["gpus"],
    "nodes": lambda job: job["gpu_pods"] or job["pods"],
    "cpus": lambda job: job["cpus"],
    "memory": lambda job: job["memory"],
    "priority": lambda job: job["priority"],
    "time_limit": lambda job: job["time_limit_s"],
}


def _show(rows: list[Json], output: str, columns: Columns, if_none: str) -> None:
    if output == "json":
        as_json(rows)
    elif rows:
        table(list(columns), [[cell(row) for cell in columns.values()] for row in rows])
    else:
        note(if_none)


@click.command()
@click.option("-n", "--namespace", help="Only this namespace. On Kubernetes the default is the context's.")
@click.option("-A", "--all-namespaces", is_flag=True, help="Every namespace, on Kubernetes too.")
@click.option("--queue", help="Only this queue.")
@click.option("--active", is_flag=True, help="Only jobs that have not ended.")
@options.cluster
@click.option(
    "-o",
    "--output",
    type=click.Choice(["text", "json", "csv"]),
    default="text",
    help="`json` is for programs, and `csv` for spreadsheets and `trainshed simulate`.",
)
def jobs(namespace: str | None, all_namespaces: bool, queue: str | None, active: bool, output: str) -> None:
    """List jobs, oldest first."""
    client = connect(namespace)
    rows = client.jobs(everywhere=all_namespaces or (namespace is None and client.is_local), active=active)
    rows = [row for row in rows if queue in (None, row["queue"])]
    if output == "csv":
        as_csv(list(_HISTORY), ([cell(row) for cell in _HISTORY.values()] for row in rows), sys.stdout)
        return
    several_namespaces, several_owners = (len({row[key] for row in rows}) > 1 for key in ("namespace", "owner"))
    columns: Columns = {
        "NAMESPACE": lambda job: job["namespace"] if several_namespaces or job["namespace"] != "default" else None,
        "NAME": lambda job: job["name"],
        "OWNER": lambda job: job["owner"] if several_owners else None,
        "QUEUE": lambda job: job["queue"],
        "POOL": lambda job: job["pool"] if job["pool"] != job["queue"] else None,
        "STATE": lambda job: job["state"],
        "PRIORITY": lambda job: job["priority"],
        "GPUS": lambda job: job["gpus"],
        "AGE": lambda job: duration.brief(job["age_s"]),
        "STARTS": _starts,
        "RAN": lambda job: duration.brief(job["run_time_s"]) if job["started"] else None,
        "PREEMPTED": lambda job: job["preemptions"] or None,
        "PROGRESS": lambda job: progress(job["progress"] or {}),
        "NOTE": lambda job: job["message"],
    }
    _show(rows, output, columns, "No jobs. Submit one with `trainshed run -- COMMAND`.")


def _starts(job: Json) -> str | None:
    if job["estimated_start"]:
        return f"in {duration.brief(datetime.fromisoformat(job['estimated_start']).timestamp() - time.time())}"
    return "unknown" if job["state"] == "Queued" else None


def progress(report: Json) -> str:
    parts = [f"{report['progressPercentage']}%"] if "progressPercentage" in report else []
    if left := report.get("estimatedRemainingSeconds"):
        parts.append(f"{duration.brief(left)} left")
    return " ".join(parts + [f"{metric['name']}={metric['value']}" for metric in report.get("metrics", ())[:2]])


@click.command()
@options.cluster
@options.output
def queues(output: str) -> None:
    """List queues, with their guarantees and use."""
    rows = connect().listing("queues")
    several_cohorts = len({row["cohort"] for row in rows}) > 1
    columns: Columns = {
        "QUEUE": lambda queue: queue["name"],
        "COHORT": lambda queue: queue["cohort"] if several_cohorts else None,
        "GUARANTEED GPUS": lambda queue: queue["guaranteed_gpus"],
        "USED": lambda queue: queue["used_gpus"],
        "BORROWED": lambda queue: queue["borrowed_gpus"],
        "RUNNING": lambda queue: queue["running"],
        "WAITING": lambda queue: queue["waiting"],
        "FOR": lambda queue: queue["open_to"],
        "NOTE": lambda queue: queue["message"],
    }
    _show(rows, output, columns, "No queues. Make one with `trainshed queue create NAME --gpus N`.")


@click.command()
@options.cluster
@options.output
def pools(output: str) -> None:
    """List resource pools, with their policies and use."""
    columns: Columns = {
        "POOL": lambda pool: pool["name"],
        "POLICY": lambda pool: pool["policy"] + (", preempts" if pool["preemption"] else ""),
        "NODES": lambda pool: f"{pool['nodes']} of {pool['max_nodes']}" if pool["max_nodes"] else pool["nodes"],
        "MACHINES": lambda pool: ", ".join(f"{n} {state.lower()}" for state, n in pool["machines"].items()),
        "GPUS": lambda pool: f"{pool['used_gpus']}/{pool['gpus']}",
        "RUNNING": lambda pool: pool["running"],
        "WAITING": lambda pool: pool["waiting"],
        "DEFAULT FOR": lambda pool: ", ".join(pool["default_for"]),
        "NAMESPACES": lambda pool: ", ".join(pool["namespaces"] or ()),
        "BORROWS FROM": lambda pool: ", ".join(pool["borrows_from"]),
        "NOTE": lambda pool: pool["message"],
    }
    _show(connect().listing("pools"), output, columns, "No pools. Make one by applying a ResourcePool.")


@click.command()
@options.cluster
@options.output
def nodes(output: str) -> None:
    """List machines, with what is requested of them."""
    columns: Columns = {
        "NODE": lambda node: node["name"],
        "STATE": lambda node: node["state"],
        "GPUS": lambda node: f"{node['used_gpus']}/{node['gpus']}",
        "CPUS": lambda node: f"{node['used_cpus']:g}/{node['cpus']:g}",
        "MEMORY": lambda node: f"{node['used_memory'] / 2**30:.0f}/{node['memory'] / 2**30:.0f} GiB",
        "ENFORCED": lambda node: ",".join(node["enforced"]),
        "ADVISORY": lambda node: ",".join(node["advisory"]),
        "NOTE": lambda node: "; ".join(
            f"GPU {d['id']} is {d['unavailable']}" for d in node["devices"] if d["unavailable"]
        ),
    }
    _show(connect().listing("nodes"), output, columns, "No nodes.")


@click.command()
@options.cluster
@options.output
def runtimes(output: str) -> None:
    """List the runtimes that jobs can name."""
    columns: Columns = {
        "RUNTIME": lambda runtime: runtime["name"],
        "NAMESPACE": lambda runtime: runtime["namespace"],
        "FRAMEWORK": lambda runtime: runtime["framework"],
        "POLICY": lambda runtime: runtime["policy"],
        "NODES": lambda runtime: runtime["nodes"],
    }
    _show(connect().listing("runtimes"), output, columns, "No runtimes.")
