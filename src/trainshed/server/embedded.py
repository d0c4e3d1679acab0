"""Puts the embedded server together, and runs it until it is told to stop."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from msgspec.structs import replace

from trainshed.api import configuration
from trainshed.cluster.store import Store
from trainshed.controllers.admission import AdmissionController
from trainshed.controllers.events import Recorder
from trainshed.controllers.gangs import GangController
from trainshed.controllers.intake import IntakeController
from trainshed.controllers.pools import PoolController
from trainshed.controllers.teams import BalanceController
from trainshed.files import socket_address
from trainshed.home import HomeError
from trainshed.node.agent import Agent
from trainshed.node.folders import Folders
from trainshed.node.machine import Machine
from trainshed.node.planner import Planner
from trainshed.node.site import LocalSite
from trainshed.server import rest
from trainshed.server.commands import Commands
from trainshed.server.credentials import Credentials
from trainshed.server.dashboard import local, passes
from trainshed.server.dashboard.routes import application
from trainshed.server.desk import Desk
from trainshed.server.dormancy import DormancyReporter
from trainshed.server.identity import USER, Identities
from trainshed.server.metrics import Metrics
from trainshed.server.policy import ServerPolicy
from trainshed.server.registry import Registry
from trainshed.server.reports import REPORT_PATH, report_files
from trainshed.server.retention import Checkpoints, Retention
from trainshed.server.seed import seed
from trainshed.server.settings import Settings
from trainshed.server.shelving import Shelver
from trainshed.server.usage import Archive

log = logging.getLogger(__name__)

LARGEST_BATCH = 64 << 20

_PROBES = ("/healthz", "/livez", "/readyz")


async def serve(home: Path, settings: Settings, on_ready: Callable[[str], None]) -> None:
    """The caller holds the home's lock. Running jobs go on after this returns."""
    _prepare_process()
    stop = asyncio.Event()
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(signum, stop.set)

    async with AsyncExitStack() as stack:
        store = Store(home / "store.db")
        stack.callback(store.close)
        tcp = stack.enter_context(_tcp_listener(settings))
        port = tcp.getsockname()[1]
        replace(settings, last_port=port).save(home)
        url = f"https://127.0.0.1:{port}"

        identities = Identities(store, system=settings.system, admin_group=settings.admin_group)
        credentials = Credentials(home / "tls.pem")
        machine = Machine.measure(home, declared_gpus=settings.gpus, declared_cpus=settings.cpus)
        seed(store, machine, identities.owner.name)

        recorder, folders = Recorder(store), Folders(home, settings.system)
        options = (
            configuration.load(settings.configuration)[0] if settings.configuration else configuration.Configuration()
        )
        admission = AdmissionController(store, options, recorder)
        path = f"{Path(sys.executable).parent}:{os.defpath}"
        planner = Planner(store, folders, machine.cgroups, identities.is_admin, url + REPORT_PATH, path)
        agent = Agent(store, folders, planner, partial(report_files, credentials, url + REPORT_PATH))
        gangs = GangController(store, LocalSite(store), recorder)
        quotas = (PoolController(store), BalanceController(store), DormancyReporter(store))
        retention = Retention(store, settings.retention)
        loops = (store, recorder, *quotas, IntakeController(store, recorder), admission, gangs, agent, retention)

        registry = Registry(store, ServerPolicy(store, identities.is_admin))
        desk = Desk(store, registry, admission)
        commands = Commands(store, desk, Checkpoints(store, folders), identities, credentials, url, stop)
        app = web.Application(middlewares=[rest.errors, _identifying(identities)], client_max_size=LARGEST_BATCH)
        app.add_routes([*commands.routes(), *rest.routes(store, registry, agent.logs)])
        app.add_routes([web.get("/metrics", Metrics(store).handle), *(web.get(path, _healthy) for path in _PROBES)])
        app.add_subapp(passes.ROOT, application(local.backend(store, identities, admission, desk, agent.logs)))
        Archive(store)
        Shelver(store)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()

        tasks: list[asyncio.Task[object]] = [asyncio.create_task(loop.run()) for loop in loops]
        stack.push_async_callback(_cancel, tasks)
        stack.push_async_callback(store.durable)
        stack.push_async_callback(runner.cleanup)
        await store.durable()  # A server that cannot write takes no request.
        await web.SockSite(runner, tcp, ssl_context=credentials.tls).start()
        await web.SockSite(runner, _unix_listener(home, settings), backlog=1024).start()
        gc.freeze()
        on_ready(f"{len(machine.devices)} GPUs and {machine.cpus} CPUs, at {url}, with state in {home}")

        tasks.append(asyncio.create_task(stop.wait()))
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
        # With no socket, waiting clients know that this was no crash, and start no other server.
        (home / "socket").unlink()


async def _healthy(_: web.Request) -> web.Response:
    """A server that cannot store or decide exits, so one that answers is well."""
    return web.Response(text="ok")


async def _cancel(tasks: list[asyncio.Task[object]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await asyncio.get_running_loop().shutdown_default_executor()


def _prepare_process() -> None:
    os.umask(0o077)
    os.chdir("/")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Objects are many, long-lived and free of cycles, so frequent collections only walk them for nothing.
    gc.set_threshold(50_000, 20, 100)
    # A commit's thread needs the interpreter's lock several times, and every reply waits for it.
    sys.setswitchinterval(0.0005)


def _identifying(identities: Identities) -> Middleware:
    @web.middleware
    async def identify(request: web.Request, handler: Handler) -> web.StreamResponse:
        # Reports take a job's token, and the dashboard signs browsers in by itself.
        if request.path in (REPORT_PATH, *_PROBES) or len(request.match_info.apps) > 1:
            return await handler(request)
        with identities.identified(request) as request[USER]:
            return await handler(request)

    return identify


def _tcp_listener(settings: Settings) -> socket.socket:
    if not settings.port:
        with suppress(OSError):
            return socket.create_server(("127.0.0.1", settings.last_port))
    try:
        return socket.create_server(("127.0.0.1", settings.port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise HomeError(f"cannot listen on port {settings.port}: {cause}; use `trainshed serve --port 0`") from error


def _unix_listener(home: Path, settings: Settings) -> socket.socket:
    (home / "socket").unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with socket_address(home) as address:
        listener.bind(address)
        if settings.system:
            os.chmod(address, 0o666)
    return listener
