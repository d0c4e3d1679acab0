"""The dashboard's backend in the operator. Whoever can read its key signs in, as an administrator."""

import asyncio
import base64
import secrets
from collections.abc import Callable
from contextlib import suppress

from trainshed.api import keys, submission
from trainshed.api.errors import AlreadyExists, ApiError
from trainshed.api.kinds import POD, SECRET
from trainshed.api.objects import Json
from trainshed.cluster.interface import Key
from trainshed.cluster.kubernetes.cluster import KubernetesCluster
from trainshed.controllers.admission import AdmissionController
from trainshed.server.dashboard.routes import Backend
from trainshed.server.identity import User
from trainshed.server.orders import Verb, edit_for


async def backend(cluster: KubernetesCluster, admission: Callable[[], AdmissionController]) -> Backend:
    key = await _signing_key(cluster)

    async def order(user: User, job: Json, verb: Verb) -> None:
        await cluster.modify(*edit_for(cluster, job, verb))

    async def log(namespace: str, pod: str, container: str, lines: int) -> bytes:
        query = {"container": container, "tailLines": str(lines)}
        try:
            found = cluster.connection.lines(f"{POD.path(namespace, pod)}/log", query, silence=5)
            return b"\n".join([line async for line in found])
        except ApiError as error:
            return f"[no log: {error}]".encode()

    return Backend(
        cluster,
        key_of=lambda _: key,
        user=lambda name: User(name, -1, admin=True),
        admission=admission,
        order=order,
        log=log,
        settled=lambda: asyncio.sleep(0),
    )


async def _signing_key(cluster: KubernetesCluster) -> bytes:
    while (secret := await cluster.fetch(Key(SECRET, keys.SYSTEM_NAMESPACE, keys.DASHBOARD_KEY))) is None:
        metadata = {"name": keys.DASHBOARD_KEY, "namespace": keys.SYSTEM_NAMESPACE}
        data = {"key": base64.b64encode(secrets.token_bytes(32)).decode()}
        with suppress(AlreadyExists):
            await cluster.create(SECRET, {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data})
    return submission.field(secret, "key")
