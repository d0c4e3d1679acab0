"""Signing in, and the answer to each address."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from trainshed.api.errors import ApiError, Forbidden, Unauthorized
from trainshed.api.objects import Json
from trainshed.cluster.interface import Cluster
from trainshed.controllers.admission import AdmissionController
from trainshed.server import access, views
from trainshed.server.dashboard import pages, passes
from trainshed.server.dashboard.pages import Line
from trainshed.server.dashboard.passes import ROOT
from trainshed.server.dashboard.rendering import job_url, render
from trainshed.server.identity import User
from trainshed.server.orders import Verb

LOG_LINES = 200

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_SIGN_IN = "Run `trainshed dashboard` in a terminal, and open the link that it gives."
_USER = web.RequestKey("viewer", User)


@dataclass(frozen=True)
class Backend:
    """What the embedded server and the operator each provide."""

    cluster: Cluster
    key_of: Callable[[str], bytes]
    """What a user's passes are signed with. Changing it signs them out."""
    user: Callable[[str], User | None]
    admission: Callable[[], AdmissionController]
    order: Callable[[User, Json, Verb], Awaitable[None]]
    log: Callable[[str, str, str, int], Awaitable[bytes]]
    """The last lines of a container: from the namespace, the pod's name, the container's, and how many."""
    settled: Callable[[], Awaitable[None]]
    """Returns once what has been read and written is safe to show."""


def application(backend: Backend) -> web.Application:
    """To be mounted at ROOT. It does its own signing in."""
    dashboard = _Dashboard(backend)
    job = "/{seat}/jobs/{namespace}/{kind}/{name}"
    app = web.Application(middlewares=[dashboard.guard])
    app.add_routes(
        [
            web.static("/static", Path(__file__).with_name("static"), name="static"),
            web.get("/sign-in", dashboard.sign_in, name="entrance"),
            web.get("/{seat}/", dashboard.overview),
            web.get("/{seat}/jobs", dashboard.jobs),
            web.get(job, dashboard.job),
            web.post(job + "/{verb:hold|release|cancel}", dashboard.order),
            web.get("/{seat}/pools", dashboard.pools),
            web.get("/{seat}/usage", dashboard.usage),
        ]
    )
    return app


class _Dashboard:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._cluster = backend, backend.cluster

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.match_info.route.name not in ("entrance", "static"):
                request[_USER] = self._viewer("session", request.cookies.get(_cookie(request), ""))
            response = await handler(request)
        except ApiError as error:
            response = _html(render("refusal", message=str(error), code=error.code), error.code)
        await self._backend.settled()
        response.headers.update(_HEADERS)
        return response

    def _viewer(self, purpose: passes.Purpose, text: str) -> User:
        name = passes.holder(purpose, text, self._backend.key_of, time.time())
        if name and (user := self._backend.user(name)):
            return user
        raise Unauthorized(("This link has expired. " if purpose == "link" else "") + _SIGN_IN)

    def _seat(self, user: User) -> str:
        """Where this user's pages are, and the only path to which their cookie is sent.

        Cookies go to every port of a host. Another user's local server cannot guess this path, so it never gets one.
        """
        return f"{ROOT}/{passes.signature(self._backend.key_of(user.name), 'seat', user.name)[:24]}"

    def _form_token(self, request: web.Request) -> str:
        """Another user's page on this host is the same site to a browser. It cannot read this."""
        return passes.signature(self._backend.key_of(request[_USER].name), "form", request.cookies[_cookie(request)])

    def _page(self, request: web.Request, name: str, **facts: object) -> web.Response:
        user = request[_USER]
        return _html(render(name, user=user, root=self._seat(user), form_token=self._form_token(request), **facts))

    async def sign_in(self, request: web.Request) -> web.Response:
        user = self._viewer("link", request.query.get("pass", ""))
        session = passes.issue("session", user.name, self._backend.key_of(user.name), time.time())
        seat = self._seat(user)
        response, lifetime = _redirect(f"{seat}/"), passes.LIFETIMES["session"]
        response.set_cookie(
            _cookie(request), session, max_age=lifetime, path=seat, secure=True, httponly=True, samesite="Lax"
        )
        return response

    async def overview(self, request: web.Request) -> web.Response:
        line = await Line.of(self._backend.admission())
        facts = pages.overview(self._cluster, request[_USER], line, time.time())
        return self._page(request, "overview", **facts)

    async def jobs(self, request: web.Request) -> web.Response:
        number = request.query.get("page", "1")
        page = max(1, int(number)) if number.isdecimal() and len(number) < 9 else 1
        ended, line = request.query.get("show") == "ended", await Line.of(self._backend.admission())
        facts = await pages.jobs(self._cluster, request[_USER], line, ended, page, time.time())
        return self._page(request, "jobs", **facts)

    def _named_job(self, request: web.Request) -> Json:
        named = request.match_info
        return views.find_job(self._cluster, named["namespace"], f"{named['kind']}/{named['name']}")

    async def job(self, request: web.Request) -> web.Response:
        job, user = self._named_job(request), request[_USER]
        detail = await views.why(self._cluster, job, self._backend.admission().why, time.time())
        detail = access.shown_job(user, detail)
        is_theirs = access.controls(user, job)
        facts = pages.job(detail, request.query.get("pod"), time.time())
        logs = {}
        for container in facts["pod"]["containers"] if is_theirs and facts["pod"] else ():
            data = await self._backend.log(detail["namespace"], facts["pod"]["name"], container, LOG_LINES)
            logs[container] = pages.as_shown_by_a_terminal(data)
        return self._page(request, "job", logs=logs, is_theirs=is_theirs, **facts)

    async def order(self, request: web.Request) -> web.Response:
        if not passes.same(str((await request.post()).get("token", "")), self._form_token(request)):
            raise Forbidden("This did not come from the dashboard's own page. Go back, reload, and try again.")
        job = self._named_job(request)
        verb: Verb = request.match_info["verb"]  # type: ignore[assignment]
        await self._backend.order(request[_USER], job, verb)
        return _redirect(self._seat(request[_USER]) + job_url(views.job_row(job, None, time.time())))

    async def pools(self, request: web.Request) -> web.Response:
        return self._page(request, "pools", **pages.pools(self._cluster, request[_USER]))

    async def usage(self, request: web.Request) -> web.Response:
        period = request.query.get("period", "")
        return self._page(request, "usage", **await pages.usage(self._cluster, period, time.time()))


def _cookie(request: web.Request) -> str:
    """Two servers on one host must not sign each other's users out."""
    return f"__Secure-trainshed-{request.url.port}"


def _html(text: str, code: int = 200) -> web.Response:
    return web.Response(body=text.encode(errors="replace"), status=code, content_type="text/html", charset="utf-8")


def _redirect(location: str) -> web.Response:
    return web.Response(status=303, headers={"Location": location})
