"""As much of the Kubernetes REST API as kubectl, client-go and the Kubeflow SDK need."""

from aiohttp import web

from trainshed.cluster.store import Store
from trainshed.server.registry import Registry
from trainshed.server.rest import discovery, openapi, reviews
from trainshed.server.rest.logs import Logs
from trainshed.server.rest.replies import errors, reply
from trainshed.server.rest.resources import Resources

__all__ = ["Logs", "errors", "reply", "routes"]


def routes(store: Store, registry: Registry, logs: Logs) -> list[web.RouteDef]:
    resources = Resources(store, registry, logs)
    return [
        *discovery.routes(),
        *openapi.routes(),
        *reviews.routes(registry),
        web.route("*", "/api/{version}/{path:.+}", resources.handle),
        web.route("*", "/apis/{group}/{version}/{path:.+}", resources.handle),
    ]
