"""However a capture starts and ends, the job is unharmed and the trace is whole."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from harness import job, systrace

from jobs.process import wait_until
from soak import residue


def is_complete(trace):
    return json.loads((trace.path / "manifest.json").read_text())["complete"]


def assert_ended_well(capture, trace, log):
    """`log` is from `eager.mlp`, which has two linear layers."""
    assert is_complete(trace)
    assert trace.op_counts(log)["aten::addmm"] == 2 * len(log)
    [(start_ns, end_ns)] = trace.rows("SELECT start_ns, end_ns FROM processes")
    assert start_ns < log[0]["start_ns"] < log[-1]["end_ns"] < end_ns
    assert re.search(r"(?i)step.*\d ?[µum]?s\b", capture.summary), "no step time"
    assert "aten::" in capture.summary
    assert f"systrace sql {trace.path}" in capture.summary


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM], ids=lambda ending: ending.name)
def test_a_signal_ends_the_capture_and_not_the_job(ending, cpu_job, trace):
    cpu_job.load("eager.mlp")
    with systrace.attach(cpu_job.pid, trace) as capture:
        log = cpu_job.run(5)
        cpu_job.spin()
        os.kill(capture.pid, ending)
        capture.finish()
    assert_ended_well(capture, trace, log)
    assert cpu_job.run(1)


def test_the_duration_ends_the_capture(cpu_job, trace):
    cpu_job.load("eager.mlp")
    cpu_job.spin(pause=0.005)
    with systrace.attach(cpu_job.pid, trace, "--duration", "1s") as capture:
        capture.finish()
    assert cpu_job.run(1)
    assert is_complete(trace)
    assert trace.value("SELECT end_ns - start_ns FROM processes") >= 1e9
    assert trace.count("steps") > 0


def test_the_jobs_exit_ends_the_capture(trace):
    with job.fork() as running:
        running.load("eager.mlp")
        with systrace.attach(running.pid, trace) as capture:
            log = running.run(5)
            assert running.exit(3) == 3
            capture.finish()
    assert_ended_well(capture, trace, log)


def test_a_launched_jobs_status_is_passed_on(trace):
    with systrace.launch(trace) as (capture, running):
        running.load("eager.mlp")
        capture.wait_until_recording()
        trace.wait_until_live("ops")
        log = running.run(5)
        assert running.exit(7) == 7
    assert_ended_well(capture, trace, log)


def test_ctrl_c_reaches_a_launched_job_and_leaves_a_whole_trace(trace):
    with systrace.launch(trace) as (capture, running):
        running.load("eager.mlp")
        capture.wait_until_recording()
        trace.wait_until_live("ops")
        log = running.run(5)
        capture.press_ctrl_c()
        assert capture.wait() in (128 + signal.SIGINT, -signal.SIGINT)
    assert "KeyboardInterrupt" in str(capture.stderr)
    assert_ended_well(capture, trace, log)


def test_a_launched_job_runs_on_after_the_duration(trace):
    with systrace.launch(trace, "--duration", "1s") as (capture, running):
        running.load("loops.no_steps")
        capture.wait_until_recording()
        wait_until(lambda: is_complete(trace), "the trace is complete")
        later = running.run(5)
        assert running.exit(4) == 4
    assert not trace.op_counts(later)


def test_a_trace_can_be_queried_while_it_grows(cpu_job, trace):
    cpu_job.load("eager.mlp")
    cpu_job.spin(pause=0.005)
    with systrace.attach(cpu_job.pid, trace):
        wait_until(lambda: trace.count("ops") > 0, "the first ops can be read")
        early = set(trace.rows("SELECT id, name, start_ns FROM ops"))
        assert not is_complete(trace)
        cpu_job.run(5)
    assert early < set(trace.rows("SELECT id, name, start_ns FROM ops"))


def test_dataloader_workers_that_fork_during_a_capture_run_normally(gpu_job, trace):
    [expected] = {entry["total"] for entry in gpu_job.load("eager.forking_loader")}
    with systrace.attach(gpu_job.pid, trace):
        log = gpu_job.run(3)
    assert [entry["total"] for entry in log] == [expected] * 3
    assert trace.op_counts(log)["aten::cumsum"] == 0, "a worker's ops were taken for the job's"
    assert trace.count("kernels") == trace.op_counts(log)["aten::neg"] == 6
    assert trace.losses() == []


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_supervisors_signal_is_passed_on_to_a_launched_job(trace, name):
    code = (
        f"import signal, sys, time; signal.signal(signal.{name}, lambda *_: sys.exit(7));"
        "print('ready', flush=True); time.sleep(60)"
    )
    command = [systrace.binary(), "-o", trace.path, "--", sys.executable, "-c", code]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.Signals[name])
        assert process.wait() == 7


def test_a_launched_job_is_waited_for_after_a_second_signal_has_ended_the_tracer(trace):
    with systrace.launch(trace) as (capture, running):
        running.load("eager.mlp")
        capture.wait_until_recording()
        os.kill(capture.pid, signal.SIGINT)
        assert capture.stderr.wait_for("systrace: waiting for process")
        assert is_complete(trace)
        os.kill(capture.pid, signal.SIGINT)
        assert capture.stderr.wait_for("systrace: the tracer has ended")
        running.run(3)
        assert running.exit(5) == 5


def test_the_worker_of_a_launcher_that_imports_torch_is_recorded(trace):
    worker = """
import os, time, torch
print(os.getpid(), flush=True)
end = time.time() + 5
while time.time() < end:
    torch.ones(64, 64).sum()"""
    code = f"import subprocess, sys, torch; subprocess.run([sys.executable, '-c', {worker!r}])"
    result = systrace.run("-o", trace.path, "--", sys.executable, "-c", code)
    assert trace.column("SELECT DISTINCT pid FROM ops") == [int(result.stdout.split()[0])]


def test_a_stopped_job_is_not_waited_for(gpu_job, trace):
    gpu_job.load("device.small")
    try:
        with systrace.attach(gpu_job.pid, trace):
            gpu_job.run(3)
            os.kill(gpu_job.pid, signal.SIGSTOP)
    finally:
        os.kill(gpu_job.pid, signal.SIGCONT)
    assert "the job is stopped" in trace.source("cupti")["note"]
    assert trace.is_complete()
    wait_until(lambda: not residue.has_sidecar(gpu_job.pid), "the sidecar has left")


@pytest.mark.parametrize("fate", ["table", "removed", "moved"])
def test_a_trace_that_is_taken_away_does_not_pass_for_stored(cpu_job, trace, fate):
    cpu_job.load("eager.mlp")
    with systrace.start(cpu_job.pid, trace) as capture:
        capture.wait_until_recording()
        cpu_job.run(3)
        wait_until(lambda: list(trace.path.glob("ops/*/*.parquet")), "a part is written")
        os.kill(capture.pid, signal.SIGSTOP)
        if fate == "moved":
            trace.path.rename(trace.path.with_name("elsewhere"))
        else:
            shutil.rmtree(trace.path / "ops" if fate == "table" else trace.path)
        os.kill(capture.pid, signal.SIGCONT)
        capture.press_ctrl_c()
        assert capture.wait() == 1
    assert "removed during the capture" in str(capture.stderr)
    assert "is stored" not in str(capture.stderr) and "can be read" not in str(capture.stderr)
    assert fate != "table" or not trace.is_complete()
