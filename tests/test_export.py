"""`systrace export` as a user runs it. Selections of a real capture are held against SQL."""

import gzip
import json
import os
import pty
import signal
import subprocess
from collections import Counter
from decimal import Decimal

import perfetto
import pytest
from harness import systrace
from perfetto.timeline import Timeline

from jobs.process import wait_until

LINKED = """
    SELECT c.start_ns AS call, w.start_ns AS work
    FROM gpu_work w JOIN runtime_calls c ON c.id = w.call_id"""


@pytest.fixture
def capture(attached_gpu_capture):
    return attached_gpu_capture[0]


@pytest.fixture
def small(tmp_path):
    """A trace without steps, with one op on each of the ranks 2 and 3."""
    timeline = Timeline(tmp_path, "chrome")
    for rank in (2, 3):
        timeline.op(f"</script> {rank}", rank * 1000, 100, rank=rank)
    return timeline.write()


def exported(trace, category, *options):
    """The start and duration of each slice of a category, in nanoseconds."""
    text = systrace.output("export", trace.path, *options, "-o", "-")
    file = json.loads(text, parse_float=Decimal)
    return Counter(
        (file["baseTimeNanoseconds"] + int(event["ts"] * 1000), int(event["dur"] * 1000))
        for event in file["traceEvents"]
        if event.get("cat") == category
    )


def stored(trace, rows):
    found = Counter(trace.rows(f"SELECT start_ns, dur_ns FROM {rows}"))
    assert found
    return found


def test_a_step_has_the_kernels_that_it_launched(capture):
    expected = stored(capture, "kernels WHERE step IN (1, 3, 4)")
    assert exported(capture, "kernel", "--steps", "3-4,1") == expected
    expected = stored(capture, "ops WHERE step = 2 AND kind != 'annotation'")
    assert exported(capture, "cpu_op", "--steps", "2") == expected


def test_a_time_has_the_kernels_that_were_launched_in_it(capture):
    (origin, _), (start, length) = capture.rows(
        "SELECT start_ns, dur_ns FROM steps WHERE step IN (0, 2) ORDER BY step"
    )
    start, end = start + length // 2, start + length * 3 // 2
    calls = f"SELECT id FROM runtime_calls WHERE start_ns >= {start} AND start_ns < {end}"
    window = f"{start - origin}ns-{end - origin}ns"
    expected = stored(capture, f"kernels WHERE call_id IN ({calls})")
    assert exported(capture, "kernel", "--durations", window) == expected


def test_perfetto_finds_the_tables_in_the_compressed_protobuf(capture, tmp_path):
    export = tmp_path / "capture.pftrace.gz"
    systrace.output("export", capture.path, "-o", export)
    problems, slices, flows = perfetto.query_many(
        export,
        [
            perfetto.PROBLEMS,
            "SELECT name, ts, dur, category FROM slice",
            """SELECT a.ts AS a, b.ts AS b FROM flow
               JOIN slice a ON a.id = slice_out JOIN slice b ON b.id = slice_in""",
        ],
    )
    assert problems == []
    assert gzip.decompress(export.read_bytes())[0] == 0x0A

    shown = Counter(
        ("copy" if row["category"].startswith("gpu_mem") else row["name"], row["ts"], row["dur"])
        for row in slices
    )
    assert shown == Counter(
        capture.rows("""
            SELECT name, start_ns, coalesce(dur_ns, CASE status WHEN 'open' THEN -1 ELSE 0 END) AS n
            FROM ops
            UNION ALL SELECT name, start_ns, coalesce(dur_ns, 0) FROM runtime_calls
            UNION ALL SELECT name, start_ns, dur_ns FROM kernels
            UNION ALL SELECT 'copy', start_ns, dur_ns FROM copies
            UNION ALL SELECT 'ProfilerStep#' || step, start_ns, dur_ns FROM steps""")
    )
    expected = Counter(tuple(sorted(pair)) for pair in capture.rows(LINKED))
    assert expected and Counter((row["a"], row["b"]) for row in flows) == expected


def test_the_name_chooses_the_format_unless_it_is_given(small, tmp_path):
    def written(name, *options):
        systrace.output("export", small, *options, "-o", tmp_path / name)
        return (tmp_path / name).read_bytes()

    chrome, protobuf = written("a.json"), written("b.json", "--format", "perfetto")
    assert chrome.startswith(b"{") and protobuf.startswith(b"\n")
    assert written("a") == written("a.pftrace", "--format", "chrome") == chrome
    assert written("b.pftrace") == written("b.perfetto-trace") == protobuf
    assert gzip.decompress(written("a.json.gz")) == chrome
    assert gzip.decompress(written("b.pb.gz")) == protobuf


@pytest.mark.parametrize(("ranks", "expected"), [("3", [3]), ("0-2", [2]), ("all", [2, 3])])
def test_ranks(small, ranks, expected):
    file = json.loads(systrace.output("export", small, "--ranks", ranks, "-o", "-"))
    names = [event["name"] for event in file["traceEvents"] if event["ph"] == "X"]
    assert names == [f"</script> {rank}" for rank in expected]


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ("--steps 0", 1, "--steps 0 selects nothing: the trace has no steps, the times 0s-"),
        ("--durations 1-2", 1, "--durations 1s-2s selects nothing"),
        ("--ranks 0", 1, "and ranks 2-3"),
        ("--ranks first", 2, "`first` is not a rank"),
        ("--steps 5-3", 2, "smaller number first"),
        ("--durations 30", 2, "has no end"),
    ],
)
def test_a_bad_selection_leaves_no_file(small, tmp_path, options, status, cause):
    result = systrace.run("export", small, *options.split(), "-o", tmp_path / "out.json.gz")
    assert (result.returncode, cause in result.stderr) == (status, True), result.stderr
    assert list(tmp_path.iterdir()) == [small]


def test_protobuf_is_not_written_to_a_terminal(small):
    ours, theirs = pty.openpty()
    command = [systrace.binary(), "export", small, "--format", "perfetto", "-o", "-"]
    result = subprocess.run(command, stdout=theirs, stderr=subprocess.PIPE, text=True)
    os.close(ours)
    os.close(theirs)
    assert (result.returncode, "not text" in result.stderr) == (1, True)


def bulky(folder, megabytes):
    timeline = Timeline(folder, "chrome")
    name = "x" * 100_000
    for n in range(megabytes * 10):
        timeline.op(name, n * 10**6, 100)
    return timeline.write()


def test_ctrl_c_leaves_nothing_behind(tmp_path):
    trace = bulky(tmp_path, 500)
    command = [systrace.binary(), "export", trace, "-o", tmp_path / "out.json.gz"]
    with subprocess.Popen(command) as export:
        wait_until(lambda: list(tmp_path.glob(".systrace-*/.tmp*")), "the export begins")
        export.send_signal(signal.SIGINT)
    assert (export.returncode, list(tmp_path.iterdir())) == (-signal.SIGINT, [trace])


def test_the_option_that_a_warning_names_gives_a_file_that_fits(tmp_path):
    trace = bulky(tmp_path, 270)
    whole = systrace.run("export", trace, "-o", tmp_path / "whole.json.gz")
    assert (tmp_path / "whole.json.gz").stat().st_size < 10**7
    warning, done = whole.stderr.splitlines()
    assert "too large for a browser" in warning and "wrote 2700 events" in done

    part = tmp_path / "part.json.gz"
    result = systrace.run("export", trace, *warning.split(" add ")[1].split(), "-o", part)
    assert result.returncode == 0 and "warning:" not in result.stderr
    uncompressed = int.from_bytes(part.read_bytes()[-4:], "little")
    assert 128e6 < uncompressed <= 256e6
