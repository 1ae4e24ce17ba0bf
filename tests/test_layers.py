"""Layers and lines, forward and backward, in captures and in torch.profiler's files."""

import json
import sys
from collections import Counter

import pytest
from harness import gpu, job, reports, systrace
from harness.lines import WORKLOADS, line_of, trouble
from harness.trace import Trace, during

from jobs.process import Process

NAMES = ["", *(f"blocks.{it}{end}" for it in range(4) for end in ("", ".linear"))]


@pytest.mark.parametrize("options", [[], ["--level", "full"], ["--shapes"]], ids=str)
def test_every_op_has_its_line_and_layer(traced_job, trace, options):
    traced_job.load("troubles.train")
    log = systrace.record(traced_job, trace, 5, *options)

    def sources(op):
        query = f"SELECT source_line, layer FROM op_sources WHERE name = '{op}' AND {during(log)}"
        return Counter(trace.rows(query))

    bends = Counter({(trouble("bends"), f"blocks.{it}"): 5 for it in range(4)})
    assert sources("aten::tanh") == sources("aten::tanh_backward") == bends
    # A shared layer has the name that `named_modules()` gives it.
    assert sources("aten::addmm")[trouble("projects"), "blocks.0.linear"] == 5
    assert sorted(trace.column("SELECT layer FROM layers")) == NAMES
    links = trace.rows(f"""
        SELECT f.name, f.site_id = b.site_id, f.step = b.step OR f.step IS NULL FROM ops b
        JOIN ops f ON f.id = b.forward_id
        WHERE b.name = 'aten::tanh_backward' AND {during(log, "b.start_ns")}""")
    assert links == [("aten::tanh", True, True)] * 20


@pytest.fixture(scope="module")
def on_gpu(gpu_job, tmp_path_factory):
    trace = Trace(tmp_path_factory.mktemp("layers"))
    gpu_job.load("troubles.on_gpu")
    gpu_job.spin(job.PAUSE)
    with systrace.attach(gpu_job.pid, trace, "--steps", "3-12") as capture:
        capture.finish()
    return trace


def test_layers_add_up_to_the_kernels_that_they_launched(on_gpu):
    layers = {it["layer"]: it for it in on_gpu.sql("SELECT * FROM layers")}
    calls = {name: 20 if name == "blocks.0.linear" else 10 for name in NAMES}
    assert {name: it["calls"] for name, it in layers.items()} == calls
    for basis, column in (("exact", "forward_ns"), ("forward", "backward_ns")):
        own = f"layer = 'blocks.2' AND basis = '{basis}'"
        self_ns = on_gpu.value(f"SELECT sum(dur_ns) FROM kernel_sources WHERE {own}")
        assert layers["blocks.2"][f"self_{column}"] == self_ns > 0
        assert layers["blocks.2"][column] == self_ns + layers["blocks.2.linear"][column]
        assert layers[""][column] == sum(it[f"self_{column}"] for it in layers.values())
    assert on_gpu.count("kernel_sources") == on_gpu.count("kernels")


def test_the_report_folds_repeated_layers(on_gpu):
    assert "blocks.*.linear (×4) Linear 50 " in reports.text(on_gpu.path)


def test_an_export_keeps_the_layers(on_gpu, tmp_path):
    file = tmp_path / "export.json"
    systrace.output("export", on_gpu.path, "-o", file)
    again = Trace(tmp_path, file.name)
    for query in ("SELECT * FROM layers ORDER BY layer", "SELECT count(forward_id) FROM ops"):
        assert again.sql(query) == on_gpu.sql(query)


def test_a_layer_that_is_computed_again_counts_as_backward(gpu_job, trace):
    gpu_job.load("troubles.checkpointed")
    log = systrace.record(gpu_job, trace, 5)
    found = trace.rows(f"""
        SELECT layer, basis FROM op_sources WHERE name = 'aten::addmm' AND {during(log)}""")
    # The first pass may come before the model has been seen.
    assert Counter(found)["blocks.2.linear", "forward"] in (4, 5)
    assert trace.rows("SELECT DISTINCT model FROM layers") == [("Net",)]
    [(total, parts)] = trace.rows("SELECT max(backward_ns), sum(self_backward_ns) FROM layers")
    assert total == parts


def test_sleeps_count_for_their_layers(cpu_job, trace, tmp_path):
    cpu_job.load("troubles.sleeping")
    systrace.record(cpu_job, trace, 20, pause=0)
    odd = trace.rows("SELECT layer, direction, source_line FROM odd_layers")
    assert ("blocks.1", "forward", trouble("naps")) in odd
    assert ("blocks.3.linear", "backward", trouble("projects")) in odd
    assert f"sleeps longest in sleeping.<locals>.<lambda> at {trouble('naps')}" in reports.text(
        trace.path
    )

    cpu_job.load("troubles.train")
    before = Trace(tmp_path, "before")
    systrace.record(cpu_job, before, 20, pause=0)
    diff = json.loads(systrace.output("diff", before.path, trace.path, "--format", "json"))
    assert [it["name"] for it in diff["layers"][:2]] == ["blocks.1", "blocks.3.linear, backward"]
    assert trouble("naps").endswith(diff["lines_on_host"][0]["name"])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_slow_layers_are_found_under_trainer(trace, device):
    env = gpu.environment() if device == "cuda" else job.environment()
    with Process([sys.executable, WORKLOADS / "trainer.py", device], env) as process:
        with systrace.attach(job.Job(process).pid, trace, "--steps", "2-13") as capture:
            capture.finish()
    code = reports.report(trace.path)
    assert {(it["layer"], it["direction"], it["source_line"]) for it in code["odd_layers"]} >= {
        ("transformer.h.2.mlp", "forward", line_of("trainer.py", "# burns")),
        ("transformer.h.4.attn.c_proj", "backward", line_of("trainer.py", "# drags")),
    }
    assert code["sourced_share"] >= 0.95
    assert "The backward pass of transformer.h.4.attn.c_proj (Conv1D)" in reports.text(trace.path)


def profile_with_stacks(start, workload, steps, folder):
    file = folder / "profile.json"
    with start() as running:
        running.load(f"troubles.{workload}")
        running.start_profiler(with_stack=True)
        running.run(steps)
        running.ask("stop_profiler", str(file))
    return file


def attribution(events):
    """Kernel time by (innermost module, direction), from the file's own links and nesting."""
    spans = [it for it in events if it.get("ph") == "X"]

    def around(inner, wanted):
        own = (it for it in spans if it["tid"] == inner["tid"] and wanted(it))
        holders = [it for it in own if it["ts"] <= inner["ts"] <= it["ts"] + it["dur"]]
        return min(holders, key=lambda it: it["dur"], default=None)

    flows = {(it["ph"], it["id"]): it for it in events if it.get("cat") == "fwdbwd"}
    makers = {
        (end["tid"], end["ts"]): flows["s", id] for (ph, id), end in flows.items() if ph == "f"
    }
    calls = {it["args"].get("correlation"): it for it in spans if it["cat"].startswith("cuda_")}
    totals = Counter()
    for kernel in (it for it in spans if it["cat"] in ("kernel", "gpu_memcpy", "gpu_memset")):
        call = calls[kernel["args"]["correlation"]]
        evaluation = around(call, lambda it: "evaluate_function" in it["name"])
        if evaluation:
            times = (evaluation["ts"], evaluation["ts"] + evaluation["dur"])
            found = [
                it
                for (tid, ts), it in makers.items()
                if tid == call["tid"] and times[0] <= ts <= times[1]
            ]
            call = found[0] if found else None
        module = call and around(call, lambda it: it["name"].startswith("nn.Module: "))
        if module:
            totals[module["name"].split()[1], bool(evaluation)] += round(1000 * kernel["dur"])
    return totals


def test_an_imported_file_agrees_with_its_own_modules_and_flows(tmp_path):
    file = profile_with_stacks(gpu.start, "on_gpu", 3, tmp_path)
    events, trace = json.loads(file.read_text())["traceEvents"], Trace(tmp_path, file.name)
    layers, expected = trace.sql("SELECT * FROM layers"), attribution(events)
    calls = Counter(it["name"].split()[1] for it in events if it["name"].startswith("nn.Module: "))
    assert {it["layer"]: it["calls"] for it in layers} == calls
    for it in layers:
        assert it["self_forward_ns"] == pytest.approx(expected[it["layer"], False], abs=20)
        # The file leads nowhere from the sums of a shared layer's gradients, and we do.
        if it["layer"] != "Linear_0":
            assert it["self_backward_ns"] == pytest.approx(expected[it["layer"], True], abs=20)
    assert expected["Linear_1", True] > 0
    [line] = trace.column("SELECT DISTINCT source_line FROM op_sources WHERE name = 'aten::tanh'")
    assert any(it["name"] == "{}({}): forward".format(*line.rsplit(":", 1)) for it in events)


def test_an_imported_files_slow_function_is_named(tmp_path):
    file = profile_with_stacks(job.fork, "sleeping", 5, tmp_path)
    spans = [
        it
        for it in json.loads(file.read_text())["traceEvents"]
        if it["name"] == "nn.Module: Block_1"
    ]
    ours = Trace(tmp_path, file.name).value("SELECT forward_ns FROM layers WHERE layer = 'Block_1'")
    assert ours == pytest.approx(1000 * sum(it["dur"] for it in spans), rel=0.01)
    text = reports.text(file)
    assert "longest in <lambda> at " in text and "--stacks" not in text
