"""TensorFlow, Keras and JAX, on two releases of each."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import job as torch_job
from harness import systrace
from harness.reports import report
from test_doctor import assert_says, doctor

from bench import frameworks
from jobs.process import wait_until
from jobs.systrace import Capture

STEPS = 45
NEW, OLD = "SYSTRACE_TEST_XLA", "SYSTRACE_TEST_XLA_OLD"
# Each with its training function, and a part of the name of its costliest operators.
JOBS = {
    "jax": ("jax", NEW, "PjitFunction(update)", "fusion"),
    "old-jax": ("jax", OLD, "PjitFunction(update)", "dot"),
    "tensorflow": ("tensorflow", NEW, "tf.function(train_step)", ":MatMul"),
    "keras-tensorflow": ("keras-tensorflow", NEW, "tf.function(one_step_on_data)", ":MatMul"),
    "old-keras": ("keras-tensorflow", OLD, "tf.function(multi_step_on_iterator)", ":MatMul"),
    "keras-jax": ("keras-jax", NEW, "PjitFunction(train_step)", "fusion"),
}


def packages(variable):
    return next(Path(frameworks.python(variable)).parents[1].glob("lib/*/site-packages"))


def start(workload, variable=NEW, launcher=(), **settings):
    python, kind = frameworks.python(variable), Capture if launcher else frameworks.Process
    settings = {"PYTHONPYCACHEPREFIX": torch_job.environment()["PYTHONPYCACHEPREFIX"], **settings}
    return frameworks.start(workload, [*launcher, python], settings, kind)


@pytest.fixture(scope="module")
def running(request):
    workload, variable, call, costly = JOBS[request.param]
    with start(workload, variable) as job:
        job.call, job.costly = call, costly
        yield job


def on(*names):
    return pytest.mark.parametrize("running", names or JOBS, indirect=True)


def record(job, trace, *options):
    """Returns the starts of some steps, with others before and after, and systrace's messages."""
    with systrace.attach(job.pid, trace, *options) as capture:
        starts = job.ask("steps", STEPS + 12)[10:-1]
    return starts, str(capture.stderr)


def inside(starts):
    return f"start_ns BETWEEN {starts[0]} AND {starts[-1]}"


def assert_steps_match(trace, starts, source="function"):
    steps = trace.rows(f"SELECT dur_ns, source FROM steps WHERE {inside(starts)}")
    assert [it for _, it in steps] == [source] * STEPS
    assert sum(it for it, _ in steps) == pytest.approx(starts[-1] - starts[0], rel=0.05)


def profile(job, steps):
    job.ask("start_profiler")
    job.ask("steps", steps)
    return job.ask("stop_profiler")


@on()
def test_steps_and_operators_agree_with_the_jobs_own(running, trace):
    starts, said = record(running, trace)
    assert_steps_match(trace, starts)
    assert "warning" not in said and trace.losses() == []
    assert len(running.ask("results")) == 1
    lines = trace.column(f"SELECT source_line FROM op_sources WHERE name = '{running.call}'")
    assert lines and all("framework_job.py" in it for it in lines)

    # Whole epochs have the same operators, and a program may outlast its step.
    theirs = {name: it for name, it in profile(running, 60).items() if running.costly in name}
    name = max(theirs, key=lambda it: sum(theirs[it]))
    assert len(theirs[name]) / 60 >= 0.65
    within = f"start_ns BETWEEN {starts[0]} AND {starts[40]}"
    ours = trace.column(f"SELECT dur_ns FROM ops WHERE name = '{name}' AND {within}")
    assert len(ours) / 40 == pytest.approx(len(theirs[name]) / 60, rel=0.35)
    # The quickest call is the one that other tests have disturbed least.
    assert 1 / 2 < min(ours) / min(theirs[name]) < 2


def test_a_probed_step_has_its_operators_also_as_an_idle_job_wakes(trace):
    with start("tensorflow") as job, systrace.attach(job.pid, trace):
        job.ask("steps", 60)
    products = "count(*) FILTER (WHERE name LIKE '%:MatMul')"
    each = f"SELECT {products} FROM ops JOIN steps USING (step) WHERE probed GROUP BY step"
    assert set(trace.column(each)) == {8}


@on("jax", "old-jax", "tensorflow", "old-keras")
def test_the_jobs_own_profiler_comes_first(running, trace):
    def has_operators(events):
        return any(running.costly in it for it in events)

    def is_interrupted():
        return "the job's own profiler has TraceMe" in str(capture.stderr)

    running.ask("start_profiler")
    with systrace.attach(running.pid, trace) as capture:
        first = running.ask("steps", 25)
        wait_until(is_interrupted, "systrace says why operators are missing")
        assert has_operators(running.ask("stop_profiler"))
        running.ask("steps", 25)
        between = running.ask("steps", 25)
        assert has_operators(profile(running, 25))
    assert has_operators(profile(running, 25))
    assert trace.count(f"steps WHERE {inside(first[10:])} AND NOT probed") == 14
    assert trace.count(f"ops WHERE {inside(between)} AND name LIKE '%{running.costly}%'") > 0


@on("jax", "old-jax", "tensorflow")
def test_a_new_shape_names_the_function_that_is_compiled_again(running, trace):
    with systrace.attach(running.pid, trace):
        running.ask("steps", 20)
        running.ask("set", "batch", 48)
        running.ask("steps", 20)
    running.ask("set", "batch", 64)
    function = running.call.partition("(")[2].rstrip(")")
    [line] = trace.column(f"SELECT source_line FROM compilations WHERE function = '{function}'")
    assert "framework_job.py" in line


@on("keras-tensorflow", "old-keras", "keras-jax")
def test_a_slow_pipeline_gives_the_verdict_input(running, trace):
    running.ask("set", "input_seconds", 0.08)
    record(running, trace)
    running.ask("set", "input_seconds", 0)
    verdict = report(trace.path)["verdict"]
    assert verdict["bound"] == "input"
    assert "prefetch" in str(verdict["advice"]) and "DataLoader" not in str(verdict)


@on("keras-tensorflow")
def test_traceme_is_emptied_for_a_stopped_tracer_and_off_without_one(running, trace):
    def resident_mb():
        return int(Path(f"/proc/{running.pid}/statm").read_text().split()[1]) * 4096 / 1e6

    with systrace.start(running.pid, trace) as capture:
        capture.wait_until_recording()
        running.ask("steps", 40)
        os.kill(capture.pid, signal.SIGSTOP)
        before = resident_mb()
        running.ask("steps", 1000)
        assert resident_mb() - before < 8
        assert [running.ask("trace_level", it) for it in (False, True)] == [2, -1]
    wait_until(lambda: running.ask("trace_level") == -1, "TraceMe is off")


@on("jax")
def test_level_minimal_has_steps_alone_and_doctor_knows_jax(running, trace):
    starts, _ = record(running, trace, "--level", "minimal")
    assert_steps_match(trace, starts)
    assert trace.count("ops") == 0
    assert_says(doctor("--pid", running.pid)["frameworks"], "ok", "JAX")


def test_a_launched_job_is_recorded_from_its_first_compilation(trace):
    launcher = [systrace.binary(), "-o", trace.path, "--"]
    with start("keras-jax", launcher=launcher) as job:
        starts = job.ask("steps", STEPS + 2)[:-1]
        job.tell("exit")
        job.process.finish()
    assert_steps_match(trace, starts)
    assert "train_step" in trace.column("SELECT function FROM compilations WHERE step = 0")


def test_keras_on_pytorch(trace):
    settings = {**torch_job.environment(), "PYTHONPATH": str(packages(NEW))}
    with frameworks.start("keras-torch", [sys.executable], settings) as job:
        starts, said = record(job, trace)
        assert len(job.ask("results")) == 1
    assert_steps_match(trace, starts, "backward")
    assert "warning" not in said and trace.count("ops WHERE name = 'aten::tanh'") >= 3 * STEPS


def test_a_jaxlib_without_symbols_gets_steps_and_a_warning(trace, tmp_path):
    subprocess.run(["cp", "-rs", packages(NEW) / "jaxlib", tmp_path], check=True)
    library = tmp_path / "jaxlib/libjax_common.so"
    original = library.resolve()
    library.unlink()
    subprocess.run(["strip", "-o", library, original], check=True)
    with start("jax", PYTHONPATH=str(tmp_path), LD_LIBRARY_PATH=str(library.parent)) as job:
        job.ask("set", "pause", 0.01)
        starts, said = record(job, trace)
        assert_says(doctor("--pid", job.pid)["frameworks"], "warning", "symbols")
    library.unlink()
    assert_steps_match(trace, starts)
    assert "not one that systrace knows" in said
    assert trace.count("ops WHERE kind = 'op' AND name NOT LIKE 'PjitFunction%'") == 0
