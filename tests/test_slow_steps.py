"""Slow steps, the flight recorder, and compilation."""

import json
import os
import signal

import pytest
from harness import job, reports, systrace
from harness.lines import trouble
from harness.trace import Trace

from jobs.process import wait_until

# The label, the cause and the line.
STALLS = {
    "collection": (None, "gc", "collects"),
    "read": (None, "io", "reads"),
    "lock": (None, "asleep", "locks"),
    "checkpoint": ("checkpoint", None, None),
    "recompilation": ("compilation", "compilation", "recompiles"),
    "evaluation": ("evaluation", None, None),
}


@pytest.fixture(scope="module")
def stalling():
    with job.fork() as running:
        running.load("troubles.stalling")
        yield running


@pytest.mark.timed
@pytest.mark.parametrize("stall", STALLS)
def test_one_stall_in_500_steps_is_saved_and_explained(stalling, trace, stall):
    stalling.spin(job.PAUSE)
    with systrace.attach(stalling.pid, trace, "--keep", "1s"):
        stalling.run(250)
        stalling.call("troubles.stall", stall)
        [slow] = stalling.run(1)
        stalling.run(249)
    middle = (slow["start_ns"] + slow["end_ns"]) // 2
    step = trace.value(f"SELECT step FROM steps WHERE {middle} - start_ns BETWEEN 0 AND dur_ns")
    saved = Trace(trace.path / "saved", f"step-{step}")
    found = reports.report(saved.path)["slow_steps"]["rows"][0]
    label, cause, verb = STALLS[stall]
    assert (found["step"], found.get("label")) == (step, label)
    assert cause is None or (found["cause"], found["source_line"]) == (cause, trouble(verb))
    assert found["usual_ns"] < found["dur_ns"] / 10


def test_a_saved_window_outlives_the_part_that_is_kept(cpu_job, trace):
    cpu_job.load("troubles.train")
    cpu_job.spin(job.PAUSE)
    with systrace.attach(cpu_job.pid, trace, "--keep", "1s") as capture:
        [*_, last] = cpu_job.run(20)
        os.kill(capture.pid, signal.SIGUSR1)
        cpu_job.spin(job.PAUSE)
        saved = Trace(trace.path / "saved", "signal-1")
        wait_until((saved.path / "manifest.json").exists, "the window is saved")
        is_dropped = f"SELECT start_ns > {last['end_ns']} FROM processes"
        wait_until(lambda: trace.value(is_dropped), "the window is dropped")
    counts = "SELECT DISTINCT count(*) FROM ops JOIN steps USING (step) WHERE probed GROUP BY step"
    assert saved.is_complete() and len(saved.column(counts)) == 1
    assert saved.count(f"steps WHERE start_ns < {last['end_ns']}") >= 10
    assert saved.count("layers") == 9


def test_a_hang_is_saved_with_its_line(cpu_job, trace):
    cpu_job.load("troubles.train")
    cpu_job.spin(job.PAUSE)
    with systrace.attach(cpu_job.pid, trace, "--keep", "2s"):
        cpu_job.run(20)
        wait_until(lambda: list(trace.path.glob("saved/hang-*/manifest.json")), "the hang is saved")
    [saved] = trace.path.glob("saved/hang-*")
    text = reports.text(saved)
    assert text.startswith("The job stands still") and "jobs/commands.py" in text.split(". ")[0]


def test_report_and_diff_select_steps(stalling, trace):
    stalling.spin(job.PAUSE)
    with systrace.attach(stalling.pid, trace):
        stalling.run(20)
        stalling.call("troubles.stall", "lock")
        stalling.run(20)
    slow = trace.value("SELECT step FROM steps ORDER BY dur_ns DESC LIMIT 1")
    before = f"{slow - 10}-{slow - 6},{slow - 4}"

    def report(steps):
        return json.loads(
            systrace.output("report", trace.path, "--steps", steps, "--format", "json")
        )

    alone, usual = report(str(slow)), report(before)
    assert (alone["steps"]["steps"], alone["verdict"]["parts"][0]["name"]) == (1, "asleep")
    assert alone["sleep_lines"][0]["source_line"] == trouble("locks")
    assert usual["steps"]["steps"] == 6
    assert [it["calls"] for it in usual["operators"]["rows"] if it["name"] == "aten::tanh"] == [24]
    options = ["--steps", before, "--steps", f"{slow}-{slow + 3}", "--format", "json"]
    diff = json.loads(systrace.output("diff", trace.path, trace.path, *options))
    assert (diff["a"]["steps"], diff["b"]["steps"]) == (6, 4)
    refused = systrace.run("report", trace.path, "--steps", "9999")
    assert refused.returncode == 1 and "the trace has steps 0 to" in refused.stderr


def test_recompilations_and_graph_breaks_are_named(trace):
    with job.fork() as running:
        running.load("troubles.compiled")
        running.run(0)
        with systrace.attach(running.pid, trace):
            running.run(8)
    report = reports.report(trace.path)
    assert report["graph_breaks"] == [
        {"function": "broken_graph", "source_line": trouble("breaks")}
    ]
    counts = {
        it["function"].split()[0]: it["count"] for it in report["compilations"] if it["function"]
    }
    assert 6 <= counts["broken_graph"] <= 8
    assert report["verdict"]["parts"][0]["name"] == "compilation"
    assert "is recompiled: " in reports.text(trace.path)
