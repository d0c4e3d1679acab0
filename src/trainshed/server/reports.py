"""How running jobs reach us, wherever they run: what a pod is handed, and the route that it calls."""

import time

from aiohttp import web

from trainshed.api import keys
from trainshed.api.errors import NotFound
from trainshed.api.kinds import WORKLOAD
from trainshed.api.objects import Json, labels_of, namespace_of, uid_of
from trainshed.cluster.interface import Cluster
from trainshed.controllers.reports import take_report
from trainshed.server.credentials import Credentials, Holder

REPORT_PATH = "/trainshed/v1/report"
LONGEST_REPORT = 64 << 10


def holder_of(pod: Json) -> Holder:
    workload = next(owner for owner in pod["metadata"]["ownerReferences"] if owner["kind"] == WORKLOAD.name)
    return Holder(namespace_of(pod), workload["name"], workload["uid"], labels_of(pod)[keys.ATTEMPT])


def public_files(credentials: Credentials, url: str) -> dict[str, bytes]:
    return {"url": url.encode(), "ca.crt": credentials.certificate}


def report_files(credentials: Credentials, url: str, pod: Json) -> dict[str, bytes]:
    """The files of the pod's control folder, which `trainshed.training` reads."""
    return public_files(credentials, url) | {"token": credentials.job_token(holder_of(pod))}


async def receive_report(cluster: Cluster, holder: Holder, request: web.Request, pace: float = 0) -> None:
    body = await request.clone(client_max_size=LONGEST_REPORT).read()
    workload = cluster.get(WORKLOAD, holder.workload, holder.namespace)
    if workload is None or uid_of(workload) != holder.uid:
        raise NotFound("this token's job is gone")
    await take_report(cluster, workload, int(holder.attempt), body, time.time(), pace)
