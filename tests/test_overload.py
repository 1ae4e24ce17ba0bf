"""When the collector cannot keep up, or dies, or its disk fills, the trace says what it lacks."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import duckdb
import pytest
from harness import gpu, systrace
from harness.trace import Trace, times

from jobs.process import wait_until
from soak import residue

SECOND = 10**9


@contextlib.contextmanager
def stalled(running, trace, *options):
    """Records while the collector is stopped."""
    with systrace.attach(running.pid, trace, *options) as capture:
        os.kill(capture.pid, signal.SIGSTOP)
        yield
        os.kill(capture.pid, signal.SIGCONT)


def lost(trace, source, *reasons):
    losses = [it for it in trace.losses() if it["source"] == source and it["reason"] in reasons]
    return sum(it["count"] for it in losses)


@pytest.mark.parametrize(
    ("ops", "reason", "produced"),
    [("ebpf", "ring full", 300_000), ("observer", "observer's ring full", 700_000)],
)
def test_recorded_and_lost_ops_are_all_that_were_produced(cpu_job, trace, ops, reason, produced):
    cpu_job.load("loops.no_steps")
    with stalled(cpu_job, trace, "--ops", ops):
        cpu_job.call("loops.flood", produced)
        ended_ns = time.time_ns()
    assert lost(trace, ops, reason) > 0
    assert trace.count("ops WHERE name = 'aten::sin_'") + lost(trace, ops, reason) == produced
    assert not trace.count(
        f"sources WHERE source = 'ops' AND {ended_ns} BETWEEN start_ns AND end_ns"
    )


def test_recorded_and_lost_device_records_are_all_that_were_produced(gpu_job, trace):
    gpu_job.load("device.small")
    launches = 400_000
    with stalled(gpu_job, trace, "--level", "minimal"):
        gpu_job.call("device.flood", launches)
    dropped = lost(trace, "cupti", "ring full")
    recorded = trace.count("kernels") + trace.count("runtime_calls")
    assert dropped > 0
    # Each launch is a call and a kernel, and one more call waits for them.
    assert recorded + dropped + lost(trace, "join", "queue full") == 2 * launches + 1


def kill_after(running, trace, seconds, *options):
    """Returns the time of the kill."""
    with systrace.start(running.pid, trace, *options) as capture:
        capture.wait_until_recording()
        running.spin(0.01)
        time.sleep(seconds)
        assert residue.probed_pages(running.pid) > 0
        killed_ns = time.time_ns()
        os.kill(capture.pid, signal.SIGKILL)
        capture.wait()
    assert not trace.is_complete()
    assert "incomplete" in systrace.run("report", trace.path).stderr
    return killed_ns


def test_a_killed_tracer_costs_five_seconds_and_the_next_capture_works(gpu_job, tmp_path):
    killed, later = Trace(tmp_path, "killed"), Trace(tmp_path, "later")
    gpu_job.load("device.train")
    killed_ns = kill_after(gpu_job, killed, 7)
    for table in ("ops", "runtime_calls", "kernels", "copies", "steps", "thread_states"):
        assert killed.value(f"SELECT max(start_ns) FROM {table}") > killed_ns - 5 * SECOND, table
    systrace.output("export", killed.path, "-o", tmp_path / "export.json")

    wait_until(lambda: not residue.has_sidecar(gpu_job.pid), "the sidecar has left")
    gpu_job.load("device.small")
    assert not gpu_job.call("driver.count", "cupti_active")
    assert residue.probed_pages(gpu_job.pid) == 0
    with systrace.attach(gpu_job.pid, later):
        log = gpu_job.run(5)
    assert later.launches(log) == times(5, gpu.SMALL)


def test_rows_that_were_held_back_outlive_the_tracer(cpu_job, trace):
    cpu_job.load("loops.in_one_range")
    killed_ns = kill_after(cpu_job, trace, 8)
    due = [it for it in cpu_job.history()[3:] if it["end_ns"] < killed_ns - 5 * SECOND]
    ops = f"ops WHERE name = 'aten::sin' AND start_ns < {due[-1]['end_ns']}"
    assert trace.count(ops) == len(due)
    assert trace.rows("SELECT status FROM ops WHERE name = 'epoch'") == [("open",)]
    # Once systrace has opened it, they are there for any reader, and only once.
    ids = duckdb.sql(f"SELECT count(DISTINCT id) FROM '{trace.path}/ops/*/*.parquet'").fetchall()
    assert ids == [(trace.count("ops"),)]


def test_rows_that_are_held_back_show_only_once_in_a_capture_that_ends_well(cpu_job, trace):
    cpu_job.load("loops.in_one_range")
    with systrace.attach(cpu_job.pid, trace):
        log = cpu_job.run(5)
        wait_until(lambda: any(trace.path.glob(".held/ops*")), "there is a draft")
        assert trace.count("ops WHERE name = 'epoch'") == 0
    assert trace.count("ops WHERE name = 'epoch'") == 1
    assert trace.op_counts(log)["aten::sin"] == 5
    assert not (trace.path / ".held").exists()


@pytest.mark.timed
def test_a_capture_leaves_the_job_room_on_its_disk(cpu_job, tmp_path):
    cpu_job.load("loops.long_steps")
    cpu_job.spin()
    script = """mount -t tmpfs -o size=2m disk "$0" && "$@" -o "$0/trace" &&
        head -c 200000 /dev/zero > "$0/checkpoint" && cat "$0/trace/manifest.json" """
    capture = [systrace.binary(), "--pid", str(cpu_job.pid), "--baseline", "0"]
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, tmp_path, *capture],
        capture_output=True,
        text=True,
    )
    cpu_job.run(1)
    print(done.stderr, file=sys.stderr)
    assert done.returncode == 0 and '"complete": true' in done.stdout
    assert "half of its disk's free space" in done.stderr
