"""On one machine pods' names do not resolve, so those that users wrote become the local address."""

import re
from functools import cached_property

from trainshed.api.objects import Json
from trainshed.jobs.containers import edit_containers
from trainshed.jobs.roster import LOOPBACK, Roster


class Localizer:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._options = roster.gang.policy.host_options

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """Compiling it takes longer than all the rest of a small job's rendering, and few jobs name a host."""
        roster, dialect = self._roster, self._roster.gang.dialect
        kept = "".join(rf"(?<!\S){re.escape(option)}[ =]+\S+|" for option in self._options)
        subdomain = rf"(?:\.{re.escape(dialect.subdomain)})?" if dialect.subdomain else ""
        domain = rf"{subdomain}(?:\.{re.escape(roster.namespace)}(?:\.svc(?:\.cluster\.local)?)?)?"
        # One slash before or a longer word around makes it a file's name; two slashes make it a URL's host.
        start = r"(?:(?<=//)|(?<![\w./-]))"
        host = rf"(?P<host>{re.escape(roster.name)}-[a-z0-9-]+)"
        return re.compile(rf"{kept}{start}{host}{domain}(?![\w.-])(?::(?P<port>[0-9]+))?")

    def spec(self, spec: Json) -> Json:
        return edit_containers(spec, self._container)

    def _container(self, container: Json) -> Json:
        changes: Json = {key: self._words(container[key]) for key in ("command", "args") if container.get(key)}
        if env := container.get("env"):
            changes["env"] = [v | {"value": self._text(v["value"])} if v.get("value") else v for v in env]
        return container | changes

    def _words(self, words: list[str]) -> list[str]:
        pairs = zip(["", *words], words, strict=False)
        return [word if before in self._options else self._text(word) for before, word in pairs]

    def _text(self, text: str) -> str:
        return self._pattern.sub(self._address, text) if f"{self._roster.name}-" in text else text

    def _address(self, match: re.Match[str]) -> str:
        member, port = self._roster.by_hostname.get(match["host"]), match["port"]
        if member is None or self._roster.gang.dialect.dns_name(member.hostname) is None:
            return match[0]
        if port == str(self._roster.gang.policy.ports.get(member.role.name)):
            return self._roster.endpoint(member)
        # A port of the user's own stays: its listener is told it in some way that we cannot see.
        return f"{LOOPBACK}:{port}" if port else LOOPBACK
