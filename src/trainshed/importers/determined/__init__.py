"""Determined's master.yaml: in its current format, with older key names, or in the format from before pools."""

from collections.abc import Mapping, Sequence

from trainshed.api.objects import Json
from trainshed.importers.determined.migration import modernised
from trainshed.importers.determined.pools import pool_objects
from trainshed.importers.determined.site import read_site
from trainshed.importers.files import read_configuration
from trainshed.importers.objects import DEFAULT, with_namespaces
from trainshed.importers.report import Imported, Report

_FILE = "master.yaml"


def convert(
    data: bytes, source: str, gpus: Mapping[str | None, int] | None = None, namespaces: Sequence[str] = (DEFAULT,)
) -> Imported:
    """Raises Refused.

    `gpus` divides one machine between the fixed pools, where None stands for the main one. Each of `namespaces` gets
    the Secrets that jobs need.
    """
    report = Report(source)
    site = read_site(modernised(read_configuration(data, _FILE, report), report), report)
    return report.finish(with_namespaces(list(pool_objects(site, gpus or {}, namespaces, report))))


def migrate(data: bytes, source: str) -> tuple[Json, list[str]]:
    """The configuration in Determined's current format, secrets and all, and notes. Raises Refused."""
    report = Report(source)
    config = modernised(read_configuration(data, _FILE, report), report)
    # Checked as for an import, whose notes are beside the point here.
    site = read_site(config, report.aside())
    for pool in site.pools:
        if pool.scheduler.type == "round_robin":
            report.note(f"pool {pool.name}", "Determined has refused round_robin since 0.34; use priority there")
    return config, report.notes()
