"""Stubs are the default, with or without root, and what is recorded never depends on the tier."""

import contextlib
import importlib.util
import mmap
import os
import shutil
import signal
import struct
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from harness import job, systrace
from harness.programs import SHARED, compile_c
from harness.tiers import CPU, GATE, slot, tiers, wait_for_stubs
from harness.trace import Trace, during, times
from harness.users import OWNER, WITHOUT_RIGHTS

from jobs.process import wait_until
from soak import residue
from soak.linkage import Linkage, layout_of

ITERATIONS = 3
SITE = Path(importlib.util.find_spec("torch").origin).parents[1]


def assert_same(ours, theirs):
    assert theirs
    assert {"extra": ours - theirs, "missing": theirs - ours} == {"extra": {}, "missing": {}}


def spans(trace, log):
    """Counts each span's path of kinds and names, with its status, its thread and its step."""
    columns = "id, parent_id, kind, name, status, tid = pid AS is_main, step"
    rows = {row["id"]: row for row in trace.sql(f"SELECT {columns} FROM ops WHERE {during(log)}")}
    steps = sorted({row["step"] for row in rows.values()}, key=lambda it: -1 if it is None else it)

    def path(id):
        row = rows.get(id)
        return (*path(row["parent_id"]), (row["kind"], row["name"])) if row else ()

    return Counter(
        (path(id), row["status"], row["is_main"], steps.index(row["step"]))
        for id, row in rows.items()
    )


def steps(trace, log):
    return trace.rows(f"""
        SELECT source, microbatches, probed FROM steps
        WHERE {during(log)} AND {during(log, "start_ns + dur_ns")} ORDER BY step""")


def record_first_and_later(running, workload, trace, *options):
    """Returns two logs: of the operators' first calls, and of calls through their stubs, if any."""
    running.load(workload)
    with systrace.attach(running.pid, trace, *options):
        first = running.run(1)
        if "ebpf" not in options:
            wait_for_stubs(running)
        later = running.run(ITERATIONS)
        # So that what follows the last iteration's optimizer is in a step, like the others'.
        running.run(1)
    assert trace.losses() == []
    return first, later


@pytest.mark.parametrize(
    "workload",
    [
        "eager.broad_mix",
        "eager.compiled",
        "exceptions.caught_error",
        "exceptions.checkpoint_with_early_stop",
    ],
)
@pytest.mark.each_torch("eager.broad_mix")
def test_stubs_and_uprobes_see_the_same_spans_and_steps(traced_job, workload, tmp_path):
    stubs, uprobes = Trace(tmp_path, "stubs"), Trace(tmp_path, "uprobes")
    ours = record_first_and_later(traced_job, workload, stubs)
    theirs = record_first_and_later(traced_job, workload, uprobes, "--ops", "ebpf")
    assert (tiers(stubs), tiers(uprobes)) == (["stubs"], ["uprobes"])
    for our_log, their_log in zip(ours, theirs, strict=True):
        assert_same(spans(stubs, our_log), spans(uprobes, their_log))
    assert steps(stubs, ours[1]) == steps(uprobes, theirs[1]) != []


def test_stubs_and_uprobes_link_the_same_kernels_and_copies(gpu_job, tmp_path):
    def links(trace, log):
        copies = trace.rows(f"""
            SELECT ops.name, copies.kind, bytes FROM copies JOIN ops ON ops.id = op_id
            WHERE {during(log, "ops.start_ns")}""")
        return trace.kernels(log) + Counter(copies)

    stubs, uprobes = Trace(tmp_path, "stubs"), Trace(tmp_path, "uprobes")
    ours = record_first_and_later(gpu_job, "device.train", stubs)
    theirs = record_first_and_later(gpu_job, "device.train", uprobes, "--ops", "ebpf")
    assert (tiers(stubs), tiers(uprobes)) == (["stubs"], ["uprobes"])
    for our_log, their_log in zip(ours, theirs, strict=True):
        assert stubs.kernels(our_log)
        assert_same(links(stubs, our_log), links(uprobes, their_log))
        assert_same(spans(stubs, our_log), spans(uprobes, their_log))


@pytest.mark.parametrize("workload", ["eager.broad_mix", "eager.compiled"])
@pytest.mark.each_torch("eager.broad_mix")
def test_full_through_stubs_equals_the_profiler(traced_job, reference_job, workload, trace):
    def without_gloo(paths):
        # gloo's own thread opens this range, and torch.profiler does not always follow it there.
        return Counter({path: n for path, n in paths.items() if path[0] != "gloo:all_reduce"})

    reference_job.load(workload)
    expected = without_gloo(reference_job.profile(1).all_paths())
    logs = record_first_and_later(traced_job, workload, trace, "--level", "full")
    assert tiers(trace) == ["stubs"]
    for log in logs:
        assert_same(without_gloo(trace.all_paths(log)), times(len(log), expected))


@pytest.mark.parametrize(
    ("option", "tier"),
    [("--no-inject", "uprobes"), ("--ops=observer", "observer"), ("--memory", "observer")],
)
def test_sources_names_the_tier_that_an_option_chose(cpu_job, trace, option, tier):
    cpu_job.load("eager.mlp")
    with systrace.attach(cpu_job.pid, trace, option):
        log = cpu_job.run(ITERATIONS)
    assert tiers(trace) == [tier]
    assert trace.op_counts(log)["aten::addmm"] == 2 * ITERATIONS


def test_minimal_takes_no_trap(gpu_job, trace):
    gpu_job.load("device.train")
    with systrace.attach(gpu_job.pid, trace, "--level", "minimal"):
        assert residue.probed_pages(gpu_job.pid) == 0
        log = gpu_job.run(ITERATIONS)
        assert residue.probed_pages(gpu_job.pid) == 0
    assert steps(trace, log) == [("optimizer", 1, False)] * (ITERATIONS - 1)
    assert trace.kernels(log).total() == ITERATIONS * log[0]["kernels"]


@pytest.mark.parametrize(("tier", "options"), [("stubs", []), ("observer", ["--shapes"])])
def test_nonsense_among_host_records_counts_under_their_tier(cpu_job, trace, tier, options):
    cpu_job.load("loops.no_steps")
    with systrace.attach(cpu_job.pid, trace, *options):
        cpu_job.run(1)
        cpu_job.call("slots.overwrite_host_records")
    assert tiers(trace) == [tier]
    malformed = [it for it in trace.losses() if it["reason"] == "malformed data from the job"]
    assert {it["source"] for it in malformed} == {tier}


def test_a_libtorch_linked_with_bsymbolic_is_recorded_through_uprobes(trace, tmp_path):
    flags = *SHARED, "-Wl,-Bsymbolic", f"-Wl,-soname,{CPU}"
    library = str(compile_c("programs/small_torch.cc", tmp_path / CPU, *flags))
    assert not [it for it in layout_of(library).symbols.values() if it.startswith("_ZN")]
    with job.start() as running:
        running.call("native.load", library)
        with systrace.attach(running.pid, trace):
            running.call("native.call", library, "run", 10)
    assert tiers(trace) == ["uprobes"]
    nesting = trace.rows("""
        SELECT parent.name AS parent, op.name, op.status
        FROM ops op LEFT JOIN ops parent ON parent.id = op.parent_id""")
    expected = [
        (None, "aten::mm", "ok"),
        ("aten::mm", "aten::add_", "ok"),
        (None, "backward", "ok"),
        ("backward", "aten::add_", "ok"),
    ]
    assert Counter(nesting) == times(10, Counter(expected))
    assert trace.losses() == []


def copy_without(resolved, folder):
    """The real libtorch_cpu, in which one slot no longer names its symbol."""
    jump_slot, relative = 7, 8
    original, copy = SITE / "torch/lib" / CPU, folder / "torch/lib" / CPU
    # The copy finds its dependencies relative to itself.
    copy.parent.mkdir(parents=True)
    (folder / "nvidia").symlink_to(SITE / "nvidia")
    for library in set(original.parent.iterdir()) - {original}:
        (copy.parent / library.name).symlink_to(library)
    shutil.copy(original, copy)
    [offset] = [at for at, it in layout_of(str(original)).symbols.items() if it == resolved.symbol]
    base = resolved.address - offset
    with copy.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as file:
        entry = file.find(struct.pack("<QI", offset, jump_slot))
        struct.pack_into("<QQ", file, entry + 8, relative, resolved.value - base)
    return copy


def test_a_real_libtorch_that_binds_a_gate_is_recorded_through_uprobes(cpu_job, trace, tmp_path):
    """The stand-in is an unknown libtorch too, which would be reason enough."""
    cpu_job.load("eager.mlp")
    copy = copy_without(slot(cpu_job.pid, CPU, GATE), tmp_path)
    env = job.environment() | {"LD_PRELOAD": str(copy), "LD_BIND_NOW": "1"}
    with job.start(env=env) as running:
        running.load("eager.mlp")
        assert Linkage(running.pid).slots(CPU, GATE) == []
        with systrace.attach(running.pid, trace):
            log = running.run(ITERATIONS)
        profile = running.profile(ITERATIONS)
    copy.unlink()
    assert tiers(trace) == ["uprobes"]
    assert_same(trace.paths(log), profile.paths())


@pytest.fixture
def owners_trace():
    """pytest's own folders are closed to other users."""
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, OWNER, OWNER)
        yield Trace(Path(home))


@contextlib.contextmanager
def launched_without_rights(trace, *options):
    """`eager.mlp` runs during the block, and on after the capture's end."""
    command = [*WITHOUT_RIGHTS, systrace.binary(), *options, "-o", trace.path, "--", *job.command()]
    home = str(trace.path.parent)
    env = job.environment() | {"HOME": home, "TORCHINDUCTOR_CACHE_DIR": home}
    with systrace.Capture(command, env) as capture:
        running = job.Job(capture)
        assert f"CapEff:\t{0:016x}" in Path(f"/proc/{capture.pid}/status").read_text()
        running.load("eager.mlp")
        running.spin(0.001)
        capture.wait_until_recording()
        yield capture
        assert capture.stderr.wait_for("systrace: waiting for process") is not None, str(capture)
        assert running.exit(0) == 0
    assert trace.losses() == []


def stop_when(capture, trace, *rows):
    wait_until(lambda: all(trace.count(it) >= 10 for it in rows), f"there are {rows}")
    os.kill(capture.pid, signal.SIGINT)


def addmms_by_step(trace):
    return Counter(trace.column("SELECT step FROM ops WHERE name = 'aten::addmm'"))


def test_without_root_minimal_has_steps(owners_trace):
    with launched_without_rights(owners_trace, "--level", "minimal") as capture:
        stop_when(capture, owners_trace, "steps")
    kinds = owners_trace.rows("SELECT DISTINCT source, microbatches FROM steps")
    assert kinds == [("optimizer", 1)]
    assert owners_trace.count("ops") == 0


def test_without_root_a_window_holds_its_steps(owners_trace):
    with launched_without_rights(owners_trace, "--steps", "20-22,600-601"):
        chosen = [20, 21, 22, 600, 601]
    assert owners_trace.column("SELECT step FROM steps WHERE probed ORDER BY step") == chosen
    assert addmms_by_step(owners_trace) == dict.fromkeys(chosen, 2)
    assert set(tiers(owners_trace)) == {"stubs"}


@pytest.mark.timed
def test_without_root_a_budget_keeps_whole_steps(owners_trace):
    with launched_without_rights(owners_trace, "--budget", "0.1%") as capture:
        stop_when(capture, owners_trace, "ops", "steps WHERE NOT probed")
    probed = owners_trace.column("SELECT step FROM steps WHERE probed")
    assert addmms_by_step(owners_trace) == dict.fromkeys(probed, 2) != {}


def test_without_root_a_capture_states_its_inflation(owners_trace):
    with launched_without_rights(owners_trace, "--baseline", "1s") as capture:
        stop_when(capture, owners_trace, "steps WHERE probed AND step > 100")
    assert tiers(owners_trace) == ["stubs"]
    [total] = owners_trace.sql("SELECT * FROM inflation WHERE part = 'total'")
    assert total["low"] <= total["high"]
    if total["share"] is None:
        assert total["note"].startswith("cannot tell")
    else:
        assert total["low"] <= total["share"] <= total["high"]
