"""Runs the worked examples of docs/quotas.md: each section's manifests, its table of steps and its `why`."""

import re
from pathlib import Path

import pytest
import yaml

from tests.admission.builders import job, local_queue, node
from trainshed.api import configuration, documents, duration
from trainshed.api.objects import name_of
from trainshed.api.placement import placement_of

PAGE = (Path(__file__).parents[2] / "docs" / "quotas.md").read_text()
SECTIONS = dict(section.split("\n", 1) for section in PAGE.split("\n## ")[1:])
STEPS = "| Step | Preempts | Running afterwards |\n|---|---|---|\n"
SUBMISSION = re.compile(
    r"`(?P<name>\w+)` asks (?P<queue>\w+) for (?:(?P<pods>\d+) pods of )?(?P<gpus>\d+) GPUs?"
    r"(?: in one (?P<level>\w+))?(?: at priority (?P<priority>-?\d+))?(?: as (?P<user>\w+))?"
)


def manifests(section):
    return [doc for block in re.findall(r"```yaml\n(.*?)```", section, re.S) for doc in yaml.safe_load_all(block)]


async def set_up(lab, section):
    written = manifests(SECTIONS["The objects"]) + manifests(section)
    settings = next((configuration.load(doc)[0] for doc in written if doc["kind"] == "Configuration"), None)
    objects = [documents.prepare(documents.kind_of(doc), doc)[0] for doc in written if doc["kind"] != "Configuration"]
    local_queues = [local_queue(name_of(doc)) for doc in objects if doc["kind"] == "ClusterQueue"]
    described = re.findall(r"`(\w+)` with (\d+) GPUs in rack `(\w+)`", section)
    nodes = [node(name, int(gpus), labels={"rack": rack, "pool": "gpu"}) for name, gpus, rack in described]
    await lab.start(objects, local_queues, nodes or node("box", 8), configuration=settings)


async def take(lab, step):
    if asked := SUBMISSION.fullmatch(step):
        options = {
            "pods": int(asked["pods"] or 1),
            "priority": int(asked["priority"] or 0),
            "user": asked["user"] or "ada",
            "pod_set": asked["level"] and {"topologyRequest": {"required": asked["level"]}},
        }
        await lab.apply(job(asked["name"], asked["queue"], int(asked["gpus"]), **options))
    elif step.endswith(" pass"):
        await lab.wait(duration.parse(step.removesuffix(" pass")))
    else:
        await lab.finish(re.fullmatch(r"`(\w+)` finishes", step)[1])


@pytest.mark.parametrize("title", [title for title, section in SECTIONS.items() if STEPS in section])
async def test_example(lab, title):
    section = SECTIONS[title]
    await set_up(lab, section)

    for row in section.split(STEPS)[1].split("\n\n")[0].splitlines():
        step, preempts, running = (cell.strip() for cell in row.strip("|").split("|"))
        await lab.wait(1)  # Start times are compared in whole seconds.
        await take(lab, step)
        assert ", ".join(sorted(lab.stopping)) == preempts, step
        for victim in lab.stopping:
            await lab.release(victim)
        places = {name: placement_of(lab.get(name)).places["node"][0].node for name in lab.running}
        seen = {f"{name} on {place}" if " on " in running else name for name, place in places.items()}
        assert seen == set(running.split(", ")), step

    for name, answer in re.findall(r"`trainshed why (\w+)`[^`]*```text\n(.*?)```", section, re.S):
        assert lab.why(name) == answer.splitlines()
