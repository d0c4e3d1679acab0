"""What the operator listens for: the kubelet's probes, and the reports of running jobs."""

import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from trainshed.cluster.kubernetes.cluster import KubernetesCluster
from trainshed.operator.tokens import PodTokens
from trainshed.server import rest
from trainshed.server.identity import bearer_token
from trainshed.server.reports import REPORT_PATH, receive_report

PROGRESS_PACE = 10.0
"""Seconds between writes of a job's progress. Jobs may report it every second, and each costs two."""


def probes(is_ready: Callable[[], bool]) -> web.Application:
    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def ready(_: web.Request) -> web.Response:
        return web.Response(text="ok") if is_ready() else web.Response(status=503, text="starting")

    app = web.Application()
    app.add_routes([web.get("/healthz", alive), web.get("/readyz", ready)])
    return app


def reports(cluster: KubernetesCluster) -> web.Application:
    """Any replica takes them: a report decides nothing, and its write is checked against the Workload's version."""
    tokens = PodTokens(cluster)

    async def report(request: web.Request) -> web.Response:
        await receive_report(cluster, await tokens.holder(bearer_token(request)), request, PROGRESS_PACE)
        return web.json_response({})

    app = web.Application(middlewares=[rest.errors])
    app.add_routes([web.post(REPORT_PATH, report)])
    return app


@asynccontextmanager
async def serving(
    app: web.Application, host: str | None, port: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """With no host, on every address."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, ssl_context=tls).start()
        yield
    finally:
        await runner.cleanup()
