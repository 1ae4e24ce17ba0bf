"""The analyses against PyTorch's key_averages() and CUDA's own occupancy calculator."""

import itertools
import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import samples, systrace
from harness.trace import Trace


def imported(path, folder):
    trace = Trace(folder)
    systrace.output("import", path, "-o", trace.path)
    return trace


PROFILE = """
import json, sys, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with torch.profiler.profile(record_shapes=True, with_stack=True) as profile:
    for batch in (2, 3, 3):
        with torch.profiler.record_function("forward"):
            loss = model(torch.ones(batch, 8)).sum()
        loss.backward()
        optimizer.step()
profile.export_chrome_trace(sys.argv[1])
print(json.dumps([
    [row.key, row.input_shapes, row.count, row.self_cpu_time_total, row.cpu_time_total]
    for row in profile.key_averages(group_by_input_shape=True)
]))
"""


def test_operators_agree_with_key_averages_by_shape_and_with_python_stacks(tmp_path):
    path = tmp_path / "profile.json"
    printed = subprocess.check_output([sys.executable, "-c", PROFILE, path])
    theirs = {(name, str(shapes or [])): rest for name, shapes, *rest in json.loads(printed)}
    trace = imported(path, tmp_path)
    assert trace.count("ops WHERE kind = 'python'") > 0
    ours = trace.rows("""
        SELECT name, coalesce(input_shapes, '[]'), calls, self_host_ns / 1e3, total_host_ns / 1e3
        FROM operators_by_shape WHERE name LIKE 'aten::%' AND name NOT LIKE '%foreach%'""")
    assert len(ours) > 40
    for name, shapes, *figures in ours:
        assert figures == pytest.approx(theirs[name, shapes], abs=0.01), (name, shapes)
    # The annotation's children are Python frames, and the ops are inside those.
    [(own, whole)] = trace.rows(
        "SELECT self_host_ns, total_host_ns FROM operators WHERE name = 'forward'"
    )
    inside = ("aten::ones", "aten::linear", "aten::relu", "aten::sum")
    ops = trace.value(f"""
        SELECT sum(o.dur_ns) FROM ops o JOIN ops f
        ON f.name = 'forward' AND o.start_ns BETWEEN f.start_ns AND f.start_ns + f.dur_ns
        WHERE o.name IN {inside} AND op_kind(o.parent_id) <> 'op'""")
    assert own == whole - ops


CALCULATOR = """
#include <cuda_occupancy.h>
#include <cstdio>
int main() {
  cudaOccDeviceProp d;
  cudaOccFuncAttributes f;
  cudaOccDeviceState state;
  cudaOccResult r;
  int kib, threads, shared;
  while (scanf("%d.%d %d %d %d %d %d", &d.computeMajor, &d.computeMinor,
               &d.maxThreadsPerMultiprocessor, &kib, &threads, &f.numRegs, &shared) == 7) {
    d.maxThreadsPerBlock = f.maxThreadsPerBlock = 1024;
    d.regsPerBlock = d.regsPerMultiprocessor = 65536;
    d.warpSize = 32, d.numSms = 1, d.sharedMemPerBlock = 48 << 10;
    d.sharedMemPerMultiprocessor = kib << 10;
    d.reservedSharedMemPerBlock = d.computeMajor >= 8 ? 1024 : 0;
    d.sharedMemPerBlockOptin = (kib << 10) - d.reservedSharedMemPerBlock;
    f.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN, f.maxDynamicSharedSizeBytes = shared;
    if (cudaOccMaxActiveBlocksPerMultiprocessor(&r, &d, &f, &state, threads, shared)) return 1;
    printf("%f %u\\n", r.activeBlocksPerMultiprocessor * ((threads + 31) / 32) * 32.0 /
           d.maxThreadsPerMultiprocessor, r.limitingFactors);
  }
}
"""
# Threads and KiB of shared memory on a multiprocessor.
MULTIPROCESSORS = {
    "7.0": (2048, 96),
    "7.5": (1024, 64),
    "8.0": (2048, 164),
    "8.6": (1536, 100),
    "8.9": (1536, 100),
    "9.0": (2048, 228),
    "10.0": (2048, 228),
    "12.0": (1536, 100),
}
LIMITERS = {"warps": 1, "registers": 2, "shared memory": 4, "blocks": 8}


def test_occupancy_agrees_with_cudas_calculator(tmp_path):
    packages = Path(sysconfig.get_path("purelib"))
    header = next(packages.glob("nvidia/*/include/cuda_occupancy.h"), None)
    if header is None:
        pytest.skip("this PyTorch comes without CUDA's headers")
    program = tmp_path / "calculator"
    compiler = ["g++", "-xc++", "-", "-I", header.parent, "-o", program]
    subprocess.run(compiler, input=CALCULATOR, text=True, check=True)
    axes = MULTIPROCESSORS, (32, 100, 384, 1024), (16, 41, 168, 255), (0, 7000, 33000, 60000)
    cases = list(itertools.product(*axes))
    lines = [" ".join(map(str, (it, *MULTIPROCESSORS[it], *rest))) for it, *rest in cases]
    answers = subprocess.check_output(program, input="\n".join(lines), text=True).splitlines()
    values = ", ".join(str((at, *case)) for at, case in enumerate(cases))
    ours = imported(samples.FIXTURES / "h100-torch.json.gz", tmp_path).rows(f"""
        SELECT occupancy(c, t, r, s), occupancy_limiter(c, t, r, s)
        FROM (VALUES {values}) AS cases(n, c, t, r, s) ORDER BY n""")
    for case, answer, (occupancy, limiter) in zip(cases, answers, ours, strict=True):
        share, factors = answer.split()
        assert (occupancy or 0) == pytest.approx(float(share), abs=1e-5), case
        assert limiter is None or LIMITERS[limiter] & int(factors), case
