import json
import os
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainshed.api import manifests
from trainshed.api.manifests import ManifestError

CLEAN = "kind: Job\nmetadata:\n  name: é😀\n"
JOB = {"kind": "Job", "metadata": {"name": "é😀"}}


def parsed(data):
    return [m.document for m in manifests.parse(data.encode() if isinstance(data, str) else data, "jobs.yaml")]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        f"---\n# nothing\n---\n{CLEAN}---\n",
        json.dumps(JOB, indent="\t"),
        json.dumps({"kind": "List", "items": [JOB]}).encode("utf-8-sig"),
        "<<: [&a {kind: Job}, {kind: Pod, metadata: {}}, *a]\nmetadata: {name: é😀}",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(saved):
    assert parsed(saved) == [JOB]


@pytest.mark.parametrize("text", ["2026-01-31", "1e3", "010", "1:30", "1_000", ".nan", "1.0e999", "="])
def test_what_yaml_would_misread_stays_as_typed(text):
    assert parsed(f"value: {text}") == [{"value": text}]


def test_a_file_mode_is_octal_and_a_key_is_always_text():
    assert parsed("defaultMode: 0644\non: yes\n1: 2.5") == [{"defaultMode": 0o644, "on": True, "1": 2.5}]


def multiplying(levels, width):
    return "a0: &a0 x\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * width}]\n" for n in range(1, levels))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", r'jobs.yaml:3: "a" is given twice'),
        ('{\n\t"a": 1,\n\t"a": 2\n}', r'jobs.yaml:3: "a" is given twice'),
        ("a:\n\tb: 1", "jobs.yaml:2: .*spaces, not tabs"),
        ("```yaml\na: 1\n```", "jobs.yaml:1: .*Markdown"),
        ("a:\N{NO-BREAK SPACE}1\nb: 2", "jobs.yaml:2: .*no-break space"),
        ("a: 1\n  b: 2", "jobs.yaml:2: .*indentation"),
        ("a: &a [*a]", r"jobs.yaml:1: \*a refers to no finished"),
        (multiplying(20, 9), "jobs.yaml:8: .*aliases"),
        ("---\n".join([multiplying(7, 9)] * 10), r"jobs.yaml:\d+: this file's aliases stand for over 64 MiB"),
        (multiplying(500, 1), "jobs.yaml:101: .*nested"),
        ("a: " + "[" * 50_000, "jobs.yaml:1: .*nest(ed|ing)"),
        ('{"a":' * 5000 + "1" + "}" * 5000, "jobs.yaml:1: .*nest(ed|ing)"),
        ("a: 1\n---\njust words", "jobs.yaml:3: a manifest is a mapping"),
        ("a: !!python/name:os.getcwd ''", "jobs.yaml:1: the tag"),
        (r'{"a": "\ud800"}', "jobs.yaml:1: .*Unicode"),
        ("a: é".encode("latin-1"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_line(text, message):
    with pytest.raises(ManifestError, match=message):
        parsed(text)


def test_a_folder_gives_its_manifests_in_order_with_their_lines(tmp_path):
    (tmp_path / "b.yml").write_text("# two jobs\na: 1\n---\na: 2\n")
    (tmp_path / "a.json").write_text('{"a": 0}')
    (tmp_path / "notes.txt").write_text("words")
    os.mkfifo(tmp_path / "pipe.yaml")
    sources = [m.source.removeprefix(f"{tmp_path}/") for m in manifests.read(str(tmp_path))]
    assert sources == ["a.json:1", "b.yml:2", "b.yml:4"]
    with pytest.raises(ManifestError, match=r"cannot read .*missing"):
        manifests.read(str(tmp_path / "missing"))
    (tmp_path / "c.yaml").symlink_to("gone")
    with pytest.raises(ManifestError, match=r"cannot read .*c\.yaml"):
        manifests.read(str(tmp_path))


PIECES = [*"a1:-[]{},'\"\n\t |?!%#\\", ": ", "&a ", "*a ", "<<: ", "---\n", "!!int ", "kind: List\n", "items: "]


@settings(max_examples=500, deadline=None, database=None, derandomize=True)
@given(st.lists(st.sampled_from(PIECES)).map("".join) | st.binary(max_size=20))
def test_any_bytes_give_json_mappings_or_a_manifest_error(data):
    with suppress(ManifestError):
        for doc in parsed(data):
            assert json.loads(json.dumps(doc, allow_nan=False)).keys() == doc.keys()
