"""The objects that the operator makes for itself and for a new cluster."""

import base64
import hashlib
import tempfile
from contextlib import suppress
from pathlib import Path

from trainshed import jobs
from trainshed.api import documents, keys
from trainshed.api.configuration import Configuration
from trainshed.api.errors import AlreadyExists
from trainshed.api.kinds import CONFIG_MAP, NAMESPACE, SECRET
from trainshed.api.objects import Json, name_of, namespace_of
from trainshed.cluster.interface import Cluster, Key
from trainshed.cluster.kubernetes.cluster import KubernetesCluster
from trainshed.controllers import teams
from trainshed.operator import info
from trainshed.server.credentials import Credentials, self_signed


async def make_home(cluster: Cluster) -> None:
    if not cluster.get(NAMESPACE, keys.SYSTEM_NAMESPACE):
        with suppress(AlreadyExists):
            await cluster.create(NAMESPACE, {"metadata": {"name": keys.SYSTEM_NAMESPACE}})


async def credentials_for(cluster: Cluster, host: str) -> Credentials:
    """The same for all replicas and across restarts, since running pods hold the certificate."""
    name = f"trainshed-reports-{hashlib.sha256(host.encode()).hexdigest()[:8]}"
    while (secret := await cluster.fetch(Key(SECRET, keys.SYSTEM_NAMESPACE, name))) is None:
        with suppress(AlreadyExists):
            await cluster.create(SECRET, _at_home(name, {"tls.pem": base64.b64encode(self_signed([host])).decode()}))
    with tempfile.TemporaryDirectory() as folder:  # The ssl module reads keys from files alone.
        path = Path(folder, "tls.pem")
        path.write_bytes(base64.b64decode(secret["data"]["tls.pem"]))
        return Credentials(path)


async def seed(cluster: KubernetesCluster, configuration: Configuration, *, checkpoints: bool) -> None:
    """Add what is missing, and tell the commands how we are set up."""
    wanted = [*teams.priorities(), *teams.foundation(), *jobs.builtin_runtimes()]
    wanted += [teams.cluster_queue(teams.DEFAULT_QUEUE, 0), teams.local_queue(teams.DEFAULT_QUEUE, "default")]
    for document in wanted:
        kind = documents.kind_of(document)
        if kind in cluster.served and not cluster.get(kind, name_of(document), namespace_of(document)):
            with suppress(AlreadyExists):
                await cluster.create(kind, documents.prepare(kind, document)[0])

    data = info.data(configuration, checkpoints=checkpoints)
    old = await cluster.fetch(info.KEY)
    if old is None:
        with suppress(AlreadyExists):
            await cluster.create(CONFIG_MAP, _at_home(keys.INFO, data))
    elif old.get("data") != data:
        await cluster.patch(CONFIG_MAP, old, {"data": data})


def _at_home(name: str, data: Json) -> Json:
    return {"metadata": {"name": name, "namespace": keys.SYSTEM_NAMESPACE}, "data": data}
