"""How nodes keep account of pools.

A pool's places for pods without GPUs, and the GPUs of a pool that has only some of a node's, are resources of their
own, named like `aux@cpu-pool`. So placement and the search for victims need to know nothing of either.
"""

from trainshed.scheduler.specs import PoolSpec, WorkloadSpec

AUX = "aux"


def of_pool(resource: str, pool: str) -> str:
    return f"{resource}@{pool}"


def plain(resource: str) -> str:
    return resource.partition("@")[0]


def slots(spec: WorkloadSpec, gpu: str) -> int:
    """The GPUs that it asks for. One that asks for none is auxiliary."""
    return sum(pod_set.requests.get(gpu, 0) * pod_set.count for pod_set in spec.pod_sets)


def request_in(
    pool: PoolSpec | None, request: tuple[tuple[str, int], ...], spec: WorkloadSpec, gpu: str
) -> tuple[tuple[str, int], ...]:
    if pool and not slots(spec, gpu):
        return (*request, (of_pool(AUX, pool.name), 1))
    if pool and pool.partial:
        return tuple((of_pool(gpu, pool.name) if name == gpu else name, amount) for name, amount in request)
    return request
