"""Ways in which other profilers have failed their users."""

import json
import os
import re
from pathlib import Path

import perfetto
import pytest
from harness import gpu, job, systrace
from harness.programs import without_call
from harness.reports import report
from harness.tables import imported
from harness.trace import Trace, during, times

from soak import residue
from soak.linkage import Linkage


def peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.mark.timed
def test_ten_million_events_take_no_more_memory_and_one_step_exports(cpu_job, trace, tmp_path):
    cpu_job.load("loops.long_steps")
    with systrace.attach(cpu_job.pid, trace, "--ops", "observer", "--no-system") as capture:
        cpu_job.run(300)
        early = peak_bytes(capture.pid)
        cpu_job.run(700)
        # Seven million more rows would take hundreds of megabytes.
        assert peak_bytes(capture.pid) < early + 40e6
    assert trace.count("ops WHERE name = 'aten::sin_'") == 10_000_000
    systrace.output("export", trace.path, "--steps", "500", "-o", tmp_path / "step.pftrace")
    query = "SELECT count(*) AS ops FROM slice WHERE name = 'aten::sin_'"
    assert perfetto.query(tmp_path / "step.pftrace", query) == [{"ops": 10_000}]


@pytest.fixture(scope="module")
def odd_times(tmp_path_factory):
    def span(category, name, start_us, dur_us, **args):
        args |= {"device": 0, "stream": 7, "correlation": int(start_us)}
        return {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": 7} | {
            "ts": 1000 + start_us,
            "dur": dur_us,
            "args": args,
        }

    events = [
        span("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 0, 0, bytes=4096),
        span("kernel", "first", 10, 10),
        span("kernel", "overlapping", 15, 10),
        span("kernel", "brief", 30.001, 0.032),
    ]
    folder = tmp_path_factory.mktemp("odd")
    (folder / "profile.json").write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
    imported(folder / "trace", folder / "profile.json")
    return Trace(folder)


def test_a_copy_that_takes_no_time_has_no_bandwidth(odd_times):
    [row] = odd_times.sql("SELECT * FROM copy_bandwidth")
    assert (row["bytes"], row["bytes_per_s"]) == (4096, None)
    assert not re.search(r"\b(inf|NaN)\b", systrace.output("report", odd_times.path))


def test_nanoseconds_are_kept(odd_times):
    query = "SELECT start_ns % 1000, dur_ns FROM kernels WHERE name = 'brief'"
    assert odd_times.rows(query) == [(1, 32)]


def test_kernels_that_overlap_both_show_and_are_busy_once(odd_times, tmp_path):
    assert odd_times.value("SELECT busy_ns FROM gpu_busy") == 15_032
    systrace.output("export", odd_times.path, "-o", tmp_path / "export.json")
    shown = perfetto.query(tmp_path / "export.json", "SELECT name, dur FROM slice")
    assert {("first", 10_000), ("overlapping", 10_000)} <= {tuple(it.values()) for it in shown}


@pytest.mark.parametrize("options", [["--stacks"], ["--level", "full", "--memory"]], ids=str)
def test_nothing_that_costs_time_stays_after_detach(gpu_job, trace, options):
    """What a step then takes is the benchmark's "After detach"."""
    gpu_job.load("device.train")
    with systrace.attach(gpu_job.pid, trace, *options):
        gpu_job.run(2)
        assert residue.probed_pages(gpu_job.pid) and residue.has_sidecar(gpu_job.pid)
        assert Linkage(gpu_job.pid).switched()
    gpu_job.run(1)
    assert not residue.probed_pages(gpu_job.pid) and not residue.has_sidecar(gpu_job.pid)
    assert not gpu_job.call("driver.has_observer") and not Linkage(gpu_job.pid).switched()
    assert [gpu_job.call("driver.count", it) for it in ("cupti_active", "subscribed")] == [0, 0]


@pytest.mark.parametrize("when", ["before", "after"])
def test_torch_profiler_never_harms_the_job_or_silently_takes_kernels(python, trace, when):
    with gpu.start(python) as running:
        running.load("device.small")
        if when == "before":
            running.profile(2)
        with systrace.attach(running.pid, trace) as capture:
            log = running.run(3)
        running.run(1)
        if when == "after":
            assert len(running.profile(2).of("kernel")) == 4
        assert running.exit(0) == 0
    if trace.count("kernels") < gpu.total(log, "kernels"):
        note = trace.source("cupti")["note"]
        assert when != "after" and "profiler" in note and capture.summary_says(note)


def test_kernel_times_are_right_in_each_of_several_captures(gpu_job, tmp_path):
    gpu_job.load("device.small")
    for name in "abc":
        with systrace.attach(gpu_job.pid, trace := Trace(tmp_path, name)):
            log = gpu_job.run(5)
        assert trace.column(f"SELECT dur_ns FROM kernels WHERE {during(log)}") == [2000] * 10


def test_workers_that_fork_stay_out_of_cupti(gpu_job, trace):
    """The simulator aborts a child that enters it, which would fail the DataLoader."""
    gpu_job.load("device.with_workers")
    with systrace.attach(gpu_job.pid, trace):
        log = gpu_job.run(5)
    assert trace.count(f"kernels WHERE {during(log)}") == gpu.total(log, "kernels")
    assert trace.losses() == []


def test_a_job_under_seccomp_is_not_killed_and_is_told_what_was_skipped(trace, tmp_path):
    wrapper = without_call(tmp_path, "memfd_create", "SECCOMP_RET_KILL_PROCESS")
    with job.start(env=gpu.environment(), wrapper=[wrapper]) as running:
        running.load("device.small")
        with systrace.attach(running.pid, trace) as capture:
            log = running.run(3)
        assert running.exit(0) == 0
    assert trace.op_counts(log) == {"aten::mm": 3, "aten::neg": 3}
    assert "seccomp" in trace.source("cupti")["note"] and capture.summary_says("seccomp")


def test_every_command_works_on_a_plain_loop(gpu_job, trace, tmp_path):
    assert "RANK" not in os.environ
    gpu_job.load("device.small")
    log = systrace.record(gpu_job, trace, 20)
    assert trace.count("steps") == 0 and trace.launches(log) == times(20, gpu.SMALL)
    assert report(trace.path)["verdict"]
    systrace.output("report", trace.path, "--html", tmp_path / "report.html")
    systrace.output("diff", trace.path, trace.path)
    for name in ("a.json", "a.pftrace"):
        systrace.output("export", trace.path, "-o", tmp_path / name)
    views = trace.column(
        "SELECT table_name FROM information_schema.tables WHERE table_schema = 'public'"
    )
    assert "gpu_idle" in views
    for view in views:
        trace.sql(f"SELECT * FROM {view} LIMIT 1")
