"""Prints the benchmarks as a table. Slurm is run beside us if it is installed, and Kueue's runner if it is given.

make bench ARGS="--only machine --only scheduler"
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

from bench import day, history, kubernetes, latency, scenarios, sizes
from tests.shed import opened

HERE = Path(__file__).parent


def row(work, ours, peer="not run"):
    print(f"| {work} | {ours} | {peer} |", flush=True)


def ms(seconds):
    return f"{seconds * 1000:,.0f} ms"


def megabytes(count):
    return f"{count / 1e6:,.0f} MB"


@contextmanager
def home():
    with tempfile.TemporaryDirectory() as folder, opened(Path(folder)) as shed:
        yield shed


@contextmanager
def server(*options):
    with home() as shed:
        yield shed.serve("--gpus", latency.GPUS, *options)


def slurm():
    if os.geteuid() or not shutil.which("sbatch"):
        return {}
    command = [sys.executable, HERE / "slurm_baseline.py"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def machine(options):
    peer = slurm()

    def beside(work, measure, figure, name):
        with server() as shed:
            theirs = f"{name}: {ms(peer[figure]['median'])}" if peer else "not run"
            row(work, ms(measure(shed)), theirs)

    beside("`run -d` to process start", latency.run_to_start, "submit_to_start_sbatch", "`sbatch`")
    beside("The same through the REST API", latency.rest_to_start, "submit_to_start_srun", "`srun`")
    beside("Urgent job to start, with a preemption", latency.urgent_to_start, "urgent_to_start", "Slurm")
    beside("300 trivial jobs on 8 GPUs, in one `apply`", latency.drain, "drain_array", "Slurm array")
    beside("`jobs` with 30 jobs, over a bare interpreter", latency.listing_overhead, "status_command", "`squeue`")
    with server() as shed:
        share, memory = latency.idle(shed)
        theirs = f"Slurm: {megabytes(peer['idle_memory_mib']['rss'] * 2**20)}" if peer else "not run"
        row("Idle server", f"{share:.1%} of a core, {megabytes(memory)}", theirs)


def _figures(result, cpu_seconds, memory):
    waits = ", ".join(f"{name} {wait:.1f} s" for name, wait in sorted(result.mean_waits.items()))
    cost = f"{cpu_seconds:.0f} CPU s, {megabytes(memory)}"
    return f"{result.seconds:.0f} s, {result.workloads / result.seconds:,.0f} a second; {cost}; waits: {waits}"


def _scenario(work, run):
    with server() as shed:
        result, process = run(shed.kubeconfig()), psutil.Process(shed.server.pid)
        row(work, _figures(result, latency.cpu_seconds(process), latency.peak_memory(process)))


def _baseline(options, place):
    """The row's name, and what drives the scenario through a kubeconfig."""
    if not options.kueue_runner:
        return f"Kueue's baseline, {place}", partial(scenarios.drive, scenario=scenarios.BASELINE)
    generator = options.kueue_tree / "test/performance/scheduler/configs/baseline/generator.yaml"
    run = partial(scenarios.run_kueue_runner, options.kueue_runner, options.kueue_tree, generator)
    return f"Kueue's baseline, {place}, with Kueue's runner", run


def baseline(options):
    _scenario(*_baseline(options, "embedded"))


def operator(options):
    def figures(scheduler):
        result, cpu_seconds, memory, writes = kubernetes.measure(scheduler, run)
        each = f"{writes.total() / result.workloads:.1f} API writes for each, the driver's included"
        return f"{_figures(result, cpu_seconds, memory)}; {result.evictions:,} evictions; {each}"

    work, run = _baseline(options, "on kube-apiserver")
    kueue = partial(kubernetes.kueue, options.kueue, options.kueue_tree)
    row(work, figures(kubernetes.operator), f"Kueue: {figures(kueue)}" if options.kueue else "not run")


def large_scale(options):
    _scenario("Kueue's large-scale, embedded", lambda config: scenarios.drive(config, scenarios.LARGE_SCALE))


def scheduler(options):
    printed = subprocess.check_output([sys.executable, HERE / "scheduler_events.py"], text=True)
    _, _, median, p99, _ = printed.splitlines()[-1].split()
    row("One scheduler event: 5,000 nodes, 1,000 queues, 100,000 waiting", f"median {median} ms, p99 {p99} ms", "")


def tenfold(options):
    def costs(measure, size):
        with home() as shed:
            return dict(measure(shed, size))

    def figures(cost):
        return f"{ms(cost.seconds)} ({ms(cost.cpu_seconds)} of CPU), {megabytes(cost.memory)}"

    for measure, (size, unit) in sizes.USUAL.items():
        usual, large = costs(measure, size), costs(measure, 10 * size)
        for work in usual:
            row(f"{work}: {size:,} and {10 * size:,} {unit}", f"{figures(usual[work])}; {figures(large[work])}", "")


def whole_day(options):
    for keep, kept in (("30d", "all kept"), ("5s", "each kept for 5 s")):
        with server("--keep", keep) as shed:
            memory, disk = (", ".join(map(megabytes, looks)) for looks in zip(*day.footprints(shed), strict=True))
            work = f"A day's {24 * day.JOBS_AN_HOUR:,} jobs, {kept}, after each quarter"
            row(work, f"memory {memory}; disk {disk}", "")


def restart(options):
    for count in (10_000, 100_000):
        with server() as shed:
            seconds, cpu_seconds, memory = history.restart(history.with_history(shed, count))
            figures = f"{seconds:.1f} s until a new job has run; {cpu_seconds:.1f} CPU s, {megabytes(memory)}"
            row(f"A restart with {count:,} finished jobs", figures, "")


PARTS = {
    "machine": machine,
    "baseline": baseline,
    "operator": operator,
    "large-scale": large_scale,
    "restart": restart,
    "scheduler": scheduler,
    "sizes": tenfold,
    "day": whole_day,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", action="append", choices=PARTS)
    parser.add_argument("--kueue-runner", type=Path, help="the binary of Kueue's test/performance/scheduler/runner")
    parser.add_argument("--kueue-tree", type=Path, help="Kueue's source tree, in which that runner has to start")
    parser.add_argument("--kueue", type=Path, help="the binary of its minimalkueue, to run beside the operator")
    options = parser.parse_args()
    if bool(options.kueue_runner) != bool(options.kueue_tree):
        parser.error("--kueue-runner and --kueue-tree go together")
    if options.kueue and not options.kueue_runner:
        parser.error("--kueue needs --kueue-runner and --kueue-tree")
    print("| Work | Trainshed | Peer |\n|---|---|---|")
    for name in options.only or PARTS:
        PARTS[name](options)


main()
