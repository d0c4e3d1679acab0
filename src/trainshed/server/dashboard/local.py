"""The dashboard's backend on the embedded server."""

from trainshed.api.kinds import POD
from trainshed.api.objects import Json
from trainshed.cluster.store import Store
from trainshed.controllers.admission import AdmissionController
from trainshed.server.dashboard.pages import LONGEST_LOG
from trainshed.server.dashboard.routes import Backend
from trainshed.server.desk import Desk
from trainshed.server.identity import Identities, User
from trainshed.server.orders import Verb
from trainshed.server.rest import Logs


def backend(store: Store, identities: Identities, admission: AdmissionController, desk: Desk, logs: Logs) -> Backend:
    async def order(user: User, job: Json, verb: Verb) -> None:
        desk.order(user, job, verb)

    async def log(namespace: str, name: str, container: str, lines: int) -> bytes:
        if (pod := store.get(POD, name, namespace)) is None:
            return b""
        chunks = logs(pod, container, follow=False, tail_lines=lines, since=None, timestamps=False, limit_bytes=None)
        end = b""  # A progress bar makes one line of any length.
        async for chunk in chunks:
            end = (end + chunk)[-LONGEST_LOG:]
        return end

    # Signing with the user's own token means that revoking it signs their browsers out too.
    return Backend(store, identities.token_of, identities.user, lambda: admission, order, log, store.durable)
