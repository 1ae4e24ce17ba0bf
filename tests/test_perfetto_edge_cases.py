"""Perfetto must show every row of an awkward trace, at its exact time, with its arrows."""

import json
import os
import random
import subprocess
from collections import defaultdict

import perfetto
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

EPOCH = 1_800_000_000_000_000_001
DAY = 86_400 * 10**9
NEVER_ENDED = -1  # Perfetto's duration for a slice that did not end.

TEXT = {"name", "kind", "status", "class", "origin", "source", "note", "host", "command"}
DEFAULTS = {
    "ops": {"kind": "op", "status": "ok", "pid": 40, "tid": 41},
    "runtime_calls": {"class": "launch", "pid": 40, "tid": 41, "op_id": None},
    "kernels": {"origin": "op", "pid": 40, "device": 0, "stream": 7, "call_id": None},
}
SLICES = """
    SELECT s.name, ts, dur, depth, thread.name AS track, process.name AS process
    FROM slice s JOIN thread_track t ON t.id = s.track_id
    JOIN thread USING (utid) JOIN process USING (upid)
"""
ARROWS = """
    SELECT a.name AS call, b.name AS work
    FROM flow JOIN slice a ON a.id = slice_out JOIN slice b ON b.id = slice_in
"""


class Timeline:
    """Rows with distinct names, on their way through `systrace export` into Perfetto."""

    def __init__(self, folder):
        self.folder = folder
        self.parts = defaultdict(list)
        self.expected = {}

    def add(self, table, name, start, dur, rank=0, **columns):
        row_id = len(self.expected) + 1
        row = {"id": row_id, "name": name, "start_ns": EPOCH + start, "dur_ns": dur}
        self.parts[table, rank].append(row | DEFAULTS[table] | columns)
        shown = NEVER_ENDED if columns.get("status") == "open" else dur or 0
        self.expected[name] = (EPOCH + start, shown)
        return row_id

    def op(self, *args, **columns):
        return self.add("ops", *args, **columns)

    def call(self, *args, **columns):
        return self.add("runtime_calls", *args, **columns)

    def kernel(self, *args, **columns):
        return self.add("kernels", *args, **columns)

    def write(self):
        trace = self.folder / "trace"
        for (table, rank), rows in self.parts.items():
            schema = pa.schema((key, pa.string() if key in TEXT else pa.int64()) for key in rows[0])
            part = trace / table / f"rank={rank}" / "0.parquet"
            part.parent.mkdir(parents=True)
            pq.write_table(pa.Table.from_pylist(rows, schema), part, row_group_size=97)
        manifest = {"format": "systrace", "version": 1, "complete": True}
        (trace / "manifest.json").write_text(json.dumps(manifest))
        return trace

    def view(self):
        """Checks that every row shows with its own times; returns slices by name, and arrows."""
        export = self.folder / "export.json"
        command = [os.environ["SYSTRACE"], "export", self.write(), "--format", "chrome"]
        subprocess.run([*command, "-o", export], check=True)
        base = json.loads(export.read_bytes())["baseTimeNanoseconds"]
        problems, slices, arrows = perfetto.query_many(export, [perfetto.PROBLEMS, SLICES, ARROWS])
        assert problems == []
        assert len(slices) == len(self.expected)
        for row in slices:
            # Perfetto 52 undoes JSON's escapes only in a string that holds a quote.
            if '"' not in row["name"]:
                row["name"] = json.loads(f'"{row["name"]}"')
        assert {s["name"]: (base + s["ts"], s["dur"]) for s in slices} == self.expected
        return {s["name"]: s for s in slices}, sorted((a["call"], a["work"]) for a in arrows)


@pytest.fixture
def timeline(tmp_path):
    return Timeline(tmp_path)


def tracks(slices):
    return {name: row["track"] for name, row in slices.items()}


def test_the_check_notices_a_dropped_slice(tmp_path):
    events = [{"ph": "X", "name": "x", "pid": 1, "tid": 1, "ts": ts, "dur": 10} for ts in (0, 5)]
    (tmp_path / "overlap.json").write_text(json.dumps({"traceEvents": events}))
    assert perfetto.query(tmp_path / "overlap.json", perfetto.PROBLEMS) != []


def test_kernels_that_overlap_on_one_stream(timeline):
    timeline.kernel("first", 0, 100)
    timeline.kernel("overlapping", 50, 100)
    timeline.kernel("within both", 60, 10)
    timeline.kernel("touching", 100, 10)
    assert tracks(timeline.view()[0]) == {
        "first": "stream 7",
        "overlapping": "stream 7 (overlap 1)",
        "within both": "stream 7 (overlap 2)",
        "touching": "stream 7",
    }


def test_annotations_that_overlap_without_nesting(timeline):
    timeline.op("a", 0, 100, kind="annotation")
    timeline.op("b", 50, 100, kind="annotation")
    timeline.op("op", 60, 10)
    slices, _ = timeline.view()
    assert tracks(slices) == {"a": "thread 41", "b": "thread 41 (overlap 1)", "op": "thread 41"}


def test_calls_that_poke_out_of_their_op_move_and_keep_their_arrows(timeline):
    for name, at, start, dur in (("early", 100, -3, 20), ("late", 300, 90, 20), ("in", 500, 5, 9)):
        op = timeline.op(f"{name} op", at, 100)
        call = timeline.call(name, at + start, dur, op_id=op)
        timeline.kernel(f"{name} kernel", at + 150, 10, call_id=call)
    slices, arrows = timeline.view()
    moved = {name for name, track in tracks(slices).items() if "overlap" in track}
    assert moved == {"early", "late"}
    assert arrows == [(name, f"{name} kernel") for name in ("early", "in", "late")]


def test_equal_times_nest_parent_first(timeline):
    outer = timeline.op("outer", 0, 100)
    inner = timeline.op("inner", 0, 100)
    timeline.parts["ops", 0].reverse()
    call = timeline.call("call", 0, 100, op_id=inner)
    timeline.call("at the end", 100, 0, op_id=outer)
    timeline.kernel("kernel", 0, 0, call_id=call)
    slices, arrows = timeline.view()
    assert [slices[name]["depth"] for name in ("outer", "inner", "call")] == [0, 1, 2]
    assert arrows == [("call", "kernel")]


def test_zero_and_unknown_durations(timeline):
    hung = timeline.op("open", 0, None, status="open")
    timeline.op("starts with it", 0, 5)
    timeline.op("lost", 10, None, status="lost")
    for name, dur in (("unknown", None), ("zero", 0)):
        call = timeline.call(name, 20, dur, op_id=hung)
        timeline.kernel(f"{name} kernel", 30, 0, call_id=call)
    _, arrows = timeline.view()
    assert arrows == [("unknown", "unknown kernel"), ("zero", "zero kernel")]


def test_a_graph_launch_has_an_arrow_to_each_kernel(timeline):
    call = timeline.call("cudaGraphLaunch", 0, 10, **{"class": "graph_launch"})
    for n in range(5):
        timeline.kernel(f"node {n}", 20 + n, 10, call_id=call, stream=n % 2)
    timeline.kernel("its call is not stored yet", 90, 10, call_id=999)
    assert timeline.view()[1] == [("cudaGraphLaunch", f"node {n}") for n in range(5)]


def test_a_device_clock_that_runs_behind(timeline):
    call = timeline.call("call", 100, 10)
    timeline.kernel("starts before", 90, 50, call_id=call)
    timeline.kernel("ends before", 10, 50, call_id=call)
    # Perfetto points an arrow at whichever slice starts later.
    assert [set(arrow) for arrow in timeline.view()[1]] == [{"call", "starts before"}]


def test_any_name_and_any_nanosecond(timeline):
    names = ['"quoted"', "back\\slash\\", "line\nbreak\t\x1b", "é 字 😀 \u2028", "]}", "_Zbad"]
    for n, name in enumerate([*names, "x" * 100_000]):
        timeline.op(name, n * (DAY + 1), 2 * n + 1)
    text = " ".join(names) + "\\"
    timeline.parts["sources", 0] = [{"source": "cupti", "note": text}]
    timeline.parts["processes", 0] = [{"pid": 40, "host": text, "command": text}]
    assert timeline.view()[0]["]}"]["process"] == f"rank 0 CPU: {text}"


def test_very_deep_nesting(timeline):
    for depth in range(1000):
        timeline.op(f"level {depth}", depth, 5000 - 2 * depth)
    timeline.view()


def test_ranks_that_share_ids_stay_apart(timeline):
    for rank in (0, 1):
        timeline.op(f"op {rank}", rank, 100, rank=rank, pid=7, tid=7)
        timeline.kernel(f"kernel {rank}", rank, 100, rank=rank, pid=7, stream=7)
        timeline.op(f"later op {rank}", 200, 100, rank=rank, pid=7, tid=7)
    slices, _ = timeline.view()
    for rank in (0, 1):
        shown = [slices[f"{name} {rank}"] for name in ("op", "kernel", "later op")]
        assert [(s["process"], s["track"]) for s in shown] == [
            (f"rank {rank} CPU", "thread 7"),
            (f"rank {rank} GPU 0", "stream 7"),
            (f"rank {rank} CPU", "thread 7"),
        ]


@pytest.mark.parametrize("seed", range(3))
def test_a_random_tangle(timeline, seed):
    rng = random.Random(seed)
    expected = []
    for n in range(1000):
        start, tid = rng.randrange(2000), rng.choice([41, 42])
        dur = rng.choice([None, 0, 1, 2, 5, 30, 200])
        status = "ok" if dur is not None else rng.choice(["lost"] * 9 + ["open"])
        op = timeline.op(f"op {n}", start, dur, tid=tid, status=status)
        start += rng.randrange(-2, 3)
        dur, op = rng.choice([None, 0, 1, 4]), rng.choice([op, op, None])
        call = timeline.call(f"call {n}", start, dur, tid=tid, op_id=op)
        for k in range(rng.randrange(3)):
            name = f"kernel {n}.{k}"
            timeline.kernel(name, start + rng.randrange(9), rng.randrange(6), call_id=call)
            expected.append((f"call {n}", name))
    assert timeline.view()[1] == sorted(expected)
