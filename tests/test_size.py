"""A capture does not outgrow its limit."""

from harness import systrace
from harness.trace import during

from jobs.process import wait_until

LIMIT = "200KB"
# The limit is noticed between parts, so the last ones may pass it.
MOST_BYTES = 2 * 200_000


def test_a_capture_ends_cleanly_at_its_size(cpu_job, trace):
    cpu_job.load("eager.mlp")
    cpu_job.spin(pause=0.003)
    with systrace.attach(cpu_job.pid, trace, "--max-size", LIMIT) as capture:
        capture.finish()
    cpu_job.run(1)
    assert "--max-size" in str(capture.stderr)
    assert trace.is_complete()
    assert trace.count("steps WHERE step = 0") == 1
    assert sum(part.stat().st_size for part in trace.path.rglob("*.parquet")) < MOST_BYTES


def test_keep_drops_the_oldest_parts_and_goes_on(cpu_job, trace):
    cpu_job.load("eager.mlp")
    with systrace.attach(cpu_job.pid, trace, "--keep", "3s", "--max-size", LIMIT) as capture:
        oldest = cpu_job.run(3)
        cpu_job.spin(pause=0.003)
        parts = trace.path / "ops" / "rank=0"
        wait_until(lambda: list(parts.glob("*000000.parquet")), "the first part is written")
        [first_part] = parts.glob("*000000.parquet")
        wait_until(lambda: not (first_part.exists() and capture.is_running()), "it is dropped")
        newest = cpu_job.run(3)
        assert capture.is_running()
    assert trace.is_complete()
    assert trace.count(f"ops WHERE {during(oldest)}") == 0
    assert trace.op_counts(newest)["aten::addmm"] == 2 * len(newest)
