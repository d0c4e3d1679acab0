"""What a page of the dashboard costs the server, with many jobs waiting."""

import json

import psutil

from bench.latency import GPUS, cpu_seconds, train_job
from tests.shed import eventually

LOADS = 10


def page_costs(shed, count=10_000):
    """CPU seconds for each page. They include whatever the server does meanwhile for the jobs themselves."""
    jobs = [train_job(f"job-{n}", "exec sleep 3600") for n in range(count)]
    (shed.folder / "jobs.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": jobs}))
    shed("apply", "-f", "jobs.json")
    shed.until(f"job-{GPUS - 1}", "Running")
    eventually(lambda: shed.json("queues")[0]["waiting"] == count - GPUS, timeout=600)
    browser, server = shed.api(), psutil.Process(shed.server.pid)
    seat = browser.get(shed("dashboard", "--url").stdout.strip()).headers["Location"]

    def cost(page):
        browser.get(seat + page).raise_for_status()
        before = cpu_seconds(server)
        for _ in range(LOADS):
            browser.get(seat + page).raise_for_status()
        return (cpu_seconds(server) - before) / LOADS

    return {name: cost(page) for name, page in (("overview", ""), ("jobs", "jobs"), ("usage", "usage"))}
