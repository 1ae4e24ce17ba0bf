"""A user's annotation names stay text, in SQL, CSV, the terminal and the export."""

import csv
import io
import json

import perfetto
import pytest
from harness import systrace
from harness.trace import Trace

NAMES = [
    b'say "hi", it\'s fine',
    b"two\nlines\tand a tab",
    b"back\\slash \\u0041 %s {}",
    b"\x1b[2J\x1b]0;title\x07",
    b"'); DROP TABLE ops; --",
    "模型 ✓".encode(),
    b"not UTF-8: \xff\xfe",
    b"ok",
]
EXPECTED = [name.decode(errors="replace") for name in NAMES]
QUERY = "SELECT name FROM ops WHERE kind = 'annotation' ORDER BY start_ns"


@pytest.fixture(scope="module")
def capture(cpu_job, tmp_path_factory):
    trace = Trace(tmp_path_factory.mktemp("names"))
    cpu_job.load("eager.mlp")
    with systrace.attach(cpu_job.pid, trace) as capture:
        cpu_job.call("eager.annotate", [name.hex() for name in NAMES])
    return trace, capture


def test_json(capture):
    trace, _ = capture
    assert trace.column(QUERY) == EXPECTED


def test_csv(capture):
    trace, _ = capture
    text = systrace.output("sql", trace.path, QUERY, "--format", "csv")
    assert [row["name"] for row in csv.DictReader(io.StringIO(text))] == EXPECTED


def test_no_control_sequence_reaches_the_terminal(capture):
    trace, process = capture
    table = systrace.output("sql", trace.path, QUERY)
    assert "模型 ✓" in table
    assert not {"\x1b", "\x07"} & set(table + process.summary + str(process.stderr))


def test_export(capture, tmp_path):
    trace, _ = capture
    export = tmp_path / "export.json"
    systrace.output("export", trace.path, "--format", "chrome", "-o", export)
    events = json.loads(export.read_text(encoding="utf-8"))["traceEvents"]
    assert {event.get("name") for event in events} >= set(EXPECTED)
    slices = perfetto.query(export, "SELECT name FROM slice")
    # Perfetto undoes JSON's escapes only in a string that holds a quote.
    shown = {row["name"] for row in slices}
    assert {name if '"' in name else json.loads(f'"{name}"') for name in shown} >= set(EXPECTED)


def test_a_name_that_would_take_hours_to_demangle_stays_as_it_is(trace, tmp_path):
    tangled = (
        "_ZptOppC3IOOOOptOppC3IOOOOptOppC3IOOtOppC3IOOOOptOppC3IOOOOptOppC3IOOOODptDptr3IOOOOptOp"
        "pC3IOOOOptOppC2IOOOODptDptr1pptDpDpt1pptDpDpOODptDptr3IOOOOptOppC3IOOOOptOppC2IOOOODptDp"
        "tr1pOOOptOppC3IOOtOppC3IOOOOptOppC3IOOOOptOppC3IOOOODptDptr3IOOOOptOppC3IOOOOptOppC2IOOO"
        "ODptDptr1pptDpDpt1pptDpDpOODptDptr3IOOOOptOppC3IOOOOptOppC2IOOOODptDptr1pptptDpDpt1pptDp"
        "Dptt"
    )
    kernel = {"ph": "X", "cat": "kernel", "pid": 0, "tid": 7, "dur": 1}
    events = [
        kernel | {"name": name, "ts": 10 + at, "args": {"device": 0, "stream": 7}}
        for at, name in enumerate(["_Z6beforev", tangled, "_Z5afterv"])
    ]
    (tmp_path / "profile.json").write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
    systrace.output("import", tmp_path / "profile.json", "-o", trace.path)
    names = trace.column("SELECT name FROM kernels ORDER BY start_ns")
    assert names == ["before()", tangled, "after()"]
    systrace.output("export", trace.path, "-o", tmp_path / "export.json")
