"""Libraries are found through the job's own mappings, wherever and whenever it loads them."""

import importlib.util
import shutil
from pathlib import Path

from harness import gpu, job, systrace
from harness.trace import times

from jobs.process import wait_until

SITE = Path(importlib.util.find_spec("torch").origin).parents[1]
LIBTORCH = "torch/lib/libtorch_cpu.so"


def test_a_job_in_its_own_pid_and_mount_namespaces(trace, tmp_path):
    # Only the job has libtorch at this path, and it shares no /dev/shm with systrace.
    private = tmp_path / "site"
    private.mkdir()
    script = f"""
        mount --bind "$0" "$1" && mount -t tmpfs private /dev/shm &&
        export LD_PRELOAD="$1/{LIBTORCH}" && shift && exec "$@"
    """
    unshare = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", script, SITE, private]
    with job.start(env=gpu.environment(), wrapper=unshare) as running:
        running.load("device.small")
        assert running.pid == 1
        assert str(private / LIBTORCH) in running.mapped_code()
        assert not (private / LIBTORCH).exists()
        outer = running.process.pid
        [host_pid] = Path(f"/proc/{outer}/task/{outer}/children").read_text().split()
        with systrace.attach(host_pid, trace):
            log = running.run(5)
    assert trace.launches(log) == times(5, gpu.SMALL)
    assert trace.column("SELECT DISTINCT tid FROM runtime_calls") == [log[0]["tid"]]
    assert trace.losses() == []


def test_a_library_whose_file_was_deleted(trace, tmp_path):
    # The copy finds its dependencies relative to itself.
    copy = tmp_path / LIBTORCH
    copy.parent.mkdir(parents=True)
    (tmp_path / "nvidia").symlink_to(SITE / "nvidia")
    for library in (SITE / LIBTORCH).parent.iterdir():
        if library.name != copy.name:
            (copy.parent / library.name).symlink_to(library)
    shutil.copy(SITE / LIBTORCH, copy)
    with job.start(env=job.environment() | {"LD_PRELOAD": str(copy)}) as running:
        copy.unlink()
        running.load("loops.no_steps")
        mapped = [path for path in running.mapped_code() if copy.name in path]
        assert mapped == [f"{copy} (deleted)"]
        with systrace.attach(running.pid, trace):
            log = running.run(5)
    assert trace.op_counts(log) == {"aten::mm": 5}


def assert_traced_once_it_starts(running, trace):
    with systrace.attach(running.pid, trace):
        running.load("device.small")
        running.spin(pause=0.01)
        wait_until(lambda: trace.count("kernels WHERE op_id IS NOT NULL"), "kernels have ops")
        log = running.run(5)
    assert trace.launches(log) == times(5, gpu.SMALL)


def test_cuda_initialized_after_attach(trace):
    with gpu.start() as running:
        assert not running.call("torch.cuda.is_initialized")
        assert_traced_once_it_starts(running, trace)


def test_libtorch_and_libcudart_loaded_after_attach(trace):
    with job.start(env=gpu.environment()) as running:
        # Loads the driver alone, since a process with neither library is refused.
        running.call("driver.count", "kernels")
        assert not any("libtorch" in path or "libcudart" in path for path in running.mapped_code())
        assert_traced_once_it_starts(running, trace)


def test_a_mapped_path_that_is_not_utf8_keeps_no_sidecar_out(trace, tmp_path):
    with job.fork() as running:
        running.load("loops.no_steps")
        running.call("plain.map_a_file_whose_name_is_no_text", str(tmp_path))
        with systrace.attach(running.pid, trace):
            log = running.run(5)
    assert trace.source("ops")["tier"] == "stubs"
    assert trace.op_counts(log) == {"aten::mm": 5}
