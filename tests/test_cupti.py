"""CUPTI arrives, leaves, starts slowly, loses records or is taken: the trace stays truthful."""

import pytest
from harness import gpu, systrace
from harness.trace import Trace, during, times

from jobs.process import wait_until
from soak.linkage import Linkage


def launching_ops(trace, log):
    return trace.column(f"""
        SELECT ops.name FROM runtime_calls calls LEFT JOIN ops ON ops.id = op_id
        WHERE class = 'launch' AND {during(log, "calls.start_ns")} ORDER BY calls.start_ns""")


def assert_no_device_data_and_says_so(trace, capture, log, cause):
    assert launching_ops(trace, log) == ["aten::mm", "aten::neg"] * len(log)
    assert trace.count("kernels") == 0
    cupti = trace.source("cupti")
    assert cupti["start_ns"] is None
    assert cause in cupti["note"]
    assert capture.summary_says(cupti["note"])


def test_cupti_is_finalized_after_each_capture_and_the_next_one_works(gpu_job, tmp_path):
    def cupti_has_left():
        gpu_job.run(1)
        return not gpu_job.call("driver.count", "cupti_active")

    gpu_job.load("device.small")
    for name in ("first", "second"):
        trace = Trace(tmp_path, name)
        wait_until(cupti_has_left, "CUPTI is finalized")
        finalizes = gpu_job.call("driver.count", "finalizes")
        with systrace.attach(gpu_job.pid, trace):
            log = gpu_job.run(5)
            assert gpu_job.call("driver.count", "cupti_active")
        wait_until(cupti_has_left, "CUPTI is finalized")
        assert gpu_job.call("driver.count", "finalizes") == finalizes + 1

        assert trace.launches(log) == times(5, gpu.SMALL)
        assert trace.count("kernels") == trace.count(f"kernels WHERE {during(log)}") == 10
        assert trace.losses() == []


def test_the_duration_counts_from_when_a_slow_cupti_is_live(trace):
    with gpu.start(SIMGPU_CUPTI_START_MS="10000") as running:
        running.load("device.small")
        running.spin(pause=0.01)
        with systrace.attach(running.pid, trace, "--duration", "5s") as capture:
            capture.finish()
        history = running.history()
    [(start_ns, end_ns)] = trace.rows("SELECT start_ns, end_ns FROM processes")
    assert end_ns - start_ns >= 5e9
    log = [each for each in history if start_ns <= each["start_ns"] and each["end_ns"] <= end_ns]
    assert trace.launches(log) == times(len(log), gpu.SMALL)


def test_dropped_records_and_zero_timestamps_are_counted(trace):
    with gpu.start(SIMGPU_DROP_EVERY="17", SIMGPU_ZERO_TIME_EVERY="11") as running:
        running.load("device.small")
        with systrace.attach(running.pid, trace) as capture:
            running.run(200)
        dropped, zeroed = (running.call("driver.count", name) for name in ("dropped", "zeroed"))
    losses = trace.losses()

    def lost(word):
        return sum(loss["count"] for loss in losses if word in loss["reason"])

    assert lost("drop") == dropped > 0
    assert lost("time") == zeroed > 0
    assert trace.count("kernels") == 400 - dropped - zeroed
    assert trace.count("runtime_calls WHERE class = 'launch'") == 400
    start_ns = trace.value("SELECT start_ns FROM processes")
    assert trace.count(f"kernels WHERE start_ns < {start_ns} OR dur_ns <= 0") == 0
    assert all(capture.summary_says(loss["reason"]) for loss in losses)
    # A gap in the records must not shift later kernels onto their neighbours' ops.
    assert not trace.sql("""
        SELECT kernels.name, ops.name AS op FROM kernels JOIN ops ON ops.id = op_id
        WHERE (ops.name = 'aten::neg') != (kernels.name LIKE '%elementwise%')""")


def test_no_inject_records_calls_and_loads_nothing_into_the_job(tmp_path):
    trace = Trace(tmp_path)
    with gpu.start() as running:
        running.load("device.small")
        before = running.mapped_code()
        with systrace.attach(running.pid, trace, "--no-inject") as capture:
            log = running.run(5)
            assert running.mapped_code() == before
            assert not running.call("driver.count", "cupti_active")
        with systrace.attach(running.pid, Trace(tmp_path, "injected")):
            assert running.mapped_code() > before, "this test cannot see the sidecar"
    assert_no_device_data_and_says_so(trace, capture, log, "--no-inject")
    assert trace.rows("SELECT DISTINCT dur_ns, correlation_id FROM runtime_calls") == [(None, None)]
    assert trace.losses() == []


@pytest.fixture
def unprofiled_job(python):
    """torch.profiler asks for CUPTI only the first time."""
    with gpu.start(python) as running:
        running.load("device.small")
        yield running
        assert running.exit(0) == 0


def test_a_running_torch_profiler_keeps_cupti(unprofiled_job, trace):
    unprofiled_job.start_profiler()
    with systrace.attach(unprofiled_job.pid, trace) as capture:
        log = unprofiled_job.run(5)
    unprofiled_job.run(5)
    assert len(unprofiled_job.stop_profiler().of("kernel")) == 20
    assert_no_device_data_and_says_so(trace, capture, log, "profiler")


def test_a_torch_profiler_that_starts_is_given_cupti(unprofiled_job, trace):
    with systrace.attach(unprofiled_job.pid, trace) as capture:
        log = unprofiled_job.run(3)
        profile = unprofiled_job.profile(2)
        later = unprofiled_job.run(3)
    assert len(profile.of("kernel")) == 4
    assert Linkage(unprofiled_job.pid).switched() == []
    assert trace.launches(log) == times(3, gpu.SMALL)
    assert (trace.count("kernels"), trace.losses()) == (6, [])
    assert trace.op_counts(later)["aten::mm"] == 3
    cupti = trace.source("cupti")
    assert log[-1]["end_ns"] < cupti["end_ns"] < later[0]["start_ns"]
    assert "gave way" in cupti["note"] and capture.summary_says(cupti["note"])


def test_torch_profiler_works_in_a_job_that_has_idled_since_a_capture(unprofiled_job, trace):
    with systrace.attach(unprofiled_job.pid, trace):
        unprofiled_job.run(3)
    assert len(unprofiled_job.profile(2).of("kernel")) == 4
    assert Linkage(unprofiled_job.pid).switched() == []


def test_a_thread_for_each_request_loses_nothing(gpu_job, trace):
    count = 20_000
    gpu_job.load("device.small")
    with systrace.attach(gpu_job.pid, trace):
        gpu_job.call("slots.short_lived_threads", count, "cuda")
    assert trace.losses() == []
    launched = """kernels JOIN runtime_calls calls ON calls.id = call_id
        JOIN ops ON ops.id = kernels.op_id WHERE ops.name = 'aten::sin_' AND ops.tid = calls.tid"""
    assert trace.count(launched) == count
