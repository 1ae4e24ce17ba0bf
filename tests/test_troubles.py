"""A slow transform, a leak and a death are each named by the text report alone."""

import os
import signal

import pytest
from harness import gpu, job, reports, systrace
from harness.lines import trouble


@pytest.mark.parametrize(
    ("workload", "options"),
    [
        ("loading", []),
        ("forked_workers", ["--stacks"]),
        ("sleeping_workers", ["--stacks"]),
        ("spawned_workers", ["--stacks"]),
    ],
)
def test_a_slow_transform_is_named(trace, workload, options):
    with job.fork() as running:
        running.load(f"troubles.{workload}")
        systrace.record(running, trace, 40, *options, pause=0)
    assert f"is spent in Blur.forward at {trouble('blurs')}, in layer Blur" in reports.text(
        trace.path
    )


def record_steadily(running, trace, steps, *options):
    running.spin(job.PAUSE)
    with systrace.attach(running.pid, trace, "--steps", f"0-{steps}", *options) as capture:
        capture.finish()
    return reports.text(trace.path)


def test_a_default_capture_sees_a_leak(trace):
    with job.fork() as running:
        running.load("troubles.leaking")
        text = record_steadily(running, trace, 250)
    assert text.startswith("Memory grows step by step (host)") and "Record with --memory" in text
    assert trace.value("SELECT bytes_per_step FROM memory_growth") == pytest.approx(
        1 << 20, rel=0.5
    )


@pytest.mark.parametrize("workload", ["leaking", "leaking_on_gpu"])
def test_a_leak_has_its_line_and_layer(trace, workload):
    with gpu.start() as running:
        running.load(f"troubles.{workload}")
        text = record_steadily(running, trace, 30, "--memory")
    assert f"was allocated at {trouble('keeps')}, in layer blocks.2." in text.split("Trace")[0]
    growth = "SELECT bytes_per_step FROM memory_growth WHERE basis = 'allocated_bytes'"
    assert trace.value(growth) == pytest.approx(1 << 20, rel=0.01)
    peaks = "SELECT sum(peak_allocated_bytes) FROM memory_peaks"
    assert trace.value("SELECT sum(peak_bytes) FROM live_memory") == trace.value(peaks)


def test_a_steady_job_has_no_alert(cpu_job, trace):
    cpu_job.load("troubles.train")
    record_steadily(cpu_job, trace, 200, "--memory")
    assert reports.report(trace.path)["verdict"]["alerts"] == []


@pytest.mark.parametrize(("workload", "memory"), [("greedy", "host"), ("greedy_on_gpu", "GPU")])
def test_a_death_for_lack_of_memory_is_the_first_line(trace, workload, memory):
    with gpu.start() if memory == "GPU" else job.fork() as running:
        running.load(f"troubles.{workload}")
        running.spin(job.PAUSE)
        with systrace.attach(running.pid, trace, "--keep", "1m") as capture:
            running.run(5)
            running.call("troubles.stall", "now")
            running.tell("run", 1)
            capture.finish()
    for path in (trace.path, trace.path / "saved" / "death"):
        assert reports.text(path).startswith(
            f"The job died, out of memory: it could not allocate 1.10 TB on the {memory} "
            f"at {trouble('overreaches')}, in layer blocks.1."
        )


@pytest.mark.parametrize(
    ("end", "first"),
    [
        (lambda it: os.kill(it.pid, signal.SIGSEGV), "The job died of SIGSEGV."),
        (lambda it: it.tell("exit", 3), "The job died, with exit status 3."),
        (lambda it: it.tell("exit", 0), "The job runs on the CPU"),
    ],
    ids=["signal", "status", "success"],
)
def test_any_other_death_is_the_first_line(trace, end, first):
    with job.fork() as running:
        running.load("troubles.train")
        running.spin(job.PAUSE)
        with systrace.attach(running.pid, trace) as capture:
            running.run(5)
            end(running)
            capture.finish()
    assert reports.text(trace.path).startswith(first)
