"""Thread states and stalls, against what the job and the kernel count themselves."""

import pytest
from harness import job, systrace
from harness.trace import during


@pytest.mark.timed
def test_states_agree_with_the_schedulers_own_count(plain_job, trace):
    plain_job.load("plain.work_and_sleep")
    log = systrace.record(plain_job, trace, 20, "--no-inject")
    start_ns, end_ns = log[0]["start_ns"], log[-1]["end_ns"]
    states = dict(
        trace.rows(f"""
            SELECT state, sum(least(start_ns + dur_ns, {end_ns}) - greatest(start_ns, {start_ns}))
            FROM thread_states
            WHERE tid = {plain_job.pid} AND start_ns < {end_ns} AND start_ns + dur_ns > {start_ns}
            GROUP BY state""")
    )
    assert sum(states.values()) == end_ns - start_ns
    assert states["running"] == pytest.approx(sum(it["running_ns"] for it in log), rel=0.2)
    assert states["sleeping"] == pytest.approx(20 * 20e6, rel=0.2)
    assert trace.count("stalls WHERE cause = 'gil'") == 0
    assert trace.losses() == []


@pytest.mark.timed
def test_descendants_are_followed_and_strangers_are_not(plain_job, trace):
    plain_job.load("plain.children")
    with systrace.attach(plain_job.pid, trace, "--no-inject"):
        log = plain_job.run(3)
    running = "SELECT pid, sum(dur_ns) FROM thread_states WHERE state = 'running' GROUP BY pid"
    running = dict(trace.rows(running))
    assert len(running) == 1 + 2 * len(log)
    for entry in log:
        assert running[entry["pid"]] == pytest.approx(entry["running_ns"], rel=0.3)


def test_a_dataloaders_workers_are_followed(gpu_job, trace):
    gpu_job.load("faults.slow_dataloader")
    log = systrace.record(gpu_job, trace, 5)
    gpu_job.load("device.small")
    workers = f"thread_states WHERE pid != {gpu_job.pid} AND {during(log)}"
    assert "pt_data_worker" in trace.column(f"SELECT DISTINCT name FROM {workers}")


@pytest.mark.parametrize("options", [("--level", "minimal"), ("--no-system",)], ids=str)
def test_the_system_can_be_left_unwatched(gpu_job, trace, options):
    gpu_job.load("device.train")
    systrace.record(gpu_job, trace, 3, *options)
    assert trace.count("kernels") > 0
    for table in ("thread_states", "stalls", "counters", "samples"):
        assert trace.count(table) == 0, table


def test_windows_keep_only_their_own_states(gpu_job, trace):
    gpu_job.load("device.train")
    gpu_job.spin(job.PAUSE)
    with systrace.attach(gpu_job.pid, trace, "--steps", "5-7") as capture:
        capture.wait()
    [(start_ns, end_ns)] = trace.rows(
        "SELECT min(start_ns), max(start_ns + dur_ns) FROM steps WHERE step BETWEEN 5 AND 7"
    )
    states = f"""SELECT min(start_ns), max(start_ns + dur_ns), sum(dur_ns)
                 FROM thread_states WHERE tid = {gpu_job.pid}"""
    assert trace.rows(states) == [(start_ns, end_ns, end_ns - start_ns)]
