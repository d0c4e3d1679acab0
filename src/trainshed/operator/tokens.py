"""A pod reports with a token that its kubelet gets for it. It is stored in no object, and is good for nothing else."""

import time
from contextlib import suppress

from trainshed.api.errors import Forbidden
from trainshed.api.kinds import POD
from trainshed.api.objects import Json, dig, uid_of
from trainshed.cluster.interface import Key
from trainshed.cluster.kubernetes.cluster import KubernetesCluster
from trainshed.server.credentials import Holder
from trainshed.server.reports import holder_of

AUDIENCE = "trainshed.dev/reports"
TRUSTED_FOR = 300.0
"""Seconds for which a review stands. A job may report every second."""

_API = "authentication.k8s.io/v1"
_POD_CLAIM = "authentication.kubernetes.io/pod-"


class PodTokens:
    def __init__(self, cluster: KubernetesCluster) -> None:
        self._cluster = cluster
        self._reviewed: dict[bytes, Holder] = {}
        self._forget_at = 0.0

    async def holder(self, token: bytes) -> Holder:
        if time.monotonic() > self._forget_at:
            self._reviewed, self._forget_at = {}, time.monotonic() + TRUSTED_FOR
        if token and token not in self._reviewed and (pod := await self._pod_of(token)):
            with suppress(KeyError, StopIteration):  # Any pod can ask for such a token.
                self._reviewed[token] = holder_of(pod)
        if token not in self._reviewed:
            raise Forbidden("this is not a job's token")
        return self._reviewed[token]

    async def _pod_of(self, token: bytes) -> Json | None:
        spec = {"token": token.decode(errors="replace"), "audiences": [AUDIENCE]}
        review = {"apiVersion": _API, "kind": "TokenReview", "spec": spec}
        found = (await self._cluster.connection.request("POST", f"/apis/{_API}/tokenreviews", review))["status"]
        name, uid = (dig(found, "user", "extra", _POD_CLAIM + claim, default=[""])[0] for claim in ("name", "uid"))
        if not (found.get("authenticated") and AUDIENCE in found.get("audiences", ()) and name):
            return None
        namespace = found["user"]["username"].removeprefix("system:serviceaccount:").partition(":")[0]
        pod = await self._cluster.fetch(Key(POD, namespace, name))
        return pod if pod and uid_of(pod) == uid else None
