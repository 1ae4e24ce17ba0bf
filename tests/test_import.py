"""`systrace import` as a command. What it makes of a file is tested in `tracer-import/tests`."""

import json
import os
import signal
import subprocess

import pytest
from harness import samples, systrace
from harness.events import database, kernel, write

from jobs.process import wait_until

GOOD = json.dumps(kernel()).encode()
NSYS_REPORT = b"NVIDIA Tegra Profiler Report \0"


def test_counts_and_warnings_go_to_stderr(tmp_path):
    logs = samples.FIXTURES / "field/server-with-front-end"
    result = systrace.run("import", logs, "-o", tmp_path / "trace")
    assert (result.returncode, result.stdout) == (0, "")
    warning, counts = result.stderr.splitlines()
    assert "warning: left out" in warning and "imported 2 ranks" in counts
    assert "async_llm" in systrace.run("report", logs).stderr

    again = systrace.run("import", logs, "-o", tmp_path / "trace")
    assert again.returncode == 1 and "already exists" in again.stderr


def test_a_refusal_names_its_cause_and_leaves_nothing(tmp_path):
    (tmp_path / "file").write_bytes(NSYS_REPORT)
    good = write(tmp_path / "good.json", kernel())
    env = os.environ | {"PATH": str(tmp_path)}
    result = systrace.run("import", good, tmp_path / "file", "-o", tmp_path / "trace", env=env)
    assert result.returncode == 1 and "nsys export --type sqlite -o" in result.stderr
    assert sorted(os.listdir(tmp_path)) == ["file", "good.json"]


def test_different_runs_get_no_report(tmp_path):
    for name in ("first", "second"):
        write(tmp_path / f"{name}.json", kernel(name), distributedInfo={"rank": 0})
    result = systrace.run("report", tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert "2 different runs" in result.stderr and result.stderr.count("\n  run ") == 2


def test_other_commands_import_to_a_folder_that_they_remove(tmp_path):
    source = write(tmp_path / "logs" / "a.json", kernel("</script>"))
    # Another tool's manifest does not make the folder a trace.
    (source.parent / "manifest.json").write_text('{"job": 1}')
    (tmp_path / "tmp").mkdir()
    env = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    for path in (source, source.parent):
        result = systrace.run("sql", path, "SELECT name FROM kernels", "--format", "json", env=env)
        assert json.loads(result.stdout) == [{"name": "</script>"}]
    assert systrace.run("sql", source, "SELECT nothing", env=env).returncode == 1
    assert os.listdir(tmp_path / "tmp") == []


@pytest.mark.parametrize("command", ["import /dev/stdin -o trace", "sql /dev/stdin SELECT"])
def test_an_interrupted_import_leaves_nothing(command, tmp_path):
    with subprocess.Popen(
        [systrace.binary(), *command.split()],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdin=subprocess.PIPE,
    ) as process:
        # More than a pipe holds, so the import has begun when this returns.
        process.stdin.write(b"[" + (GOOD + b",") * 20_000)
        wait_until(lambda: list(tmp_path.rglob("manifest.json")), "the import has begun")
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    assert os.listdir(tmp_path) == []


def graphs(path):
    ids = {"globalPid": 1 << 24, "deviceId": 0, "streamId": 7, "graphId": 3}
    launches = [{"start": 100 * n + 1, "end": 100 * n + 100} | ids for n in range(20)]
    strings = [{"id": 0, "value": ""}]
    return database(path, StringIds=strings, CUPTI_ACTIVITY_KIND_GRAPH_TRACE=launches)


def test_a_report_goes_through_nsys_unless_its_export_lies_beside_it(tmp_path):
    logs, nsys = tmp_path / "logs", tmp_path / "nsys"
    logs.mkdir()
    (logs / "-a b.nsys-rep").write_bytes(NSYS_REPORT)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def kernels(script):
        nsys.write_text(f"#!/bin/sh\n{script}\n")
        nsys.chmod(0o755)
        return systrace.run("sql", logs, "SELECT count(*) FROM kernels", "--format=csv", env=env)

    assert "too new" in kernels("echo too new >&2; exit 1").stderr
    copy = f'[ "$1 $3 $6" = "export sqlite -o" ] && [ -f "$8" ] && cp {graphs(tmp_path / "g")} "$7"'
    assert kernels(copy).stdout.split()[-1] == "20"
    graphs(logs / "-a b.sqlite")
    assert kernels("exit 1").stdout.split()[-1] == "20"
