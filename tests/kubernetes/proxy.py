"""A way to the test cluster's API server on which things go wrong. It adds no credentials of its own."""

import asyncio
import json
import socket
import ssl
import threading
from contextlib import contextmanager, suppress

import aiohttp
from aiohttp import web

from trainshed.cluster.kubernetes import credentials

EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired", "message": "too old"}}


class Proxy:
    def __init__(self, cluster, kubeconfig, listener):
        self.kubeconfig, self._upstream, self._listener = (
            kubeconfig,
            credentials.load(str(cluster.kubeconfig)),
            listener,
        )
        self.host, self.port = listener.getsockname()
        config = json.loads(cluster.kubeconfig.read_text())
        config["clusters"][0]["cluster"]["server"] = f"https://{self.host}:{self.port}"
        kubeconfig.write_text(json.dumps(config))
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(*(cluster.folder / f"testcluster-data/pki/server.{part}" for part in ("crt", "key")))
        self.deaf = ()
        """Watches of these resources stay open and carry nothing."""
        self.down = False
        """Every connection is cut, as while the server restarts."""
        self.trouble = lambda method, path: None
        """May answer "lose", to lose the reply to a request that was carried out, or "throttle"."""
        self.writes = []
        self._expiries = 0

    def expire_watches(self):
        """End every watch with a 410, and hear again."""
        self._expiries += 1
        self.deaf = ()

    async def serve(self, started, stop):
        app = web.Application()
        app.add_routes([web.route("*", "/{path:.*}", self._forward)])
        runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, self._listener, ssl_context=self._tls).start()
        async with aiohttp.ClientSession() as self._session:
            started.set()
            await asyncio.to_thread(stop.wait)
            await runner.cleanup()

    async def _forward(self, request):
        trouble = self.trouble(request.method, request.path)
        if trouble == "throttle":
            return web.Response(status=429, headers={"Retry-After": "0"}, text="Too many requests")
        if self.down:
            return _cut(request)
        if request.method != "GET":
            self.writes.append((request.method, request.path))
        headers = {"Content-Type": request.content_type, "Authorization": request.headers["Authorization"]}
        options = {"data": await request.read(), "headers": headers}
        url = self._upstream.server + request.raw_path
        async with self._session.request(request.method, url, ssl=self._upstream.ssl, **options) as reply:
            if "watch" in request.query and reply.ok:
                return await self._relay(request, reply)
            body = await reply.read()
        return _cut(request) if trouble == "lose" else web.Response(status=reply.status, body=body)

    async def _relay(self, request, reply):
        response, expiries, deaf = web.StreamResponse(), self._expiries, False
        await response.prepare(request)
        while not self.down and expiries == self._expiries:
            chunk = b""
            with suppress(TimeoutError):
                async with asyncio.timeout(0.1):
                    chunk = await reply.content.readany()
            if deaf := deaf or request.path.rpartition("/")[2] in self.deaf:
                await asyncio.sleep(0.1)
            elif chunk:
                await response.write(chunk)
            elif reply.content.at_eof():
                return response
        if self.down:
            return _cut(request)
        await response.write(json.dumps(EXPIRED).encode() + b"\n")
        return response


def _cut(request):
    request.transport.abort()
    return web.Response()


@contextmanager
def proxied(cluster, folder, *, for_pods=False):
    listener = cluster.listener_for_pods() if for_pods else socket.create_server(("127.0.0.1", 0))
    proxy, started, stop = Proxy(cluster, folder / "proxied", listener), threading.Event(), threading.Event()
    thread = threading.Thread(target=asyncio.run, args=[proxy.serve(started, stop)])
    thread.start()
    try:
        assert started.wait(30)
        yield proxy
    finally:
        stop.set()
        thread.join()
