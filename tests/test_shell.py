"""`systrace sql` without a query, on a real pseudo-terminal and on a pipe."""

import contextlib
import csv
import io
import json
import os
import select
import shutil
import subprocess
import termios

import pyarrow
import pyarrow.parquet
import pytest
from harness import samples, systrace

from jobs.process import PATIENCE_S

NAMES = ["</script>", "=1+1", "\x1b]0;title\x07", "\x9b2J\u202e"]
UP, CTRL_C, CTRL_D = "\x1b[A", "\x03", "\x04"


def add_ops(trace, names, part):
    folder = trace / "ops" / "rank=0"
    folder.mkdir(parents=True, exist_ok=True)
    same = {"kind": "op", "pid": 1, "tid": 1, "start_ns": 1, "status": "ok"}
    rows = [{"id": 100 * part + n, "name": name, **same} for n, name in enumerate(names, 1)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{part:06}.parquet")


def write_manifest(trace, complete):
    manifest = {"format": "systrace", "version": 1, "complete": complete}
    (trace / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture
def path(trace):
    add_ops(trace.path, NAMES, 0)
    write_manifest(trace.path, True)
    return trace.path


class Terminal:
    def __init__(self, descriptor, process):
        self.descriptor, self.process = descriptor, process
        self.unread = b""

    def read_until(self, text):
        while text.encode() not in self.unread:
            assert select.select([self.descriptor], [], [], PATIENCE_S)[0], (text, self.unread)
            self.unread += os.read(self.descriptor, 1 << 16)
        shown, self.unread = self.unread.split(text.encode(), 1)
        return shown.decode()

    def press(self, keys):
        os.write(self.descriptor, keys.encode())

    def enter(self, keys, prompt="sql> "):
        """What is shown between the end of the line and the next prompt."""
        self.press(keys + "\r")
        # The editor turns bracketed paste off as it hands a line over.
        self.read_until("\x1b[?2004l")
        shown = self.read_until("\x1b[?2004h")
        self.read_until(prompt)
        return shown.replace("\r\n", "\n").strip()

    def leave(self):
        self.press(CTRL_D)
        return self.process.wait(PATIENCE_S)


@contextlib.contextmanager
def shell(path, state=None):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 200))
    env = os.environ | {"TERM": "xterm", "XDG_STATE_HOME": str(state or path.parent / "state")}
    # As the controlling terminal, it turns Ctrl-C into a signal.
    command = [shutil.which("setsid"), "--ctty", systrace.binary(), "sql", path]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        try:
            terminal = Terminal(ours, process)
            terminal.read_until("sql> ")
            yield terminal
        finally:
            process.kill()
            os.close(ours)


def piped(path, text, *options):
    command = [systrace.binary(), "sql", path, *options]
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=PATIENCE_S)


def test_statements_span_lines_and_errors_do_not_end_the_shell(path):
    with shell(path) as terminal:
        assert terminal.enter("SELECT 'a;b' AS text, -- so far;", "...> ") == ""
        assert terminal.enter("count(*) AS n FROM ops;").split()[-2:] == ["a;b", "4"]
        assert "did you mean ops.name?" in terminal.enter("SELECT nmae FROM ops;")
        assert ".tables" in terminal.enter(".tabels")
        assert "op_totals" in terminal.enter(".tables")
        assert "grid_x" in terminal.enter(".schema kernels")
        assert "Ctrl-C" in terminal.enter(".help")
        terminal.enter(".format csv")
        assert terminal.enter("SELECT 1 AS a; SELECT 2 AS b;") == "a\n1\nb\n2"
        assert terminal.leave() == 0


def test_tab_completes_commands_tables_views_and_columns(path):
    with shell(path) as terminal:
        terminal.enter(".fo\t c\t")
        assert terminal.enter("SELECT count(input_s\t) AS n FROM runtime_c\t, ops;") == "n\n0"
        terminal.enter("SELECT name FROM kernel_tot\t", "...> ")
        # Other tables have other columns that start so.
        assert terminal.enter("ORDER BY cal\t;") == "name"


def test_history_keeps_whole_statements_for_the_next_shell(path):
    with shell(path) as terminal:
        terminal.enter("SELECT 6 *", "...> ")
        terminal.enter("7 AS answer;")
        assert terminal.leave() == 0
    assert (path.parent / "state" / "systrace" / "sql_history").exists()
    with shell(path) as terminal:
        assert terminal.enter(UP).split()[-1] == "42"


def test_a_history_that_cannot_be_kept_is_one_warning(path):
    with shell(path, state=path / "manifest.json") as terminal:
        assert "XDG_STATE_HOME" in terminal.enter("SELECT 1;")
        assert "warning" not in terminal.enter("SELECT 2;")


def test_ctrl_c_cancels_the_line_and_the_running_query(tmp_path):
    # A profiler's file, since Ctrl-C must not sweep its temporary trace away.
    path = tmp_path / "profile.json"
    op = {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 1, "tid": 1, "dur": 1}
    events = [op | {"ts": 10 * n, "args": {}} for n in range(1, 5)]
    path.write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
    with shell(path) as terminal:
        terminal.enter("SELECT nonsense", "...> ")
        terminal.press("more" + CTRL_C)
        terminal.read_until("sql> ")
        endless = "SELECT max(value % 7) FROM range(1000000000000000)"
        terminal.press(f"SELECT 'be' || 'gun' AS a; {endless}; SELECT 'ne' || 'ver' AS b;\r")
        terminal.read_until("begun")
        with pytest.raises(subprocess.TimeoutExpired):
            terminal.process.wait(0.3)
        terminal.press(CTRL_C)
        shown = terminal.read_until("sql> ")
        assert "cancelled" in shown and "never" not in shown
        assert terminal.enter("SELECT count(*) FROM ops;").split()[-1] == "4"
        assert terminal.leave() == 0


def test_a_growing_trace_is_read_afresh(path):
    write_manifest(path, False)
    query = "SELECT count(op_name(id)) FROM ops;"
    with shell(path) as terminal:
        assert terminal.enter(query).split()[-1] == "4"
        add_ops(path, ["aten::mm"], 1)
        assert terminal.enter(query).split()[-1] == "5"


@pytest.mark.parametrize("format", ["table", "csv", "json"])
def test_names_cannot_drive_the_terminal(path, format):
    with shell(path) as terminal:
        terminal.enter(f".format {format}")
        shown = terminal.enter("SELECT name FROM ops;")
        shown += terminal.enter("SELECT CAST(name AS INT) FROM ops WHERE id = 3;")
    assert shown.count("]0;title") == 2 and "2J" in shown
    assert not set(shown) & set("\x1b\x07\x9b\u202e")


def test_names_stay_text_in_files(path):
    query = "SELECT name FROM ops ORDER BY id"
    text = systrace.output("sql", path, query, "--format", "json")
    assert [row["name"] for row in json.loads(text)] == NAMES
    assert "</script>" not in text
    text = systrace.output("sql", path, query, "--format", "csv")
    names = [row["name"] for row in csv.DictReader(io.StringIO(text))]
    assert names == [name.replace("=1", "'=1") for name in NAMES]


def test_a_pipe_runs_every_statement_and_fails_if_one_did(path):
    script = "-- a comment;\nSELECT\n1 AS a;\n.format json\nSELECT 2 AS b"
    result = piped(path, script, "--format", "csv")
    assert (result.returncode, result.stdout, result.stderr) == (0, 'a\n1\n[\n{"b":2}\n]\n', "")
    result = piped(path, "SELEC 1; SELECT 3 AS c;\n.quit\nSELECT 4;", "--format", "csv")
    assert (result.returncode, result.stdout) == (1, "c\n3\n")
    assert "not valid SQL" in result.stderr
    assert piped(path, "SELECT 'never closed;").returncode == 1


@pytest.mark.parametrize(
    ("query", "meant"),
    [
        ("SELECT dur FROM kernels", "kernels.dur_ns"),
        ("SELECT duration FROM kernels", "kernels.dur_ns"),
        ('SELECT "Name" FROM ops', "ops.name"),
        ("SELECT k.nam FROM ops o JOIN kernels k ON k.op_id = o.id", "k.name"),
        ("SELECT * FROM kernals", "kernels"),
        ("DESCRIBE op_total", "op_totals"),
        ("SELECT opname(op_id) FROM kernels", "op_name"),
        ("SELECT cuont(id) FROM kernels", "count"),
        ("SELECT zebra FROM kernels", None),
        ("SELECT * FROM zebra", None),
        ("SELECT zebra(1)", None),
    ],
)
def test_a_mistyped_name_gets_a_suggestion_only_if_one_is_near(path, query, meant):
    result = systrace.run("sql", path, query)
    assert result.returncode == 1 and "not found" in result.stderr
    assert result.stderr.partition("did you mean ")[2] == (f"{meant}?\n" if meant else "")


def test_an_unnamed_expression_can_be_ordered_by_its_position():
    trace = samples.FIXTURES / "h100-torch.json.gz"
    query = "SELECT name, sum(dur_ns) / 1e6 FROM kernels GROUP BY 1 ORDER BY 2 DESC LIMIT 5"
    rows = json.loads(systrace.output("sql", trace, query, "--format", "json"))
    totals = [list(row.values())[1] for row in rows]
    assert len(set(totals)) == 5 and totals == sorted(totals, reverse=True)
