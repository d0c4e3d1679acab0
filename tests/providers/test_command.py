"""A site's own programs."""

import json

import pytest

from tests.providers.builders import JOIN_TOKEN, LABELS, SCRIPT, powers, script_of, supplier
from trainshed.providers import Power, ProviderError, command


@pytest.fixture
def site(tmp_path):
    """A supplier whose one program has this body."""
    folder = tmp_path / "programs"
    folder.mkdir()

    def make(body, program="site", programs=folder):
        (folder / "site").write_text(f"#!/bin/sh\ncd {tmp_path}\n{body}\n")
        (folder / "site").chmod(0o755)
        settings = {verb: [program, verb, "$(touch run); *"] for verb in ("launch", "list", "end")}
        return supplier("command", settings, {"API_KEY": "hunter2"}, programs=programs)

    return make


async def test_launch_gets_arguments_variables_and_the_script(site, tmp_path, monkeypatch):
    monkeypatch.setenv("OPERATORS_OWN", "private")

    await site('printf "%s\\n" "$@" > arguments; env > variables; cat > script').launch("gpu-1", LABELS, SCRIPT)

    assert (tmp_path / "arguments").read_text().splitlines() == ["launch", "$(touch run); *", "gpu-1"]
    assert (tmp_path / "script").read_text() == script_of("gpu-1")
    variables = dict(line.split("=", 1) for line in (tmp_path / "variables").read_text().splitlines())
    assert variables["TRAINSHED_NODE_LABELS"] == "trainshed.dev/pool=gpu,trainshed.dev/machine=gpu-1"
    assert [variables[name] for name in ("TRAINSHED_CLUSTER", "TRAINSHED_POOL", "API_KEY")] == [
        "cluster-1",
        "gpu",
        "hunter2",
    ]
    assert "OPERATORS_OWN" not in variables


async def test_only_our_machines_are_listed_and_ended(site, tmp_path):
    ours = {"cluster": "cluster-1", "pool": "gpu"}
    listed = [ours | {"name": "a"}, ours | {"name": "b", "state": "reclaimed"}, ours | {"name": "c", "cluster": "2"}]
    source = site(f"[ $1 = list ] && echo '{json.dumps(listed)}' || echo $3 > ended")

    assert await powers(source) == {"a": [Power.RUNNING], "b": [Power.RECLAIMED]}
    await source.end((await source.list())["b"][0])
    assert (tmp_path / "ended").read_text() == "b\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"programs": None}, "start it with --pool-programs"),
        ({"program": "/bin/true"}, "there is no program /bin/true in"),
        ({"program": "../programs/site"}, "give the name of a file in that folder"),
        ({"body": "echo '[{}]'"}, 'site must print a JSON list of objects with "name"'),
        ({"body": "exit 3"}, "site exited with code 3$"),
    ],
)
async def test_what_cannot_be_run_or_read_is_explained(site, options, message):
    with pytest.raises(ProviderError, match=message):
        await site(**{"body": "echo []"} | options).list()


async def test_a_program_that_hangs_is_ended(site, monkeypatch):
    monkeypatch.setattr(command, "TIMEOUT", 0.1)

    with pytest.raises(ProviderError, match="site did not finish within"):
        await site("sleep 600").list()


async def test_an_error_that_quotes_secrets_loses_them(site):
    with pytest.raises(ProviderError, match="code 1: denied for") as raised:
        await site("echo denied for $API_KEY: $(cat) >&2; exit 1").launch("gpu-1", LABELS, SCRIPT)

    assert "hunter2" not in str(raised.value) and JOIN_TOKEN not in str(raised.value)
