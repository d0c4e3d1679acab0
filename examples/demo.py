"""Two teams share four GPUs: one borrows, the other takes its share back, and no training step is lost.

The GPUs are declared and the training runs on the CPU, so this works on any Linux machine. All of its state is in a
temporary folder.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

JOBS = ("borrower", "owner")


def say(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


def show(command: str) -> None:
    click.secho(f"$ {command}", fg="cyan")
    subprocess.run(shlex.split(command), check=True)


def ask(*words: str) -> str:
    return subprocess.run(["trainshed", *words], check=True, capture_output=True, text=True).stdout


def until_it_prints(job: str, text: str) -> None:
    while text not in ask("logs", job):
        if json.loads(ask("why", job, "-o", "json"))["finished"]:
            sys.exit(f"{job} ended too early:\n{ask('logs', job)}")
        time.sleep(0.5)


def story() -> None:
    say("Two teams are each guaranteed half of the machine.")
    show("trainshed queue create vision --gpus 2")
    show("trainshed queue create speech --gpus 2")

    say("Speech is idle, so vision borrows its GPUs for a two-node PyTorch job.")
    show("trainshed run -d --name borrower --queue vision --nodes 2 --gpus 2 -- python digits.py --pause 0.03")
    until_it_prints("borrower", "step 50:")
    show("trainshed queues")

    say("Speech wants its share back. The borrower is told to stop, saves, and waits in its queue.")
    show("trainshed run -d --name owner --queue speech --nodes 2 --gpus 1 -- torchrun digits.py")
    until_it_prints("borrower", "saved a checkpoint")
    until_it_prints("owner", "starting")
    show("trainshed why borrower")
    show("trainshed logs -f owner")

    say("The GPUs are free again, and the borrower goes on from the step at which it stopped.")
    show("trainshed logs -f borrower")
    show("trainshed jobs")

    results = {ask("logs", job).splitlines()[-1] for job in JOBS}
    if len(results) != 1:
        sys.exit(f"The two jobs should have trained the same weights, and did not: {results}")
    say("Both ran the same training. One was preempted and one was not, and their weights are identical.")


def main() -> None:
    os.chdir(Path(__file__).parent)
    with tempfile.TemporaryDirectory(prefix="trainshed-demo-") as home:
        os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        os.environ |= {"TRAINSHED_HOME": home, "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        say("A server for a machine with four GPUs.")
        click.secho("$ trainshed serve --gpus 4 &", fg="cyan")
        command = ["trainshed", "serve", "--gpus", "4"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as server:
            try:
                click.echo(server.stdout.readline(), nl=False)
                story()
            finally:
                for job in json.loads(ask("jobs", "--active", "-o", "json")):
                    subprocess.run(["trainshed", "cancel", job["name"]], capture_output=True)
                    subprocess.run(["trainshed", "wait", job["name"]], capture_output=True)
                ask("stop")


if __name__ == "__main__":
    main()
