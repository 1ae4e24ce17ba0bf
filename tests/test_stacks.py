"""`--stacks`: what it samples, where it places ops and kernels, and its flame graphs."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from harness import gpu, job, systrace
from harness.lines import line_of
from harness.trace import Trace, during

OTHER_PYTHONS = [it for it in os.environ.get("SYSTRACE_TEST_CPYTHONS", "").split(":") if it]


@pytest.fixture(scope="module", params=[sys.executable, *OTHER_PYTHONS])
def any_python(request):
    with job.start(request.param, gpu.environment()) as running:
        running.call("plain.load_cuda")
        yield running


def unfold(text):
    pairs = (line.rpartition(" ") for line in text.splitlines())
    return Counter({stack: int(weight) for stack, _, weight in pairs})


def shares(weights):
    """Of the stacks that end in `burn`. Its own line is left out: py-spy reads it at leisure."""
    found = Counter()
    for stack, weight in weights.items():
        # Now and then a stack cannot be read to its root, and says so.
        if caller := re.match(r"(?!\[more frames)(.*);burn \(", stack):
            found[caller[1]] += weight
    assert found.total() > 0.9 * weights.total()
    return {stack: weight / found.total() for stack, weight in found.items()}


@pytest.mark.timed
def test_stacks_agree_with_py_spy(any_python, trace, tmp_path):
    any_python.load("plain.calls")
    any_python.spin()
    theirs = tmp_path / "py-spy.txt"
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--pid", str(any_python.pid)]
    options = ["--duration", "3", "--rate", "300", "--format", "raw", "--full-filenames"]
    with systrace.attach(any_python.pid, trace, "--stacks", "--no-inject"):
        subprocess.run([*spy, *options, "--output", theirs], check=True)
    ours = Counter(dict(trace.rows("SELECT stack, count(*) FROM samples GROUP BY stack")))
    # From 3.13, py-spy shows a frame that CPython hides from its own tracebacks.
    theirs = unfold(theirs.read_text().replace("__init__ (__init__);", ""))
    ours, theirs = shares(ours), shares(theirs)
    assert len(ours) == 3
    # Five standard errors of the difference.
    assert ours == pytest.approx(theirs, abs=0.13)
    assert trace.losses() == []


def test_layers_and_sleeps_are_named_on_every_python(any_python, trace):
    any_python.load("plain.layers")
    systrace.record(any_python, trace, 10, "--no-inject")
    found = trace.rows("SELECT DISTINCT source_line, model, layer FROM waits WHERE layer <> ''")
    assert found == [(line_of("nn/module.py", "time.sleep"), "Module", "blocks.1.inner")]


def test_each_collection_is_a_stall(any_python, trace):
    any_python.load("plain.collections")
    log = systrace.record(any_python, trace, 5, "--no-inject")
    assert trace.count(f"stalls WHERE cause = 'gc' AND {during(log)}") == 5


def test_a_wait_for_the_gil_is_a_stall(any_python, trace):
    any_python.load("plain.contention")
    log = systrace.record(any_python, trace, 10, "--no-inject")
    waited_ns = trace.value(f"""
        SELECT sum(dur_ns) FROM stalls
        WHERE cause = 'gil' AND tid = {any_python.pid} AND {during(log)}""")
    assert 0 < waited_ns < log[-1]["end_ns"] - log[0]["start_ns"]


@pytest.fixture(scope="module")
def sampled(gpu_job, tmp_path_factory):
    trace = Trace(tmp_path_factory.mktemp("sampled"))
    gpu_job.load("modules.train")
    # With uprobes, samples are all that there is to go by.
    systrace.record(gpu_job, trace, 6_000, "--stacks", "--ops", "ebpf")
    return trace


@pytest.mark.parametrize(
    ("op", "text", "module"),
    [("aten::sin", "x.sin()", "Outer/Inner"), ("aten::erf", "x.erf()", "Outer")],
)
def test_ops_and_kernels_get_their_line_and_module(sampled, op, text, module):
    ops = f"ops WHERE name = '{op}' AND step IN (SELECT step FROM steps)"
    expected = [(line_of("modules.py", text), module, sampled.count(ops))]
    columns = "SELECT source_line, module, count(*)"
    of_ops = f"{columns} FROM op_sources WHERE id IN (SELECT id FROM {ops}) GROUP BY 1, 2"
    assert sampled.rows(of_ops) == expected
    kernels = f"SELECT id FROM kernels WHERE op_id IN (SELECT id FROM {ops})"
    of_kernels = f"{columns} FROM kernel_sources WHERE id IN ({kernels}) GROUP BY 1, 2"
    assert sampled.rows(of_kernels) == expected
    bases = sampled.column("SELECT DISTINCT basis FROM op_sources ORDER BY basis")
    assert bases == ["sampled", "sampled in other steps"]


def test_native_frames_are_named(sampled):
    assert sampled.count("samples WHERE native_stack LIKE '%at::_ops::erf::call%'") > 0


def test_the_flame_graph_of_the_cpu_has_every_sample(sampled):
    flames = unfold(systrace.output("export", sampled.path, "--format", "folded", "-o", "-"))
    assert flames.total() == sampled.value("SELECT sum(period_ns) FROM samples")
    assert any(re.search(r"forward \(.*modules\.py:\d+\);.*at::_ops::erf", it) for it in flames)


def test_the_flame_graph_of_the_gpu_has_every_kernel(sampled):
    options = ["--format", "folded", "--weight", "gpu", "--steps", "10-19", "-o", "-"]
    flames = unfold(systrace.output("export", sampled.path, *options))
    work = "SELECT sum(dur_ns) FROM gpu_work WHERE step BETWEEN 10 AND 19"
    assert flames.total() == sampled.value(work)
    [stack] = [it for it in flames if ";aten::erf;" in it]
    assert f"forward ({line_of('modules.py', 'x.erf()')});aten::erf;" in stack


def test_a_trace_without_samples_has_no_flame_graph_of_the_cpu(attached_gpu_capture):
    options = ["--format", "folded", "--weight", "cpu", "-o", "-"]
    result = systrace.run("export", attached_gpu_capture[0].path, *options)
    assert (result.returncode, result.stdout) == (1, "")
    assert "record with --stacks" in result.stderr
