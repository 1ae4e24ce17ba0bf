"""The Python package's questions of a stored trace, and `sql --format arrow` beneath them."""

import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb
import polars
import pyarrow as pa
import pytest
import systrace
from harness import samples
from harness import systrace as command_line
from harness.reports import HOSTILE_NAMES, write_profile

from jobs.process import Process, wait_until

H100 = samples.FIXTURES / "h100-torch.json.gz"
PACKAGES = str(Path(systrace.__file__).parents[1])
pytestmark = pytest.mark.filterwarnings("error::systrace.TraceWarning")


@pytest.fixture(autouse=True)
def binary_on_path(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(command_line.binary()).parent), prepend=os.pathsep)


@pytest.fixture
def profile(tmp_path):
    return write_profile(tmp_path / "profile.json", HOSTILE_NAMES)


@pytest.fixture
def trace(profile):
    return systrace.open(profile)


def test_every_table_and_view_has_the_rows_that_json_has(trace):
    names = trace.sql("SHOW TABLES")["table_name"].to_pylist()
    assert {"ops", "layers", "gpu_idle"} <= set(names)
    for name in ["kernels", "steps", "operators", "gpu_idle", "step_breakdown", "layers"]:
        query = f"SELECT * FROM {name}"
        rows = json.loads(command_line.output("sql", trace.path, query, "--format", "json"))
        table = trace.sql(query)
        table.validate(full=True)
        assert sorted(table.to_pylist(), key=str) == sorted(rows, key=str)
        assert table.num_columns and pa.string_view() not in table.schema.types


def test_pandas_polars_and_duckdb_keep_large_integers_beside_a_null(trace):
    exact = 1_700_000_000_000_000_001
    rows = trace.sql(f"""-- a comment, which is no option
        SELECT *
        FROM (VALUES ({exact}, true, '=1', 0.5), (NULL, NULL, NULL, NULL)) t(ns, b, s, f)""")
    frame = rows.to_pandas()
    assert [str(it) for it in frame.dtypes] == ["Int64", "boolean", "str", "float64"]
    assert frame["ns"][0] == exact and frame["s"][0] == "=1" and frame.iloc[1].isna().all()
    expected = [(exact, True, "=1", 0.5), (None,) * 4]
    assert polars.DataFrame(rows).rows() == expected
    assert duckdb.sql("SELECT * FROM rows").fetchall() == expected


def test_answers_hold_no_descriptor(trace):
    trace.sql("SELECT 0")
    before = len(os.listdir("/proc/self/fd"))
    answers = [trace.sql(f"SELECT {it} AS n") for it in range(3)]
    assert len(os.listdir("/proc/self/fd")) <= before
    assert [it["n"].to_pylist() for it in answers] == [[0], [1], [2]]


def test_columns_of_one_name_stay_apart(trace):
    rows = trace.sql("SELECT * FROM (SELECT 1 AS n) a, (SELECT 2 AS n) b")
    assert rows.to_pylist() == [{"a.n": 1, "b.n": 2}]


@pytest.mark.parametrize("query", ["SELECT * FROM kernel", "DROP TABLE ops", "SELECT 'a\nb' +"])
def test_an_error_has_the_command_lines_message(trace, query):
    with pytest.raises(systrace.Error) as raised:
        trace.sql(query)
    assert command_line.run("sql", trace.path, query).stderr == f"systrace: error: {raised.value}\n"


def test_what_is_no_trace_is_refused_as_it_is_opened(tmp_path):
    (tmp_path / "notes.json").write_text("{}")
    for path in (tmp_path / "nothing", tmp_path / "notes.json"):
        with pytest.raises(systrace.Error, match=path.name):
            systrace.open(path)


def test_a_query_that_fails_midway_is_no_shorter_answer(trace):
    query = "SELECT 1 / (value - 900000) FROM range(1000000)"
    with pytest.raises(systrace.Error, match="(?i)divide by zero"):
        trace.sql(query)
    command = [command_line.binary(), "sql", trace.path, query, "--format", "arrow"]
    stream = pa.ipc.open_stream(subprocess.run(command, capture_output=True).stdout)
    with pytest.raises((pa.ArrowInvalid, OSError)):
        stream.read_all()


def test_arrow_is_refused_for_a_terminal_and_for_the_shell(trace):
    assert "one answer" in command_line.run("sql", trace.path, "--format", "arrow").stderr
    command = [command_line.binary(), "sql", trace.path, "SELECT 1", "--format", "arrow"]
    ours, theirs = os.openpty()
    with open(ours), open(theirs):
        done = subprocess.run(command, stdout=theirs, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and "a file or a pipe" in done.stderr


def test_losses_come_with_the_rows(profile):
    profile.write_text(profile.read_text()[:-400])
    with pytest.warns(systrace.TraceWarning):
        trace = systrace.open(profile)
    with pytest.warns(systrace.TraceWarning, match="lost or repaired") as said:
        rows = trace.sql("SELECT count(*) FROM kernels")
    assert {it.filename for it in said} == {__file__}
    caveats = [str(it.message) for it in said]
    assert rows.to_pandas().attrs["caveats"] == caveats
    assert json.loads(rows.schema.metadata[b"systrace.caveats"]) == caveats


def test_a_file_is_imported_once_into_a_folder_that_goes_with_the_trace(profile):
    trace = systrace.open(profile)
    profile.unlink()
    report, folder = trace.report(), Path(trace.path)
    del trace
    gc.collect()
    assert report.json["verdict"]["headline"]
    del report
    gc.collect()
    assert not folder.parent.exists()


def test_a_trace_is_found_after_a_change_of_folder_and_is_never_removed(
    trace, monkeypatch, tmp_path
):
    kept = shutil.copytree(trace.path, tmp_path / "-my trace")
    monkeypatch.chdir(tmp_path)
    opened = [systrace.open(kept.name), systrace.open(f"file://{kept}".replace(" ", "%20"))]
    monkeypatch.chdir("/")
    assert [it.sql("SELECT * FROM steps").num_rows for it in opened] == [4, 4]
    assert "A  -my trace" in opened[0].diff(opened[1]).text
    del opened
    gc.collect()
    assert (kept / "manifest.json").exists()


@pytest.mark.filterwarnings("ignore::systrace.TraceWarning")
def test_the_report_is_the_command_lines(tmp_path):
    report = systrace.open(H100).report(what_if="no-syncs")
    options = H100, "--what-if", "no-syncs"
    text = command_line.output("report", *options, "--html", tmp_path / "page.html")
    assert f"{report}\n" == report.text == text
    assert report.html == (tmp_path / "page.html").read_text()
    assert report.json == json.loads(command_line.output("report", *options, "--format", "json"))


def test_a_regression_is_an_answer_and_no_exception(trace, profile, tmp_path):
    slower = write_profile(tmp_path / "slower.json", HOSTILE_NAMES, loader_us=900)
    diff = trace.diff(slower, fail_over="5%")
    options = "diff", profile, slower, "--fail-over", "5%"
    assert diff.json["gate"]["outcome"] == "regressed"
    done = command_line.run(*options)
    assert diff.text == f"{done.stdout}\n{done.stderr.removeprefix('systrace: ')}"
    assert diff._repr_markdown_() == command_line.run(*options, "--format", "markdown").stdout
    with pytest.raises(systrace.Error, match="cannot judge"):
        trace.diff(slower, steps=("0", "1-3"), fail_over="5%")


def test_an_answer_is_not_given_in_another_format_of_another_trace(trace):
    report = trace.report()
    os.utime(Path(trace.path, "manifest.json"))
    with pytest.raises(systrace.Error, match=r"call report\(\) again"):
        assert report.json


def test_it_works_under_sudo_and_fails_rightly_where_sigchld_is_ignored(profile, monkeypatch):
    monkeypatch.setenv("SUDO_UID", "65534")
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        trace = systrace.open(profile)
        assert trace.report().html
        with pytest.raises(systrace.Error, match="kernels"):
            trace.sql("SELECT * FROM kernel")
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_ctrl_c_for_python_alone_stops_a_query_and_leaves_nothing(trace):
    script = """if True:
        import sys, systrace
        trace = systrace.open(sys.argv[1])
        print("opened", flush=True)
        trace.sql("SELECT count(*) FROM range(1000000000000) WHERE value % 7 = 9")"""
    with tempfile.TemporaryDirectory() as scratch:
        env = os.environ | {"PYTHONPATH": PACKAGES, "TMPDIR": scratch}
        with Process([sys.executable, "-c", script, trace.path], env) as python:
            python.stdout.wait_for("opened")
            children = Path(f"/proc/{python.pid}/task/{python.pid}/children")
            wait_until(children.read_text, "the query runs")
            query = Path("/proc", children.read_text().strip())
            wait_until(lambda: len(os.listdir(query / "task")) > 1, "it is under way")
            python.popen.send_signal(signal.SIGINT)
            assert python.wait() == -signal.SIGINT and "KeyboardInterrupt" in str(python.stderr)
        assert not query.exists() and os.listdir(scratch) == []


@pytest.mark.parametrize(
    "python", os.environ.get("SYSTRACE_TEST_CPYTHONS", sys.executable).split(":")
)
def test_only_sql_needs_another_package_on_any_python(python, trace):
    script = "import sys, systrace; t = systrace.open(sys.argv[1]); print(t.report()); t.sql('')"
    env = os.environ | {"PYTHONPATH": PACKAGES}
    command = [python, "-S", "-B", "-c", script, trace.path]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout == trace.report().text
    assert done.stderr.endswith("Trace.sql needs pyarrow: pip install pyarrow\n")
