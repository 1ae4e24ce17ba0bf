"""What only a launch can do: trace with no rights, and see NVTX ranges."""

import os
import tempfile
from collections import Counter
from pathlib import Path

from harness import gpu, job, systrace
from harness.programs import compile_cuda
from harness.trace import Trace, during, times
from harness.users import OWNER, WITHOUT_RIGHTS

from jobs.process import wait_until


def test_a_user_without_bpf_gets_ops_steps_and_kernels(gpu_profile):
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, OWNER, OWNER)
        trace = Trace(Path(home))
        command = [*WITHOUT_RIGHTS, systrace.binary(), "-o", trace.path, "--", *job.command()]
        env = gpu.environment(HOME=home, TORCHINDUCTOR_CACHE_DIR=home)
        with systrace.Capture(command, env) as capture:
            running = job.Job(capture)
            assert f"CapEff:\t{0:016x}" in Path(f"/proc/{capture.pid}/status").read_text()
            running.load("device.train")
            capture.wait_until_recording()
            trace.wait_until_live("ops", "cupti")
            log = running.run(5)
            assert running.exit(0) == 0
        assert trace.kernels(log) == times(len(log), gpu_profile.kernels())
        assert trace.count(f"steps WHERE probed AND {during(log)}") >= len(log) - 1
        assert trace.losses() == []


def test_nvtx_ranges_are_annotations(trace):
    with systrace.launch(trace, env=gpu.environment()) as (capture, running):
        running.load("device.nvtx_ranges")
        capture.wait_until_recording()
        trace.wait_until_live("ops", "cupti")
        log = running.run(4)
        assert running.exit(0) == 0
    paths = [("outer",), ("outer", "inner"), ("outer", "inner", "aten::mm"), ("outer", "aten::neg")]
    assert trace.paths(log) == times(len(log), Counter(paths))
    query = f"SELECT DISTINCT kind, status FROM ops WHERE name = 'inner' AND {during(log)}"
    assert trace.rows(query) == [("annotation", "ok")]


def test_nvtx_ranges_need_no_pytorch(trace, tmp_path):
    program = compile_cuda("programs/ranges.c", tmp_path / "ranges")
    command = [systrace.binary(), "--step-on", "round", "-o", trace.path, "--", program]
    with systrace.Capture(command, gpu.environment()) as capture:
        capture.wait_until_recording()
        wait_until(lambda: trace.count("steps") >= 10, "there are steps enough")
        capture.send("")
        capture.finish()
    per_step = "SELECT count(*) FROM ops JOIN steps USING (step) WHERE name = 'round' GROUP BY step"
    assert set(trace.column(per_step)) == {1}
