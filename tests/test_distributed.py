"""Real DDP jobs on gloo, under torchrun, with one systrace a node."""

import contextlib
import os
import signal
import sys
import time

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from harness import cluster, gpu, job, systrace
from harness.cluster import Cluster
from harness.network import private_network
from harness.reports import report
from harness.systrace import Capture
from harness.trace import Trace, times

from jobs.process import Process, wait_until
from soak import residue

DELAY_NS = 100_000_000
GRADIENT_BYTES = 4 * (64 * 64 + 64)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """Two nodes of two ranks, each launched by a systrace. Rank 2 is late. They train on."""
    folder = tmp_path_factory.mktemp("cluster")
    ddp, trace = Cluster(folder), Trace(folder)
    ddp.plant(rank=2, delay=DELAY_NS / 1e9)
    with private_network() as network, contextlib.ExitStack() as stack:
        start = [*network, systrace.binary(), "--steps", "10-39", "-o", trace.path, "--"]
        nodes = [[*start, *ddp.node(number, 2, 2)] for number in range(2)]
        nodes = [stack.enter_context(Capture(it, cluster.environment())) for it in nodes]
        pids = cluster.workers(nodes[0], 2) | cluster.workers(nodes[1], 2)
        launchers = [node.stderr.wait_for("systrace: waiting for process ") for node in nodes]
        yield ddp, trace, pids, [int(it.split(",")[0]) for it in launchers]


@contextlib.contextmanager
def attach_to_nodes(launchers, trace, *options):
    command = [systrace.binary(), "--baseline", 0, *options, "-o", trace.path, "--pid"]
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(Capture([*command, it], os.environ)) for it in launchers]
        for node in nodes:
            assert node.stderr.wait_for("systrace: recording", 1) is not None, str(node)
        yield
        for node in nodes:
            node.press_ctrl_c()
        for node in nodes:
            node.finish()


@pytest.mark.timed
def test_two_nodes_give_one_trace(launched):
    _, trace, pids, _ = launched
    assert trace.is_complete()
    assert dict(trace.rows("SELECT rank, pid FROM processes")) == pids
    assert trace.count("processes") == 4
    assert trace.value("SELECT count(*) - count(DISTINCT id) FROM ops") == 0
    windows = "SELECT rank, min(step), max(step) FROM ops GROUP BY rank ORDER BY rank"
    assert trace.rows(windows) == [(rank, 10, 39) for rank in range(4)]
    collectives = """SELECT rank, name, backend, bytes, group_size, group_rank, count(*)
                     FROM collectives GROUP BY 1, 2, 3, 4, 5, 6 ORDER BY rank"""
    expected = [(it, "all_reduce", "gloo", GRADIENT_BYTES, 4, it, 30) for it in range(4)]
    assert trace.rows(collectives) == expected
    assert trace.losses() == []


def assert_rank_2_is_late(trace):
    [late, *others] = trace.sql("SELECT * FROM stragglers ORDER BY delay_ns DESC")
    print(late)
    assert (late["rank"], late["doing"]) == (2, "asleep")
    assert late["step_delay_ns"] == pytest.approx(DELAY_NS, rel=0.1)
    assert late["delay_ns"] == pytest.approx(DELAY_NS * late["collectives"], rel=0.1)
    for other in others:
        assert other["wait_ns"] == pytest.approx(DELAY_NS * other["collectives"], rel=0.15)
    verdict = report(trace.path)["verdict"]
    assert (verdict["bound"], verdict["headline"][:7]) == ("straggler", "Rank 2 ")


@pytest.mark.timed
def test_a_late_rank_is_named_with_its_delay(launched):
    assert_rank_2_is_late(launched[1])


def with_second_node_behind(original, trace, behind_ns):
    """Copies a trace, as if the clock of ranks 2 and 3 had been behind."""
    for part in filter(os.path.isfile, original.path.rglob("*")):
        copy = trace.path / part.relative_to(original.path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(part.read_bytes())
        if part.parent.name in ("rank=2", "rank=3"):
            table = pq.ParquetFile(part).read()
            for place, name in enumerate(table.column_names):
                if name in ("start_ns", "end_ns", "time_ns", "called_ns"):
                    table = table.set_column(place, name, pc.subtract(table[name], behind_ns))
                elif name == "host":
                    table = table.set_column(place, name, pa.array(["other"] * len(table)))
            pq.write_table(table, copy)
    return trace


@pytest.mark.timed
def test_a_host_whose_clock_is_off_does_not_pass_for_late(launched, trace):
    behind_ns = 3_000_000_000
    with_second_node_behind(launched[1], trace, behind_ns)
    offsets = trace.column("SELECT offset_ns FROM clock_offsets ORDER BY rank")
    assert offsets == pytest.approx([0, 0, -behind_ns, -behind_ns], abs=2e6)
    assert_rank_2_is_late(trace)


@pytest.mark.timed
def test_a_finished_trace_is_not_joined_by_another_run(launched, tmp_path):
    ddp, trace, _, launchers = launched
    for target in (["--", *ddp.node(0, 1, 1)], ["--pid", launchers[0]]):
        result = systrace.run("-o", trace.path, *target)
        assert result.returncode == 1 and "already exists" in result.stderr
    assert trace.is_complete()


@pytest.mark.timed
def test_the_ranks_that_are_not_selected_are_not_touched(launched, trace):
    _, _, pids, launchers = launched
    options = ["--ranks", "1,7", "--level", "full"]
    refused = systrace.run("--pid", launchers[1], *options, "-o", trace.path)
    assert "selects no rank" in refused.stderr
    assert not trace.path.exists()
    with systrace.attach(launchers[0], trace, *options):
        assert [residue.has_sidecar(pids[rank]) for rank in (0, 1)] == [False, True]
        wait_until(lambda: trace.count("collectives"), "there are collectives")
    assert trace.column("SELECT DISTINCT rank FROM ops") == [1]
    # `full` shows gloo's ranges too, which must not count a second time.
    assert trace.count("collectives WHERE sequence IS NULL") == 0 < trace.count("collectives")


@pytest.mark.timed
def test_a_job_without_a_fault_has_no_straggler_and_no_hang(launched, trace):
    ddp, _, _, launchers = launched
    ddp.plant()
    with attach_to_nodes(launchers, trace):
        time.sleep(2)
    assert trace.count("collective_waits WHERE ranks = 4") > 40
    assert trace.count("hangs") == 0
    assert report(trace.path)["verdict"]["bound"] == "cpu"


@pytest.mark.timed
def test_a_wait_whose_end_another_rank_saw_is_no_hang(launched, trace):
    ddp, _, _, launchers = launched
    with attach_to_nodes(launchers[1:], trace):
        with attach_to_nodes(launchers[:1], trace):
            time.sleep(0.5)
            ddp.plant(rank=3, delay=4)
            time.sleep(2)
            ddp.plant()
        wait_until(lambda: trace.count("ops WHERE name = 'planted'"), "the pause is over")
    assert trace.count("collectives WHERE rank = 0 AND status = 'open'") == 1
    assert trace.count("hangs") == 0


@pytest.mark.timed
def test_a_rank_that_hangs_is_named_during_the_capture_and_after(launched, tmp_path):
    ddp, _, _, launchers = launched
    during, after = Trace(tmp_path, "during"), Trace(tmp_path, "after")
    with attach_to_nodes(launchers, during):
        enough = "collectives WHERE rank = 3"
        wait_until(lambda: during.count(enough) >= 20, "the clocks can be matched")
        ddp.plant(rank=3, delay=600)
        time.sleep(2)
    with attach_to_nodes(launchers, after):
        time.sleep(1.5)
    skewed = with_second_node_behind(during, Trace(tmp_path, "skewed"), -3_000_000_000)
    for trace in (during, after, skewed):
        hangs = trace.rows("SELECT rank, entered, name, state FROM hangs ORDER BY rank")
        waiting = [(rank, True, "all_reduce", None) for rank in range(3)]
        assert hangs == [*waiting, (3, False, "all_reduce", "sleeping")]
        verdict = report(trace.path)["verdict"]
        assert verdict["bound"] == "hang" and "which rank 3 has not entered" in verdict["headline"]
    last = during.value("SELECT max(sequence) FROM collectives WHERE rank = 3")
    assert during.rows("SELECT sequence, op FROM hangs WHERE rank = 3") == [(last + 1, "planted")]


def test_workers_that_restart_are_followed(python, trace, tmp_path):
    ddp = Cluster(tmp_path, python)
    steps = "SELECT count(DISTINCT step) FROM ops WHERE pid = {} AND name = 'backward'"
    with private_network() as network:
        command = [*network, *ddp.node(0, 1, 2, "--max-restarts=1")]
        with Process(command, cluster.environment()) as node:
            first = cluster.workers(node, 2)
            with systrace.attach(node.pid, trace):
                wait_until(lambda: trace.value(steps.format(first[1])) > 3, "they have trained")
                ddp.plant(exit=first[1])
                second = cluster.workers(node, 2, attempt=1)
                wait_until(lambda: trace.value(steps.format(second[1])) > 3, "they train again")
    assert trace.is_complete()
    assert set(trace.rows("SELECT rank, pid FROM processes")) == {*first.items(), *second.items()}
    assert trace.value("SELECT count(*) - count(DISTINCT id) FROM ops") == 0
    assert trace.count("(SELECT 1 FROM steps GROUP BY rank, step HAVING count(*) > 1)") == 0
    mixed = "(SELECT 1 FROM ops GROUP BY rank, step HAVING count(DISTINCT pid) > 1 AND step >= 0)"
    assert trace.count(mixed) == 0
    described = "SELECT DISTINCT rank, group_rank, group_size FROM collectives ORDER BY rank"
    assert trace.rows(described) == [(0, 0, 2), (1, 1, 2)]
    assert trace.count(f"collective_waits WHERE ranks = 2 AND bytes = {GRADIENT_BYTES}") > 12
    assert report(trace.path)["verdict"]["bound"] != "hang"


@pytest.mark.parametrize("variable", ["HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"])
def test_the_rank_is_all_that_is_taken_from_the_environment(trace, variable):
    env = gpu.environment() | {variable: "5", "LOCAL_RANK": "1", "API_TOKEN": "hunter2"}
    with job.start(env=env) as running:
        running.call("plain.load_cuda")
        with systrace.attach(running.pid, trace):
            pass
    assert trace.column("SELECT rank FROM processes") == [5]
    assert all("hunter2" not in str(pq.read_table(it)) for it in trace.path.rglob("*.parquet"))


OWN_LAUNCHER = [
    *(sys.executable, "-c"),
    "import os, subprocess, sys, time, torch; time.sleep(1); "
    "subprocess.run(sys.argv[1:], env=os.environ | {'RANK': '6'})",
]


@pytest.mark.parametrize(
    ("launcher", "options", "rank"),
    [
        (["sh", "-c", '"$@"; exit', "sh"], [], 0),
        (["env", "RANK=0", *OWN_LAUNCHER], [], 6),
        (OWN_LAUNCHER, ["--ranks", 6], 6),
    ],
    ids=["script", "own launcher", "selected"],
)
@pytest.mark.timed
def test_a_launched_commands_worker_is_traced_on_its_gpu(trace, launcher, options, rank):
    """systrace waits only seconds for the worker to leave the dynamic loader."""
    command = [systrace.binary(), *options, "-o", trace.path, "--", *launcher, *job.command()]
    with Capture(command, gpu.environment()) as capture:
        running = job.Job(capture)
        running.load("device.small")
        trace.wait_until_live("ops", "cupti")
        log = running.run(5)
        assert running.exit() == 0
    assert trace.rows("SELECT rank, pid FROM processes") == [(rank, running.pid)]
    assert trace.launches(log) == times(5, gpu.SMALL)


def test_a_killed_node_leaves_the_trace_incomplete(trace):
    def start(rank):
        running = stack.enter_context(job.start(env=gpu.environment(RANK=str(rank))))
        running.call("plain.load_cuda")
        return running.pid

    with contextlib.ExitStack() as stack:
        command = [systrace.binary(), "--no-inject", "--pid", start(0), "-o", trace.path]
        with Capture(command, os.environ) as killed:
            killed.wait_until_recording()
            os.kill(killed.pid, signal.SIGKILL)
        with systrace.attach(start(1), trace, "--no-inject"):
            pass
    assert not trace.is_complete()
    assert "incomplete" in systrace.run("sql", trace.path, "SELECT 1").stderr


@pytest.mark.timed
def test_a_task_that_starts_after_the_others_capture_joins_it_once(trace):
    load = "import ctypes, time; ctypes.CDLL('libcuda.so.1'); time.sleep(1)"
    command = ["--no-inject", "-o", trace.path, "--", sys.executable, "-c", load]
    results = [systrace.run(*command, env=gpu.environment(RANK=rank)) for rank in "011"]
    assert [it.returncode for it in results] == [0, 0, 1]
    assert trace.column("SELECT rank FROM processes ORDER BY rank") == [0, 1]


def test_a_worker_that_is_slow_to_start_is_waited_for(trace):
    load = "import ctypes, os, time; time.sleep(2 * int(os.environ['RANK'])); "
    load += "ctypes.CDLL('libcuda.so.1'); time.sleep(2)"
    script = 'RANK=0 "$@" & RANK=1 "$@"; wait'
    command = ["sh", "-c", script, "sh", sys.executable, "-c", load]
    options = ["--no-inject", "--duration", "0.3s", "-o", trace.path]
    assert systrace.run(*options, "--", *command, env=gpu.environment()).returncode == 0
    assert trace.column("SELECT rank FROM processes ORDER BY rank") == [0, 1]
