"""The same two jobs, as each kind of trace and each spreadsheet writes them."""

import gzip
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.simulator.builders import Desk, manifests

CLEAN = "submit_time,duration,gpus,queue\n0,3600,2,a\n60,90,1,b\n"
SAME = {
    "gzip": gzip.compress(CLEAN.encode()),
    "excel": "\ufeffJobs;;;\r\n;;;\r\n Submit Time ;Duration;GPUs;Queue;\r\n0;3.600,0;2;a;\r\n\r\n60;90,0;1;b;\r\n",
    "thousands": 'submit_time,duration,gpus,queue\n0,"3,600",2.0,a\n6E+01,90,1,b\n',
    "units": "queue\tgpus\tduration\tsubmit_time\n"
    "a\t2\t1h\t2026-01-31T23:59:30+01:00\nb\t1\t0:01:30\t2026-01-31T23:00:30Z",
    "us-dates": "submit_time,duration,gpus,queue\n1/31/2026 23:59,3600,2,a\n2/1/2026 0:00,90,1,b\n",
    "philly": "timestamp,duration,num_gpus,gpu_time,cluster\n"
    "2017-10-09 07:00:00,3600.0,2,7200.0,a\n2017-10-09 07:01:00,90.0,1,90.0,b\n",
    "helios": "# a comment\njob_id,tenant,submit_time,num_chips,num_nodes,duration_s,walltime_limit_s\n"
    "1,A,0,2,1,3600.0,1\n2,B,60000000,1,1,90.0,1\n",
    "sacct": "JobID|JobName|Account|Partition|Submit|Elapsed|AllocTRES|Timelimit\n"
    '1|"x|other|a|2026-01-05T10:00:00|01:00:00|billing=4,cpu=4,gres/gpu=2,mem=16G,node=1|1-00:00:00\n'
    "1.batch|batch|other||2026-01-05T10:00:00|01:00:00|cpu=4,gres/gpu=2|\n"
    "2|y|b|gpu|2026-01-05T10:01:00|00:01:30|gres/gpu:a100=1,node=1|UNLIMITED\n"
    "3|z|b|gpu|2026-01-05T10:02:00|00:00:00||UNLIMITED\n",
}


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path, manifests([8], a=4, b=4))


@pytest.mark.parametrize("form", SAME)
def test_reads_the_same(desk, form):
    desk.run(SAME[form])

    assert [row.lower() for row in desk.attempts] == ["1,a,2,0,0,3600,finished", "2,b,1,60,60,150,finished"]


def test_rows_need_not_be_sorted(desk):
    desk.run("submit_time,duration,gpus,queue\n60,90,8,a\n0,100,8,a\n")

    assert desk.attempts == ["2,a,8,0,0,100,finished", "1,a,8,60,100,190,finished"]


@pytest.mark.parametrize(
    ("trace", "message"),
    [
        (CLEAN + "\n5,soon,1,a\n", "line 5: duration: 'soon' is not a duration"),
        (CLEAN + "5,10,1.5,a\n", "line 4: gpus: '1.5' must be a whole number"),
        (CLEAN + "5,-10,1,a\n", "line 4: duration: '-10' must be from 0"),
        (CLEAN + "5,10,1\n", "line 4: queue is empty"),
        (CLEAN + "5,10,1,a,b\n", "line 4: it has 5 fields"),
        (CLEAN + "today,10,1,a\n", "line 4: 'today' is not a number"),
        ("submit_time,duration,gpus,queue\n1/2/2026,1,1,a\n1/3/2026,1,1,a\n", "line 3: '1/3/2026' may have the day"),
        ("submit_time;duration;gpus;queue\n0;1.234;1;a\n", "line 2: duration: '1.234' may have thousands"),
        ("submit_time,duration,gpus,queue\n46035.4,1,1,a\n", "line 2: '46035.4' looks like a spreadsheet's number"),
        ("submit_time,duration,queue\n0,1,a\n", "has no column for gpus"),
        ("submit_time,duration,gpus,queue\n", "no job"),
        (gzip.compress(CLEAN.encode())[:-9], "damaged gzip"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(desk, trace, message):
    assert message in desk.run(trace, code=1).stderr


PIECES = [
    *"019.,:;|-+/e \t\n\r\"'#\0ahdK\N{ARABIC-INDIC DIGIT THREE}\N{SUPERSCRIPT TWO}",
    *("9" * 18, "9" * 5000, "1e18", "1e99", "nan", "inf", "00:00:00", "0001-01-01", "9999-12-31", "T", "Z", "1/2/2026"),
    *("Gi", "gres/gpu=", "gres/gpu:a=", "mem=", "node=", "cpu="),
]
FULL = "submit_time,duration,gpus,queue,name,user,nodes,cpus,memory,priority,time_limit\n0,60,2,a,x,ada,1,4,1Gi,5,1h\n"
FORMS = [FULL, *(text for text in SAME.values() if isinstance(text, str))]


@st.composite
def spoilt(draw):
    """A good trace with junk in some of its cells."""
    parts = re.split(r"([,;|\t\n=])", draw(st.sampled_from(FORMS)))
    for _ in range(draw(st.integers(1, 3))):
        cell = 2 * draw(st.integers(len(parts) // 5, len(parts) // 2))
        parts[cell] = "".join(draw(st.lists(st.sampled_from([*PIECES, parts[cell]]), max_size=4)))
    return "".join(parts)


@settings(max_examples=300, deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(spoilt() | st.binary(max_size=30).map(b"\x1f\x8b".__add__))
def test_any_trace_is_replayed_or_refused_in_words(desk, trace):
    result = desk.run(trace, code=None)

    assert result.exit_code == 0 or "Error: " in result.stderr
