"""A capture with windows holds the chosen steps, whole, and nothing else."""

from collections import Counter

import pytest
from harness import systrace
from harness.trace import during

PAUSE = 0.05


def record_until_it_ends(running, trace, *options):
    running.spin(PAUSE)
    with systrace.attach(running.pid, trace, *options) as capture:
        capture.finish()
    running.run(1)


def assert_holds_only(trace, chosen):
    assert trace.column("SELECT step FROM steps WHERE probed ORDER BY step") == chosen
    assert trace.column("SELECT step FROM steps ORDER BY step")[: chosen[-1] + 1] == list(
        range(chosen[-1] + 1)
    )
    ops = Counter(trace.column("SELECT step FROM ops"))
    assert ops == dict.fromkeys(chosen, ops[chosen[0]])
    assert trace.losses() == []


def test_steps(gpu_job, trace):
    [*_, iteration] = gpu_job.load("device.train")
    record_until_it_ends(gpu_job, trace, "--steps", " 3 - 5, 12-13 ")
    chosen = [3, 4, 5, 12, 13]
    assert_holds_only(trace, chosen)
    kernels = Counter(trace.column("SELECT step FROM kernels"))
    assert kernels == dict.fromkeys(chosen, iteration["kernels"])
    # The numbers count the job's own iterations, also those between the windows.
    [first, last] = trace.column("SELECT start_ns FROM steps WHERE step IN (0, 13) ORDER BY step")
    assert sum(first < entry["start_ns"] < last for entry in gpu_job.history()) == 13


@pytest.mark.parametrize(
    "settings",
    [
        {"wait": 1, "warmup": 1, "active": 2, "repeat": 2, "skip_first": 3},
        {"wait": 0, "warmup": 2, "active": 1, "repeat": 3},
    ],
)
def test_a_schedule_means_what_the_profilers_does(settings, cpu_job, trace):
    cpu_job.load("eager.mlp")
    chosen = cpu_job.call("eager.scheduled_steps", settings, 100)
    text = ",".join(f"{key}={value}" for key, value in settings.items())
    record_until_it_ends(cpu_job, trace, "--schedule", text)
    assert_holds_only(trace, chosen)


def test_durations(cpu_job, trace):
    cpu_job.load("eager.mlp")
    record_until_it_ends(cpu_job, trace, "--durations", "0.5-1s, 2s - 2.5")
    steps = trace.rows("SELECT step, start_ns, start_ns + dur_ns, probed FROM steps ORDER BY step")
    zero = steps[0][1]
    windows = [(zero + start * 10**6, zero + (start + 500) * 10**6) for start in (500, 2000)]
    ops = Counter(trace.column("SELECT step FROM ops"))
    # A step that straddles an edge may be there in part.
    for step, start, end, probed in steps:
        if any(opens <= start and end <= closes for opens, closes in windows):
            assert probed
        if all(end < opens or closes < start for opens, closes in windows):
            assert not probed and not ops[step]
    assert {ops[step] for step, *_, probed in steps if probed} == {max(ops.values())}
    assert trace.count(f"steps WHERE probed AND start_ns > {windows[0][1]}") > 0
    assert trace.losses() == []


@pytest.mark.parametrize(
    "window", [("--steps", "100000-100001"), ("--durations", "600-700s, 20m - 21m")]
)
def test_a_window_that_is_never_reached_is_explained(window, cpu_job, trace):
    cpu_job.load("eager.mlp")
    with systrace.attach(cpu_job.pid, trace, *window) as capture:
        cpu_job.run(5)
    assert "never reached" in str(capture.stderr)
    assert trace.count("steps") > 0
    assert trace.count("ops") == 0


@pytest.mark.parametrize("name", ["request", "aten::cumsum"])
def test_a_named_range_starts_each_step(name, cpu_job, trace):
    cpu_job.load("loops.serving")
    with systrace.attach(cpu_job.pid, trace, "--step-on", name):
        log = cpu_job.run(8)
    starts = trace.column(f"SELECT start_ns FROM steps WHERE {during(log)} ORDER BY step")
    # A range is a request, and ends by itself. An operator's last step has no end.
    for start_ns, entry in zip(starts, log if name == "request" else log[:-1], strict=True):
        assert entry["start_ns"] <= start_ns <= entry["inside_ns"]
    steps = trace.column(f"SELECT step FROM ops WHERE name = '{name}' ORDER BY start_ns")
    assert steps[:7] == list(range(7))
