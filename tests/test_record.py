"""`systrace.record`: a process records itself."""

import linecache
import os
import signal

import pytest
from harness import gpu, job, systrace
from harness.programs import without_call
from harness.trace import Trace, during, times
from harness.users import WITHOUT_RIGHTS

from bench import frameworks
from jobs.process import wait_until


def record(running, trace, count, **options):
    assert running.call("recording.enter", str(trace.path), options) is None
    log = running.run(count)
    # The simulated GPU has no NVML.
    assert [it for it in running.call("recording.leave") if "no GPU counters" not in it] == []
    return log


@pytest.mark.each_torch
def test_the_block_is_recorded_whole_and_changes_no_result(traced_job, reference_job, trace):
    for running in (traced_job, reference_job):
        running.load("eager.mlp")
    log = record(traced_job, trace, 5, level="full")
    traced_job.run(2)
    expected = reference_job.profile(5)
    assert trace.is_complete() and trace.losses() == []
    assert trace.all_paths(log) == expected.all_paths()
    assert trace.count(f"ops WHERE NOT {during(log)}") == 0
    assert trace.count("steps WHERE probed") == 4
    losses = [[it["loss"] for it in each.history()[:8]] for each in (traced_job, reference_job)]
    assert losses[0] == losses[1]


@pytest.mark.independent
def test_it_needs_no_rights_and_no_ptrace(trace, tmp_path):
    wrapper = [without_call(tmp_path, "ptrace", "SECCOMP_RET_KILL_PROCESS"), "/usr/bin/env"]
    wrapper += WITHOUT_RIGHTS
    with job.start(env=gpu.environment(), wrapper=wrapper) as running:
        running.load("light.train")
        log = record(running, trace, 5)
    assert trace.source("ops")["tier"] == "stubs" and trace.losses() == []
    assert trace.kernels(log).total() == gpu.total(log, "kernels") > 0
    assert trace.count("kernel_sources") == trace.count("kernels")
    assert trace.count("layers WHERE backward_ns > 0") >= 3


@pytest.mark.independent
def test_without_rights_the_lines_that_fetch_data_are_found(trace):
    with job.start(wrapper=WITHOUT_RIGHTS) as running:
        running.load("recording.slow_input")
        log = record(running, trace, 10)
        running.call("recording.enter", str(trace.path) + "-2", {"stacks": True})
        [warning] = running.call("recording.leave")
    assert warning.startswith("no stacks")
    slept_ns = trace.value("SELECT sum(dur_ns) FROM waits WHERE function LIKE '%getitem%'")
    assert slept_ns > 0.5 * len(log) * 100e6
    for view, is_warned in [("idle_causes", True), ("ops", False)]:
        query = f"SELECT * FROM {view} LIMIT 0"
        said = systrace.run("sql", trace.path, query, "--format", "arrow", errors="replace").stderr
        assert ("no thread states" in said) == is_warned
    assert trace.source("thread_states")["start_ns"] is None
    lines = trace.rows("SELECT source_line, total_ns FROM input_lines ORDER BY 2 DESC LIMIT 2")
    texts = [linecache.getline(it.split(":")[0], int(it.split(":")[1])) for it, _ in lines]
    assert sorted(it.split("# ")[1] for it in texts) == ["computes\n", "sleeps\n"]
    sleeps = trace.column("SELECT source_line FROM waits WHERE function LIKE '%getitem%'")
    assert "# sleeps" in texts[[it for it, _ in lines].index(max(sleeps, key=sleeps.count))]


def test_captures_follow_each_other_and_leave_nothing_in_the_job(gpu_job, tmp_path):
    gpu_job.load("device.small")
    record(gpu_job, Trace(tmp_path, "first"), 1)
    gpu_job.run(1)
    wait_until(lambda: gpu_job.call("recording.belongings")[1] == 0, "the sidecar has left")
    before = gpu_job.call("recording.belongings")
    for name in ("second", "third"):
        trace = Trace(tmp_path, name)
        log = record(gpu_job, trace, 3)
        assert trace.launches(log) == times(3, gpu.SMALL)
    wait_until(lambda: gpu_job.call("recording.belongings") == before, "the job is as it was")
    assert len([it for it in gpu_job.mapped_code() if "systrace" in it and "memfd" in it]) == 1


def test_the_wait_at_the_end_of_the_block_is_none_of_the_jobs_lines(cpu_job, trace):
    cpu_job.load("eager.mlp")
    record(cpu_job, trace, 5)
    assert trace.count("waits WHERE stack LIKE '%Popen%'") == 0


@pytest.mark.independent
@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_the_first_calls_of_a_program_have_their_operators(framework, trace):
    env = job.environment() | frameworks.SETTINGS
    with job.start(frameworks.python(), env) as running:
        running.load(f"recording.{framework}_product")
        record(running, trace, 3)
    products = "ops WHERE kind = 'op' AND (name LIKE '%fusion' OR name LIKE '%:MatMul')"
    assert trace.count(products) == 3


def test_a_stopped_tracer_does_not_hold_the_job(trace):
    with job.fork() as running:
        running.load("eager.mlp")
        running.call("recording.enter", str(trace.path))
        log = running.run(5)
        [tracer] = running.call("recording.children")
        os.kill(tracer, signal.SIGSTOP)
        try:
            [warning] = running.call("recording.leave", 0.1)
        finally:
            os.kill(tracer, signal.SIGCONT)
        assert "incomplete until" in warning
        wait_until(trace.is_complete, "the trace is complete")
    assert trace.op_counts(log)["aten::addmm"] == 10


def test_the_last_request_is_a_step(cpu_job, trace):
    cpu_job.call("recording.serve_in", str(trace.path), 30)
    last_op = trace.value("SELECT step FROM ops ORDER BY start_ns DESC LIMIT 1")
    assert last_op == trace.value("SELECT max(step) FROM steps") is not None


def test_an_interrupt_reaches_the_job_and_the_trace_is_whole(trace):
    with job.start() as running:
        assert running.call("recording.interrupt_in", str(trace.path)) == "interrupted"
    assert trace.is_complete() and trace.count("ops WHERE name = 'aten::mm'") == 1


def test_a_fork_that_leaves_the_block_does_not_end_the_capture(cpu_job, trace):
    cpu_job.load("eager.mlp")
    cpu_job.call("recording.enter", str(trace.path))
    assert "already" in cpu_job.call("recording.enter", str(trace.path) + "-2")
    assert cpu_job.call("recording.leave_in_a_fork") == 0
    cpu_job.call("time.sleep", 0.3)
    log = cpu_job.run(5)
    cpu_job.call("recording.leave")
    assert trace.op_counts(log)["aten::addmm"] == 10


def test_a_killed_tracer_only_warns_and_the_job_can_record_again(cpu_job, tmp_path):
    cpu_job.load("eager.mlp")
    cpu_job.call("recording.enter", str(tmp_path / "cut"))
    [tracer] = cpu_job.call("recording.children")
    os.kill(tracer, signal.SIGKILL)
    cpu_job.run(3)
    [warning] = cpu_job.call("recording.leave")
    assert "the capture failed" in warning and "signal 9" in warning
    trace = Trace(tmp_path)
    assert trace.op_counts(record(cpu_job, trace, 5))["aten::addmm"] == 10


def test_a_job_that_dies_in_the_block_leaves_a_trace_that_says_so(trace):
    with job.fork() as running:
        running.load("eager.mlp")
        running.call("recording.enter", str(trace.path))
        log = running.run(5)
        os.kill(running.pid, signal.SIGKILL)
        wait_until(trace.is_complete, "the trace is complete")
    assert trace.op_counts(log)["aten::addmm"] == 10
    assert "SIGKILL" in systrace.output("report", trace.path)


def test_a_refusal_comes_before_the_block_with_the_command_lines_words(cpu_job, tmp_path):
    cpu_job.load("eager.mlp")
    assert "already exists" in cpu_job.call("recording.enter", str(tmp_path))
    for options, cause in [
        ({"level": "most"}, "possible values"),
        ({"level": "minimal", "shapes": True}, "records no operators"),
    ]:
        assert cause in cpu_job.call("recording.enter", str(tmp_path / "t"), options)
    with job.start() as bare:
        assert "import your framework" in bare.call("recording.enter", str(tmp_path / "t"))
    assert list(tmp_path.iterdir()) == [] and cpu_job.call("recording.children") == []
