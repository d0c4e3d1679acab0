"""Reading jobs from a trace: our own CSV, Philly, Helios, or Slurm's `sacct -P`."""

import csv
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from trainshed.api import quantity
from trainshed.simulator import cells

Row = dict[str, str]

REQUIRED = ("submit_time", "duration", "gpus", "queue")
OPTIONAL = ("name", "namespace", "user", "state", "nodes", "cpus", "memory", "priority", "time_limit")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 100
_NOTHING = frozenset(("", "-", "na", "n/a", "nan", "null", "none", "unlimited", "partition_limit"))


class TraceError(Exception):
    pass


class Job(Struct, gc=False):
    """Amounts are for the whole job, and times are whole seconds."""

    name: str
    queue: str
    submit: int
    duration: int
    gpus: int
    namespace: str = ""
    user: str = ""
    nodes: int = 0
    """0 if the trace does not say."""
    millicores: int = 0
    memory: int = 0
    priority: int = 0
    time_limit: int | None = None


class Trace(NamedTuple):
    jobs: list[Job]
    """In order of submission, and then of the file."""
    notes: list[str]


class _Layout(NamedTuple):
    columns: Mapping[str, str]
    """Ours, by the trace's own name."""
    per_second: int = 1
    """The unit of its submission times."""


_OURS = _Layout({name: name for name in (*REQUIRED, *OPTIONAL)})
_PHILLY = _Layout({"timestamp": "submit_time", "duration": "duration", "num_gpus": "gpus", "cluster": "queue"})
# Its `walltime_limit_s` is a copy of the duration, which the scheduler must not see.
_HELIOS = _Layout(
    {"submit_time": "submit_time", "duration_s": "duration", "num_chips": "gpus", "tenant": "queue"}
    | {"job_id": "name", "user": "user", "num_nodes": "nodes"},
    per_second=10**6,
)
_SACCT = _Layout(
    {"submit": "submit_time", "elapsed": "duration", "elapsedraw": "duration", "alloctres": "gpus", "reqtres": "gpus"}
    | {"account": "queue", "partition": "queue", "qos": "queue"}
)


def read(path: str, queues: Container[str], priorities: Mapping[str, int]) -> Trace:
    """`queues` are the names of the LocalQueues, and `priorities` the values of the priority classes."""
    lines = _text(path).splitlines(keepends=True)
    try:
        start, separator, header, layout = _find_header(lines, path)
        rows = _rows(lines, start, separator, header)
        left_out: Counter[str] = Counter()
        if layout is _SACCT:
            rows = _from_sacct(rows, queues, left_out)
        elif layout is _OURS:
            rows = _from_history(rows, left_out)
        else:
            rows = ((line, {ours: row.get(name, "") for name, ours in layout.columns.items()}) for line, row in rows)
        jobs = _jobs(rows, separator, layout.per_second, priorities)
    except cells.CellError as error:
        raise TraceError(f"{path}, line {error.line}: {error}") from error
    if not jobs:
        raise TraceError(f"{path} has a header and no job that ran")
    notes = [f"{path}: left out {number} that {why}" for why, number in left_out.items()]
    if layout is _OURS and (unknown := [name for name in header if name and name not in layout.columns]):
        notes.append(f"{path}: these columns are not read: {', '.join(unknown)}")
    return Trace(sorted(jobs, key=lambda job: job.submit), notes)


def local_queue(queue: str) -> str:
    """The LocalQueue for a trace's queue. Kubernetes' names have no capitals, spaces or underscores."""
    return re.sub(r"[_ ]", "-", queue.lower())


def _text(path: str) -> str:
    try:
        data = Path(path).read_bytes()
        return (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).decode("utf-8-sig")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise TraceError(f"{path} is a damaged gzip file ({error}); copy it again") from error
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise TraceError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error


def _find_header(lines: list[str], path: str) -> tuple[int, str, list[str], _Layout]:
    """Titles and comments may come before it."""
    lacking = list(REQUIRED)
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        for separator in _SEPARATORS:
            header = [re.sub(r"[\s-]+", "_", name.strip("\"' \r\n").lower()) for name in line.split(separator)]
            for layout in (_OURS, _PHILLY, _HELIOS, _SACCT):
                found = {layout.columns.get(name) for name in header}
                missing = [name for name in REQUIRED if name not in found]
                if not missing:
                    if twice := [name for name in layout.columns if header.count(name) > 1]:
                        raise cells.CellError(index + 1, f"there are two columns named {twice[0]}; remove one")
                    return index + 1, separator, header, layout
                lacking = min(lacking, missing, key=len)
    raise TraceError(
        f"{path} has no column for {', '.join(lacking)}. Its header must name {', '.join(REQUIRED)}; "
        "from Slurm, use sacct -aXP -o JobID,User,Account,Submit,Elapsed,AllocTRES,Timelimit"
    )


def _rows(lines: list[str], start: int, separator: str, header: list[str]) -> Iterator[tuple[int, Row]]:
    # sacct quotes nothing, so a quotation mark there is part of a job's name.
    bare = separator == "|" and '"' not in lines[start - 1]
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, quotechar=None if bare else '"')
    try:
        for fields in reader:
            fields = [field.strip() for field in fields]
            if any(fields[len(header) :]):
                raise csv.Error(f"it has {len(fields)} fields and the header {len(header)}; quote any {separator!r}")
            if any(fields) and not (fields[0].startswith("#") and not any(fields[1:])):
                yield start + reader.line_num, dict(zip(header, fields, strict=False))
    except csv.Error as error:
        raise cells.CellError(start + reader.line_num, str(error)) from error


def _from_history(rows: Iterable[tuple[int, Row]], left_out: Counter[str]) -> Iterator[tuple[int, Row]]:
    for line, row in rows:
        if row.get("state") and not row.get("duration"):
            left_out["never started"] += 1
        else:
            yield line, row


def _from_sacct(
    rows: Iterable[tuple[int, Row]], queues: Container[str], left_out: Counter[str]
) -> Iterator[tuple[int, Row]]:
    for line, row in rows:
        name = row.get("jobid") or row.get("jobidraw", "")
        if "." in name:
            continue  # A step of the job above it.
        elapsed = row.get("elapsedraw") or row.get("elapsed", "")
        if row.get("start") in ("None", "Unknown") or (row.get("alloctres") == "" and not elapsed.strip("0:")):
            left_out["never started"] += 1
            continue
        tres = dict(part.partition("=")[::2] for part in (row.get("alloctres") or row.get("reqtres", "")).split(","))
        typed = (int(n) for kind, n in tres.items() if kind.startswith("gres/gpu:") and n.isdecimal())
        names = [row[column] for column in ("account", "partition", "qos") if row.get(column)]
        limit = row.get("timelimitraw", "")
        ours = {
            "name": name,
            "user": row.get("user", ""),
            "queue": next((name for name in names if local_queue(name) in queues), names[0] if names else ""),
            "submit_time": row.get("submit", ""),
            "duration": elapsed,
            "gpus": tres.get("gres/gpu") or str(sum(typed)),
            "nodes": tres.get("node") or row.get("nnodes", ""),
            "cpus": tres.get("cpu", ""),
            "memory": re.sub(r"(?<=[KMGTP])$", "i", tres.get("mem", "")),
            "time_limit": f"{limit}m" if limit.isdecimal() else row.get("timelimit", ""),
        }
        yield line, ours


def _jobs(rows: Iterable[tuple[int, Row]], separator: str, per_second: int, priorities: Mapping[str, int]) -> list[Job]:
    jobs, submitted = [], {}
    for position, (line, row) in enumerate(rows, 1):
        try:
            jobs.append(_job(row, str(position), separator, priorities))
        except ValueError as error:
            raise cells.CellError(line, str(error)) from error
        submitted[line] = row["submit_time"]
    for job, time in zip(jobs, cells.times(submitted, separator, per_second) if jobs else (), strict=True):
        job.submit = time
    return jobs


def _job(row: Row, position: str, separator: str, priorities: Mapping[str, int]) -> Job:
    def cell[T](column: str, parse: Callable[[str, str], T]) -> T | None:
        text = row.get(column)
        if not text or (column in OPTIONAL and text.lower() in _NOTHING):
            return None
        try:
            return parse(text, separator)
        except ValueError as error:
            raise ValueError(f"{column}: {error}") from error

    def priority(text: str, separator: str) -> int:
        if text in priorities:
            return priorities[text]
        if not re.match(r"[-+]?\d", text):
            raise ValueError(f"{text!r} is neither a number nor one of the priority classes: {', '.join(priorities)}")
        return round(cells.number(text, separator))

    if empty := [column for column in REQUIRED if not row.get(column)]:
        raise ValueError(f"{empty[0]} is empty; fill it in, or remove the row")
    return Job(
        name=_unescaped(row.get("name", "")) or position,
        queue=row["queue"],
        submit=0,
        duration=cell("duration", cells.seconds) or 0,
        gpus=cell("gpus", cells.count) or 0,
        namespace=row.get("namespace", ""),
        user=_unescaped(row.get("user", "")),
        nodes=cell("nodes", cells.count) or 0,
        millicores=cell("cpus", lambda text, separator: _amount(text, separator, "cpu")) or 0,
        memory=cell("memory", lambda text, separator: _amount(text, separator, "memory")) or 0,
        priority=cell("priority", priority) or 0,
        time_limit=cell("time_limit", cells.seconds) or None,
    )


def _amount(text: str, separator: str, resource: str) -> int:
    return quantity.parse(text if text[-1].isalpha() else cells.number(text, separator), resource)


def _unescaped(text: str) -> str:
    """An export puts an apostrophe before whatever a spreadsheet would take for a formula."""
    return text[1:] if text.startswith(("'=", "'+", "'-", "'@")) else text
