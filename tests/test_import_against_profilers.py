"""Imports of what PyTorch, JAX, Keras and systrace record, against PyTorch and xprof."""

import gzip
import json
import subprocess
import sys
from collections import Counter

import pytest
from harness import samples, systrace, xla
from harness.reports import report
from harness.tables import CONTENT, Tables, imported


@pytest.mark.parametrize("has_ids", [True, False], ids=["by id", "by time"])
def test_kernels_have_the_ops_that_torch_profiler_gives_them(gpu_profile, has_ids, tmp_path):
    text = gpu_profile.text if has_ids else gpu_profile.text.replace('"External id"', '"other"')
    (tmp_path / "profile.json").write_text(text)
    tables = imported(tmp_path / "trace", tmp_path / "profile.json")
    kernels = gpu_profile.of("kernel")
    expected = Counter((gpu_profile.owner(it)["name"], it["name"]) for it in kernels)
    found = tables.rows("SELECT o.name, k.name FROM kernels k LEFT JOIN ops o ON o.id = k.op_id")
    assert expected and Counter(found) == expected


LOOPS = """
import sys, torch
from torch.profiler import profile, schedule, tensorboard_trace_handler
for wait, iterations in ((1, 12), (0, 8)):
    plan = schedule(wait=wait, warmup=1, active=3)
    handler = tensorboard_trace_handler(f"{sys.argv[1]}/wait-{wait}")
    with profile(schedule=plan, on_trace_ready=handler) as profiler:
        for _ in range(iterations):
            torch.nn.Linear(8, 8)(torch.ones(8)).sum().backward()
            profiler.step()
"""


def test_a_real_loop_that_ends_in_a_cycle_leaves_no_empty_step(tmp_path):
    subprocess.run([sys.executable, "-c", LOOPS, tmp_path], check=True)
    for logs in ("wait-1", "wait-0"):
        tables = imported(tmp_path / f"{logs}-trace", tmp_path / logs)
        assert "1 rank, 6 steps" in tables.stderr and "warning" not in tables.stderr


def test_a_live_capture_survives_an_export(attached_gpu_capture, tmp_path):
    live, _ = attached_gpu_capture
    systrace.output("export", live.path, "--format", "chrome", "-o", tmp_path / "live.json")
    again = imported(tmp_path / "trace", tmp_path / "live.json")
    for part in CONTENT:
        assert again.content(part) == Tables(live.path).content(part), part


def beside_xprof(xplane, tmp_path):
    (tmp_path / "xprof.json").write_text(json.dumps(xla.run(xla.convert, xplane)))
    return imported(tmp_path / "ours", xplane), imported(tmp_path / "its", tmp_path / "xprof.json")


def assert_agree(ours, its, table, columns):
    """xprof passes its times through doubles."""
    query = f"SELECT start_ns, dur_ns, {columns} FROM {table} ORDER BY {columns}, start_ns, dur_ns"
    found, expected = ours.rows(query), its.rows(query)
    assert [it[2:] for it in found] == [it[2:] for it in expected] != []
    for column in (0, 1):
        times = [[it[column] for it in rows] for rows in (found, expected)]
        assert times[0] == pytest.approx(times[1], abs=1)


@pytest.mark.parametrize("record", [xla.record_jax, xla.record_keras], ids=["jax", "keras"])
def test_what_is_written_on_the_cpu_agrees_with_xprof(record, tmp_path):
    xla.run(record, tmp_path / "logs")
    [xplane] = (tmp_path / "logs").rglob("*.xplane.pb")
    ours, its = beside_xprof(xplane, tmp_path)
    # xprof makes up spans for a thread pool's marks, and adds its number to a step's name.
    recorded = "ops WHERE name <> 'ThreadpoolListener::Region'"
    assert_agree(ours, its, recorded, "tid, regexp_replace(name, '^train \\d+$', 'train')")
    assert_agree(ours, its, "steps", "step")
    folder = imported(tmp_path / "folder", tmp_path / "logs")
    assert folder.content("ops") == ours.content("ops") and "warning" not in folder.stderr


def test_a_gpus_xplane_agrees_with_xprof(tmp_path):
    packed = samples.folder("native") / "jax-mi300-8gpu.xplane.pb.gz"
    (tmp_path / "a.xplane.pb").write_bytes(gzip.decompress(packed.read_bytes()))
    ours, its = beside_xprof(tmp_path / "a.xplane.pb", tmp_path)
    assert_agree(ours, its, "kernels", "device, stream, name, grid_x, block_x, correlation_id")
    assert_agree(ours, its, "runtime_calls", "tid, name, class, correlation_id")
    assert imported(tmp_path / "packed", packed).content("kernels") == ours.content("kernels")


def message(*fields):
    """A protobuf, from pairs of a field's number and an integer, a text or a message."""

    def varint(number):
        return (
            bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)
        )

    def field(number, value):
        if isinstance(value, int):
            return varint(number << 3) + varint(value)
        value = value.encode() if isinstance(value, str) else value
        return varint(number << 3 | 2) + varint(len(value)) + value

    return b"".join(field(*it) for it in fields)


def test_a_tpus_xplane_agrees_with_xprof(tmp_path):
    names = ["0", "1", "while.1", "fusion.2", "all-reduce.3"]

    def line(id, name, events):
        times = [(names.index(it) + 1, start * 10**6, us * 10**6) for it, start, us in events]
        events = [(4, message((1, kind), (2, start), (3, ps))) for kind, start, ps in times]
        return 3, message((1, id), (2, name), (3, 1000), *events)

    ops = [("while.1", 0, 90), ("fusion.2", 0, 60), ("all-reduce.3", 60, 30)]
    plane = message(
        (2, "/device:TPU:0"),
        line(1, "Steps", [("0", 0, 100), ("1", 100, 100)]),
        line(3, "XLA Ops", [(it, at + start, us) for at in (0, 100) for it, start, us in ops]),
        *[(4, message((1, n), (2, message((1, n), (2, it))))) for n, it in enumerate(names, 1)],
    )
    (tmp_path / "tpu.xplane.pb").write_bytes(message((1, plane)))
    ours, its = beside_xprof(tmp_path / "tpu.xplane.pb", tmp_path)
    assert_agree(ours, its, "kernels", "device, name")
    device = report(ours.path)["device_in_steps"]
    times = [device[f"{it}_ns"] for it in ("span", "compute", "communication")]
    assert times == [200_000, 120_000, 60_000]
    ours.assert_survives_export()
