"""A trace's jobs as the workloads that the scheduler is told about. A job's duration stays behind."""

from msgspec.structs import replace

from trainshed.api import keys
from trainshed.scheduler import Scheduler
from trainshed.scheduler.specs import Amounts, PodSet, WorkloadSpec
from trainshed.simulator.site import Site
from trainshed.simulator.traces import Job, local_queue
from trainshed.translate.waits import Speaker

MOST_PODS = 100_000


def requests(job: Job) -> dict[str, int]:
    return {
        r: amount for r, amount in ((keys.GPU, job.gpus), ("cpu", job.millicores), ("memory", job.memory)) if amount
    }


class Gangs:
    def __init__(self, site: Site, scheduler: Scheduler) -> None:
        self._site, self._scheduler = site, scheduler
        sizes = [*(node.allocatable for node in site.nodes), *(fleet.shape for fleet in site.fleets)]
        self._sizes = list({tuple(sorted(size.items())): size for size in sizes}.values())
        self._models: dict[tuple[str | int, ...], WorkloadSpec | str] = {}

    def spec(self, job: Job, uid: str) -> WorkloadSpec | str:
        """Or why the job can never run."""
        key = job.namespace, job.queue, job.gpus, job.nodes, job.millicores, job.memory
        if key not in self._models:
            self._models[key] = self._model(job)
        model = self._models[key]
        if isinstance(model, str):
            return model
        return replace(
            model,
            uid=uid,
            name=job.name,
            priority=job.priority,
            created=job.submit,
            user=job.user,
            max_execution_time=job.time_limit,
        )

    def _model(self, job: Job) -> WorkloadSpec | str:
        site, queue = self._site, local_queue(job.queue)
        known = site.namespaces.get(queue)
        if not known:
            return f"The manifests have no LocalQueue {queue}."
        namespace = next(name for name in (job.namespace, "default", known[0]) if name in known)
        totals = {r: amount for r, amount in requests(job).items() if r == keys.GPU or r in site.resources}
        counts = [job.nodes] if job.nodes else sorted({_nodes_needed(totals, size) for size in self._sizes}) or [1]
        refusals = []
        for count in counts:
            if count > MOST_PODS:
                return f"It needs more than {MOST_PODS:,} nodes."
            spec = WorkloadSpec("", namespace, "", queue, _split(totals, count), placed=site.has_nodes)
            if (reason := self._scheduler.never_fits(spec)) is None:
                return spec
            refusals.append(Speaker(spec, site.setup, lambda uid: None, 0).refusal(reason))
        return refusals[0]


def _nodes_needed(totals: Amounts, size: Amounts) -> int:
    return max((-(-amount // size[r]) for r, amount in totals.items() if size.get(r)), default=1)


def _split(totals: Amounts, count: int) -> tuple[PodSet, ...]:
    """Where the GPUs do not divide, some pods have one more than the others."""
    each = {resource: amount // count for resource, amount in totals.items()}
    larger = totals.get(keys.GPU, 0) % count
    rest = PodSet("node", count - larger, each)
    return (PodSet("larger", larger, each | {keys.GPU: each[keys.GPU] + 1}), rest) if larger else (rest,)
