"""A container's probes, as commands for its supervisor."""

import json

from trainshed.api.objects import Json
from trainshed.node.environment import LOOPBACK
from trainshed.node.plan import CannotStart, Probe, bare_program

_STARTING_PYTHON = 1.0
"""Seconds added to a network probe's timeout, which is meant for the server's answer alone."""


def probe_of(container: Json, field: str) -> Probe | None:
    """Raises CannotStart."""
    probe = container.get(field)
    if not probe:
        return None
    command = probe.get("exec", {}).get("command")
    return Probe(
        argv=command or [*bare_program("knock"), json.dumps(_address(container, probe))],
        in_container=bool(command),
        delay=probe.get("initialDelaySeconds") or 0,
        period=probe.get("periodSeconds") or 10,
        timeout=(probe.get("timeoutSeconds") or 1) + (0 if command else _STARTING_PYTHON),
        successes=probe.get("successThreshold") or 1,
        failures=probe.get("failureThreshold") or 3,
    )


def _address(container: Json, probe: Json) -> Json:
    action: Json = probe.get("tcpSocket") or probe["httpGet"]
    if "httpGet" in probe:
        action = action | {"path": "/" + (action.get("path") or "").removeprefix("/")}
    if isinstance(port := action["port"], str):
        named = {entry.get("name"): entry["containerPort"] for entry in container.get("ports") or ()}
        if port not in named:
            raise CannotStart(f'a probe of container {container["name"]} names "{port}", which is not among its ports')
        port = named[port]
    return action | {"host": action.get("host") or LOOPBACK, "port": port}
