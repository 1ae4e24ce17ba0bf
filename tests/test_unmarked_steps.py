"""Jobs that mark no steps get them all the same, and they agree with the job's own log."""

import time

import pytest
from harness import systrace
from harness.job import PAUSE
from harness.trace import Trace, during

STEPS = "SELECT *, start_ns + dur_ns AS end_ns FROM steps WHERE {} ORDER BY start_ns"


def record(job, trace, count, *options):
    with systrace.attach(job.pid, trace, *options):
        log = job.run(count)
        # A thread that was at work in a capture's last 5 ms may not have finished its request.
        time.sleep(0.05)
    return log


def assert_a_step_a_pass(steps, log):
    passes = [it for entry in log for it in entry["passes"]]
    assert len(steps) == len(passes)
    for step, each in zip(steps, passes, strict=True):
        assert step["source"] == "function"
        assert step["phase"] == ("prefill" if each["tokens"] > 1 else "decode")
        # A step starts with its first operator, which may be the model's own.
        assert each["time_ns"] < step["end_ns"]
    for step, later in zip(steps, passes[1:], strict=False):
        assert step["end_ns"] < later["time_ns"]


def assert_a_step_an_iteration(steps, log):
    for step, entry in zip(steps, log, strict=True):
        assert entry["start_ns"] < step["start_ns"] < step["end_ns"] < entry["end_ns"]


@pytest.mark.parametrize("workload", ["generating", "beam_search"])
def test_generate_gives_a_step_a_token_with_prefill_apart(workload, cpu_job, trace):
    cpu_job.load(f"inference.{workload}")
    cpu_job.spin(PAUSE)
    log = record(cpu_job, trace, 6)
    assert_a_step_a_pass(trace.sql(STEPS.format(during(log))), log)
    products = f"SELECT count(*) FROM ops WHERE name = 'aten::addmm' AND {during(log)}"
    assert set(trace.column(f"{products} GROUP BY step")) == {6 * 4}


def test_generate_can_be_named_as_the_step(cpu_job, trace):
    cpu_job.load("inference.generating")
    log = record(cpu_job, trace, 6, "--step-on", "generate")
    assert_a_step_an_iteration(trace.sql(STEPS.format("source = 'step_on'")), log)


@pytest.mark.parametrize("options", [[], ["--step-on", "Server.handle"]], ids=["default", "named"])
@pytest.mark.parametrize("workload", ["thread_pool", "thread_each"])
def test_a_threaded_server_gives_its_requests_own_times(workload, options, cpu_job, trace):
    cpu_job.load(f"inference.{workload}")
    cpu_job.spin(PAUSE)
    log = record(cpu_job, trace, 15, *options)
    steps = trace.sql(STEPS.format(during(log)))
    requests = [it for entry in log for it in entry["requests"]]
    assert len(steps) == len(requests)
    shares = []
    for request in requests:
        times = range(request["start_ns"], request["end_ns"])
        (step,) = [it for it in steps if it["tid"] == request["tid"] and it["start_ns"] in times]
        assert step["end_ns"] in times
        shares.append(step["dur_ns"] / len(times))
    assert sorted(shares)[len(shares) // 2] > 0.8
    products = f"SELECT count(*) FROM ops WHERE name = 'aten::addmm' AND {during(log)}"
    assert set(trace.column(f"{products} GROUP BY step")) == {6}


@pytest.mark.parametrize("name", [None, "Sequential.forward", "Module.forward"])
def test_a_loop_gives_its_steps_and_not_its_layers(name, cpu_job, trace):
    cpu_job.load("inference.plain_loop")
    log = record(cpu_job, trace, 9, *(["--step-on", name] if name else []))
    steps = trace.sql(STEPS.format("true"))
    assert {it["source"] for it in steps} == {"step_on" if name else "pattern"}
    if name:
        assert_a_step_an_iteration(steps, log)
    else:
        assert len(steps) in (8, 9)
        norms = "SELECT count(*) FROM ops JOIN steps USING (step) WHERE name LIKE '%layer_norm'"
        assert set(trace.column(f"{norms} GROUP BY step")) == {12 * 2}


def test_a_window_of_steps_keeps_just_those(cpu_job, trace):
    cpu_job.load("inference.generating")
    cpu_job.spin(0.001)
    with systrace.start(cpu_job.pid, trace, "--steps", "40-44") as capture:
        capture.finish()
    kept = "SELECT step FROM ops WHERE name = 'aten::addmm' GROUP BY step HAVING count(*) = 24"
    assert sorted(trace.column(kept)) == list(range(40, 45))


def imported(job, folder, options, *arguments):
    path, trace = folder / "profile.json", Trace(folder)
    job.start_profiler(**options)
    log = job.run(6)
    job.ask("stop_profiler", str(path))
    systrace.output("import", path, "-o", trace.path, *arguments)
    return trace.sql(STEPS.format("true")), log


def test_a_profile_of_generate_gives_the_same_steps(cpu_job, tmp_path):
    cpu_job.load("inference.generating")
    steps, log = imported(cpu_job, tmp_path, {"with_stack": True})
    tokens = [it["tokens"] for entry in log for it in entry["passes"]]
    assert [it["phase"] for it in steps] == ["prefill" if it > 1 else "decode" for it in tokens]


@pytest.mark.parametrize(
    ("workload", "options", "arguments"),
    [
        ("generating", {"with_stack": True}, ["--step-on", "GenerationMixin.generate"]),
        ("plain_loop", {"with_stack": True}, ["--step-on", "Sequential.forward"]),
        ("plain_loop", {}, []),
    ],
)
def test_a_profile_gives_a_step_an_iteration(workload, options, arguments, cpu_job, tmp_path):
    cpu_job.load(f"inference.{workload}")
    steps, log = imported(cpu_job, tmp_path, options, *arguments)
    assert len(steps) == len(log)
