"""A capture states its own inflation, or says that it cannot. The benchmark judges the figures."""

from harness import systrace

from jobs.process import wait_until


def parts(trace):
    return {row["part"]: row for row in trace.sql("SELECT * FROM inflation")}


def test_a_busy_job_gets_every_part_with_an_interval(gpu_job, trace):
    gpu_job.load("device.train")
    gpu_job.spin()
    with systrace.attach(gpu_job.pid, trace, "--baseline", "1s") as capture:
        wait_until(lambda: trace.count("steps") >= 100, "there are steps enough")
    gpu_job.run(1)
    stated = parts(trace)
    assert stated.keys() == {"baseline", "total", "cupti", "probes", "after_detach"}
    assert stated["baseline"]["steps"] > 0 < stated["baseline"]["step_ns"]
    for part in ("total", "cupti", "probes", "after_detach"):
        low, share, high = (stated[part][column] for column in ("low", "share", "high"))
        if high - low > 0.06:
            assert share is None and stated[part]["note"].startswith("cannot tell")
        else:
            assert low <= share <= high
    assert "inflation" in capture.summary.lower()


def test_with_too_few_steps_it_does_not_guess(cpu_job, trace):
    cpu_job.load("eager.mlp")
    with systrace.attach(cpu_job.pid, trace, "--baseline", "200ms") as capture:
        cpu_job.run(3)
    total = parts(trace)["total"]
    assert (total["share"], total["low"], total["high"]) == (None, None, None)
    assert "too few steps" in total["note"]
    assert capture.summary_says("too few steps")
