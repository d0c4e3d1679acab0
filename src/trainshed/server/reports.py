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
from trainshed.server.identity import bearer_token

REPORT_PATH = "/trainshed/v1/report"
LONGEST_REPORT = 64 << 10


def report_files(credentials: Credentials, url: str, pod: Json) -> dict[str, bytes]:
    """The files of the pod's control folder, which `trainshed.training` reads."""
    workload = next(owner for owner in pod["metadata"]["ownerReferences"] if owner["kind"] == WORKLOAD.name)
    holder = Holder(namespace_of(pod), workload["name"], workload["uid"], labels_of(pod)[keys.ATTEMPT])
    return {"url": url.encode(), "ca.crt": credentials.certificate, "token": credentials.job_token(holder)}


async def receive_report(cluster: Cluster, credentials: Credentials, request: web.Request, pace: float = 0) -> None:
    holder = credentials.holder(bearer_token(request))
    body = await request.clone(client_max_size=LONGEST_REPORT).read()
    workload = cluster.get(WORKLOAD, holder.workload, holder.namespace)
    if workload is None or uid_of(workload) != holder.uid:
        raise NotFound("this token's job is gone")
    await take_report(cluster, workload, int(holder.attempt), body, time.time(), pace)
