"""The templates, and what they may call. Everything that they insert is escaped."""

from functools import cache
from urllib.parse import quote

lazy import jinja2

from trainshed.api import duration
from trainshed.api.objects import Json
from trainshed.server.dashboard.passes import ROOT


def job_url(job: Json) -> str:
    steps = (job["namespace"], job["kind"].lower(), job["name"])
    return "/jobs/" + "/".join(quote(step, safe="") for step in steps)


def render(page: str, **facts: object) -> str:
    return _templates().get_template(f"{page}.html").render(page=page, **facts)


@cache
def _templates() -> jinja2.Environment:

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"root": ROOT, "static": f"{ROOT}/static"}
    environment.filters |= {"job_url": job_url, "span": duration.brief}
    return environment
