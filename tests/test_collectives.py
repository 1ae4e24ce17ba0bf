"""NCCL's calls and kernels, and the collectives of other profilers' files."""

import gzip
import json
import os
import random
import signal
import time
from collections import Counter

import pytest
from harness import gpu, samples, systrace
from harness.reports import report
from harness.trace import Trace, during, times

ITERATIONS = 5
# Each call's name and bytes, and the start of its kernel's name.
CALLS = Counter(
    [
        ("all_reduce", 12, "AllReduce"),
        ("all_gather", 160, "AllGather"),
        ("reduce_scatter", 160, "ReduceScatter"),
        ("reduce", 160, "Reduce"),
        ("broadcast", 40, "Broadcast"),
        ("send", 40, "SendRecv"),
        ("recv", 160, "SendRecv"),
    ]
)


@pytest.fixture(scope="module")
def nccl_job(python):
    with gpu.start(python) as running:
        running.load("device.collectives")
        yield running


@pytest.fixture
def hung_job(python):
    with gpu.start(python, SIMGPU_KERNEL_NS=str(10**12)) as running:
        running.load("device.hang")
        running.spin()
        running.process.stdout.wait_for("hangs")
        yield running


@pytest.mark.parametrize("level", ["standard", "full"])
@pytest.mark.each_torch("standard")
def test_each_call_has_its_bytes_its_group_and_its_kernel(nccl_job, trace, level):
    log = systrace.record(nccl_job, trace, ITERATIONS, "--level", level)
    rows = trace.rows(f"""
        SELECT c.name, bytes, split_part(split_part(k.name, '(', 1), '_', 2) AS kernel
        FROM collectives c JOIN kernels k ON k.call_id = c.call_id
        WHERE {during(log, "called_ns")} AND k.start_ns = c.start_ns AND k.dur_ns = c.dur_ns""")
    assert Counter(rows) == times(ITERATIONS, CALLS)
    assert trace.count(f"collectives WHERE {during(log)}") == ITERATIONS * CALLS.total()
    groups = "SELECT DISTINCT backend, group_rank, group_size, status FROM collectives"
    assert trace.rows(f"{groups} WHERE {during(log)}") == [("nccl", 1, 4, "ok")]
    # The simulator's kernels take 2 µs. A group's calls are one collective.
    rates = f"SELECT DISTINCT name, bus_bytes_per_s FROM collective_waits WHERE {during(log)}"
    moved = {"all_reduce": 18, "all_gather": 120, "reduce_scatter": 120}
    moved |= {"reduce": 160, "broadcast": 40, "send_recv": 160}
    assert dict(trace.rows(rates)) == pytest.approx({name: it / 2e-6 for name, it in moved.items()})
    assert trace.losses() == []


def test_without_probes_a_kernel_still_makes_a_row(nccl_job, trace):
    log = systrace.record(nccl_job, trace, ITERATIONS, "--level", "minimal")
    names = Counter(trace.column(f"SELECT name FROM collectives WHERE {during(log)}"))
    expected = Counter(name for name, *_ in CALLS if name not in ("send", "recv"))
    assert names == times(ITERATIONS, expected + Counter(["send_recv"]))


def test_without_cupti_a_call_has_no_end_and_is_no_hang(nccl_job, trace):
    nccl_job.spin(0.01)
    with systrace.attach(nccl_job.pid, trace, "--no-inject", "--duration", "1.5s") as capture:
        capture.wait()
    assert trace.rows("SELECT DISTINCT status, dur_ns FROM collectives") == [("lost", None)]
    assert trace.count("hangs") == 0


def test_a_kernel_that_never_ends_is_a_hang(trace):
    with gpu.start(SIMGPU_KERNEL_NS=str(10**12)) as running:
        running.load("device.one_collective")
        with systrace.attach(running.pid, trace, "--duration", "2s") as capture:
            running.run(1)
            capture.wait()
    assert trace.rows("SELECT entered, name, group_size FROM hangs") == [(True, "all_reduce", 4)]
    assert "lacks ranks 0, 2-3" in report(trace.path)["verdict"]["caveats"][0]


def test_a_job_that_hung_before_the_capture_is_a_hang(hung_job, tmp_path):
    kept, killed = Trace(tmp_path, "kept"), Trace(tmp_path, "killed")
    with systrace.attach(hung_job.pid, kept, "--keep", "1s", "--duration", "3s") as capture:
        capture.wait()
    with systrace.attach(hung_job.pid, killed, "--level", "minimal") as capture:
        time.sleep(3)
        os.kill(hung_job.pid, signal.SIGKILL)
        capture.wait()
    assert_hangs_in_reduce(kept)
    assert_hangs_in_reduce(killed)


def assert_hangs_in_reduce(trace):
    [hang] = trace.rows("SELECT rank, entered, name, sequence, group_size FROM hangs")
    # PyTorch 2.16 keeps no name with its work.
    assert hang in [(1, True, "reduce", 1, 4), (1, True, "unknown", 1, 4)]
    assert report(trace.path)["verdict"]["bound"] == "hang"


def test_calls_that_make_no_kernel_are_no_hang(trace):
    with gpu.start() as running:
        running.load("device.collectives_without_kernels")
        with systrace.attach(running.pid, trace):
            running.run(1)
            time.sleep(2)
    assert trace.count("ops WHERE name LIKE 'c10d::%'") == 2
    assert trace.count("collectives") == 0


@pytest.fixture(scope="module")
def dlrm():
    folder = samples.real("v100-dlrm-8rank")
    return [json.loads(gzip.decompress(it.read_bytes())) for it in sorted(folder.iterdir())]


def nccl_kernels(file):
    kernels = [it for it in file["traceEvents"] if it["name"].startswith("ncclKernel")]
    return sorted(kernels, key=lambda it: it["ts"])


def write_ranks(folder, files, ahead_us=None):
    folder.mkdir()
    for rank, file in enumerate(files):
        shift = (ahead_us or {}).get(rank, 0)
        events = [it | {"ts": it["ts"] + shift} if "ts" in it else it for it in file["traceEvents"]]
        (folder / f"rank{rank}.json").write_text(json.dumps(file | {"traceEvents": events}))
    return Trace(folder.parent, folder.name)


def test_a_real_job_gets_each_ranks_wait(dlrm):
    trace = Trace(samples.real(""), "v100-dlrm-8rank")
    # Each rank has the same eight kernels, on one stream, so their order matches them.
    starts = [[it["ts"] for it in nccl_kernels(file)] for file in dlrm]
    lasts = [max(each) for each in zip(*starts, strict=True)]
    waits = [1000 * (sum(lasts) - sum(own)) for own in starts]
    assert trace.column("SELECT wait_ns FROM stragglers ORDER BY rank") == waits
    assert trace.column("SELECT offset_ns FROM clock_offsets") == [0] * 8
    found = report(trace.path)
    assert len(found["ranks"]["rows"]) == 8
    assert found["stragglers"]["rows"][0]["rank"] == 7
    totals = {it["name"]: it for it in found["collectives"]}
    assert {name: it["calls"] for name, it in totals.items()} == {
        "all_to_all": 40,
        "all_reduce": 24,
    }
    assert all(it["bus_bytes_per_s"] > 0 for it in totals.values())


@pytest.mark.parametrize(("rank", "ahead_us"), [(3, 5000), (0, -5000)])
def test_a_planted_clock_offset_is_recovered_and_applied(dlrm, tmp_path, rank, ahead_us):
    true = write_ranks(tmp_path / "true", dlrm)
    skewed = write_ranks(tmp_path / "skewed", dlrm, {rank: ahead_us})
    offsets = skewed.column("SELECT offset_ns FROM clock_offsets ORDER BY rank")
    print(offsets)
    planted = [1000 * ahead_us * ((it == rank) - (rank == 0)) for it in range(8)]
    assert offsets == pytest.approx(planted, abs=100_000)
    delays = "SELECT delay_ns FROM stragglers ORDER BY rank"
    assert skewed.column(delays) == pytest.approx(true.column(delays), abs=100_000)
    assert "were corrected" in systrace.output("report", skewed.path)

    exported = json.loads(systrace.output("export", skewed.path, "-o", "-"))
    ends = sorted(it["ts"] + it["dur"] for it in nccl_kernels(exported))
    assert all(ends[first + 7] - ends[first] < 100 for first in range(0, 64, 8))


def test_a_real_kernels_arguments_give_its_bytes_and_group():
    path = samples.real("a100-ddp-nccl-rank0.json.gz")
    kernels = nccl_kernels(json.loads(gzip.decompress(path.read_bytes())))
    sizes = {"Float": 4, "Long": 8}
    expected = [(it["args"]["In msg nelems"] * sizes[it["args"]["dtype"]], 2) for it in kernels]
    found = "SELECT bytes, group_size FROM collectives ORDER BY start_ns"
    assert Trace(path.parent, path.name).rows(found) == expected


def test_groups_that_run_side_by_side_are_kept_apart(tmp_path):
    """Pairs 0-1 and 2-3, whose traces begin at different collectives. Rank 1 is 300 µs late."""
    chance, files = random.Random(1), [[] for _ in range(4)]
    for pair in (0, 2):
        end = 1_700_000_000_000_000
        for number in range(40):
            end += chance.randrange(1500, 2500)
            for rank in (pair, pair + 1):
                length = 100 if rank == 1 else 400
                args = {"Collective name": "allreduce", "Group size": 2, "device": 0, "stream": 7}
                event = {"ph": "X", "cat": "kernel", "name": "ncclKernel_AllReduce", "pid": 0}
                event |= {"tid": 7, "ts": end - length, "dur": length}
                if number >= rank:
                    files[rank].append(event | {"args": args | {"Process Group Name": str(pair)}})
    trace = write_ranks(tmp_path / "ranks", [{"traceEvents": it} for it in files])
    found = trace.rows("SELECT collectives, delay_ns, wait_ns FROM stragglers ORDER BY rank")
    assert found == [(39, 0, 39 * 300_000), (39, 39 * 300_000, 0), (37, 0, 0), (37, 0, 0)]


def nccl(name, end, length):
    args = {"Collective name": name, "device": 0, "stream": 7}
    event = {"ph": "X", "cat": "kernel", "name": "ncclKernel", "pid": 0, "tid": 7, "args": args}
    return event | {"ts": 1_700_000_000_000_000 + end - length, "dur": length}


@pytest.mark.parametrize("period_us", [20_000, 500_000])
def test_a_clock_that_drifts_is_aligned_throughout(tmp_path, period_us):
    """Rank 1 is 300 µs late, and its clock gains 30 parts in a million."""
    chance, files, end = random.Random(2), [[], []], 0
    for _ in range(1500):
        end += chance.randrange(period_us // 2, period_us)
        files[0].append(nccl("allreduce", end, 400))
        files[1].append(nccl("allreduce", end + round(30e-6 * end), 100))
    trace = write_ranks(tmp_path / "ranks", [{"traceEvents": it} for it in files])
    late = trace.column("SELECT late_ns FROM collective_waits WHERE rank = 1")
    assert late == pytest.approx([300_000] * 1500, abs=20_000)
    drift = trace.value("SELECT drift_ns FROM clock_offsets WHERE rank = 1")
    assert drift == pytest.approx(0.03 * end, rel=0.05)
    exported = json.loads(systrace.output("export", trace.path, "-o", "-"))
    ends = sorted(it["ts"] + it["dur"] for it in nccl_kernels(exported))
    assert all(second - first < 20 for first, second in zip(ends[::2], ends[1::2], strict=True))


@pytest.mark.parametrize("slow", range(4))
def test_a_pipelines_slow_stage_is_found(tmp_path, slow):
    """Each stage receives, computes and sends. A transfer ends 50 µs after both have come to it."""
    files, now = [[] for _ in range(4)], [0] * 4
    for _ in range(60):
        for stage in range(4):
            now[stage] += 9000 if stage == slow else 3000 + 317 * stage
            if stage < 3:
                end = max(now[stage : stage + 2]) + 50
                for rank, name in [(stage, "send"), (stage + 1, "recv")]:
                    files[rank].append(nccl(name, end, end - now[rank]))
                    now[rank] = end
    trace = write_ranks(tmp_path / "ranks", [{"traceEvents": it} for it in files])
    shares = trace.column("SELECT delay_share FROM stragglers ORDER BY rank")
    assert shares.pop(slow) > 0.5 and max(shares) < 0.1


def test_a_query_on_one_rank_reads_only_its_files(tmp_path):
    trace = Trace(tmp_path)
    systrace.output("import", samples.real("v100-dlrm-8rank"), "-o", trace.path)
    views = ["kernels", "step_breakdown", "operators", "gpu_idle", "gpu_busy", "kernel_totals"]
    queries = [f"SELECT count(*) FROM {it} WHERE rank = 3" for it in views]
    before = list(map(trace.value, queries))
    for part in trace.path.rglob("*.parquet"):
        if part.parent.name != "rank=3":
            part.write_bytes(b"not Parquet")
    assert list(map(trace.value, queries)) == before and all(before)
    with pytest.raises(AssertionError, match="Invalid Parquet"):
        trace.count("kernels")
