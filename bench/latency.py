"""How long one machine's users wait. The method is that of slurm_baseline.py: a job's first act is to note the time."""

import statistics
import subprocess
import sys
import time

import psutil
import yaml

from tests.shed import eventually

SAMPLES = 9
GPUS = 8
TRAIN_JOBS = "/apis/trainer.kubeflow.org/v1alpha1/namespaces/default/trainjobs"


def train_job(name, script, gpus=1):
    trainer = {"command": ["sh", "-c", script], "resourcesPerNode": {"limits": {"nvidia.com/gpu": gpus}}}
    spec = {"runtimeRef": {"name": "torch-distributed"}, "trainer": trainer}
    return {"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob", "metadata": {"name": name}, "spec": spec}


def stamp(shed, name):
    return f"date +%s.%N >> {shed.folder / name}"


def seconds(act):
    begin = time.perf_counter()
    act()
    return time.perf_counter() - begin


def _to_start(shed, name, submit):
    time.sleep(0.2)
    begin = time.time()
    submit(name, stamp(shed, name))
    taken = float(shed.read(name)) - begin
    shed.until(name, "Succeeded")
    return taken


def run_to_start(shed):
    def submit(name, script):
        shed.submit(name, script, "--gpus", 1)

    return statistics.median(_to_start(shed, f"run-{n}", submit) for n in range(SAMPLES))


def rest_to_start(shed):
    api = shed.api()

    def submit(name, script):
        api.post(TRAIN_JOBS, json=train_job(name, script)).raise_for_status()

    return statistics.median(_to_start(shed, f"rest-{n}", submit) for n in range(SAMPLES))


def urgent_to_start(shed):
    def submit(name, script):
        shed.submit(name, script, "--gpus", GPUS, "--priority", "high")

    times = []
    for n in range(SAMPLES):
        low = f"trap '{stamp(shed, f'saved-{n}')}; exit 143' TERM; {stamp(shed, f'low-{n}')}; sleep 600 & wait"
        shed.submit(f"low-{n}", low, "--gpus", GPUS)
        shed.read(f"low-{n}")
        times.append(_to_start(shed, f"urgent-{n}", submit))
        shed.read(f"saved-{n}")
        shed("cancel", f"low-{n}")
        shed.until(f"low-{n}", "Cancelled")
    return statistics.median(times)


def drain(shed, count=300):
    (shed.folder / "many.yaml").write_text(
        yaml.dump_all(train_job(f"t-{n}", stamp(shed, "many")) for n in range(count))
    )
    begin = time.time()
    shed("apply", "-f", "many.yaml")
    eventually(lambda: len(shed.read("many").split()) == count, timeout=600)
    return max(map(float, shed.read("many").split())) - begin


def listing_overhead(shed):
    """`trainshed jobs` with 30 jobs, less the start of a bare interpreter."""
    shed.apply(*(train_job(f"listed-{n}", "exec sleep 600") for n in range(30)))
    shed.until(f"listed-{GPUS - 1}", "Running")

    def bare():
        subprocess.run([sys.executable, "-c", ""], check=True)

    pairs = [(seconds(lambda: shed("jobs")), seconds(bare)) for _ in range(21)]
    return statistics.median(ours for ours, _ in pairs) - statistics.median(python for _, python in pairs)


def idle(shed, wait=10):
    """The share of a core, and the bytes, that the server and its helpers take with nothing to do."""
    server = psutil.Process(shed.server.pid)
    processes = [server, *server.children(recursive=True)]
    time.sleep(2)
    before = sum(map(cpu_seconds, processes))
    time.sleep(wait)
    return (sum(map(cpu_seconds, processes)) - before) / wait, sum(p.memory_info().rss for p in processes)


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def peak_memory(process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
