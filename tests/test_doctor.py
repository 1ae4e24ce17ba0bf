"""`systrace doctor`, with each requirement met and then broken."""

import json
import os
import struct
import subprocess
from pathlib import Path

import pytest
from harness import gpu, job, systrace
from harness.programs import SHARED, compile_c, without_call
from harness.trace import times
from harness.users import as_nobody

from jobs.process import PATIENCE_S, Process

KERNEL_BTF = "/sys/kernel/btf/vmlinux"
OF_THE_HOST = ["architecture", "rights", "kernel", "btf", "perf events", "ptrace"]
OF_THE_JOB = ["torch", "glibc", "frameworks", "cupti", "rival"]


def doctor(*options, wrapper=(), env=None):
    command = [*wrapper, systrace.binary(), "doctor", "--format", "json", *options]
    done = subprocess.run(map(str, command), env=env, stdout=subprocess.PIPE, timeout=PATIENCE_S)
    findings = {it.pop("requirement"): it for it in json.loads(done.stdout)}
    statuses = [it["status"] for it in findings.values()]
    assert done.returncode == ("failed" in statuses)
    assert all(
        bool(it["fix"]) == (it["status"] in ("failed", "warning")) for it in findings.values()
    )
    return findings


def assert_says(finding, status, *words):
    assert finding["status"] == status, finding
    assert all(it in f"{finding['found']} {finding['fix']}" for it in words), finding


def test_a_fit_host(tmp_path):
    compile_c("sim-gpu/nvml/nvml.c", tmp_path / "libnvidia-ml.so.1", *SHARED)
    findings = doctor(env=os.environ | {"LD_LIBRARY_PATH": f"{tmp_path}:{gpu.simgpu.libraries()}"})
    assert {name: it["status"] for name, it in findings.items()} == {
        **dict.fromkeys([*OF_THE_HOST, "driver", "nvml"], "ok"),
        **dict.fromkeys(OF_THE_JOB, "skipped"),
    }
    assert_says(findings["driver"], "ok", "CUDA 13.")


def test_a_fit_job_is_left_as_it_was(gpu_job, trace):
    gpu_job.load("device.small")
    findings = doctor("--pid", gpu_job.pid)
    statuses = {it: findings[it]["status"] for it in [*OF_THE_HOST, *OF_THE_JOB, "driver"]}
    assert {it for it, status in statuses.items() if status != "ok"} == {"frameworks"}
    assert statuses["frameworks"] == "skipped"
    version = gpu_job.call("importlib.metadata.version", "torch").partition("+")[0]
    assert_says(findings["torch"], "ok", f"PyTorch {version}:")
    assert findings["glibc"]["found"] == os.confstr("CS_GNU_LIBC_VERSION").split()[1]
    gpu_job.run(1)
    assert not gpu_job.call("driver.count", "cupti_active")
    with systrace.attach(gpu_job.pid, trace):
        log = gpu_job.run(2)
        assert_says(doctor("--pid", gpu_job.pid)["ptrace"], "failed", "another systrace")
    assert trace.launches(log) == times(2, gpu.SMALL)


def test_without_rights(cpu_job):
    findings = doctor("--pid", cpu_job.pid, wrapper=as_nobody())
    assert_says(findings["rights"], "failed", "sudo", "CAP_BPF")
    assert_says(findings["ptrace"], "failed", "CAP_SYS_PTRACE")
    assert_says(findings["kernel"], "skipped")


@pytest.mark.parametrize(
    ("call", "action", "requirement", "status", "word"),
    [
        ("bpf", "EPERM", "rights", "failed", "seccomp"),
        ("bpf", "ENOSYS", "kernel", "failed", "5.15"),
        ("perf_event_open", "EPERM", "perf events", "warning", "--stacks"),
        ("ptrace", "EPERM", "ptrace", "failed", "--no-inject"),
    ],
)
def test_a_forbidden_system_call(tmp_path, call, action, requirement, status, word):
    wrapper = without_call(tmp_path, call, f"SECCOMP_RET_ERRNO|{action}")
    assert_says(doctor(wrapper=[wrapper])[requirement], status, word)


def test_without_btf():
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs no /sys/kernel/btf && "$@"', "sh"]
    assert_says(doctor(wrapper=hidden)["btf"], "warning", "CONFIG_DEBUG_INFO_BTF")


def test_a_btf_kind_from_the_future_costs_no_thread_states(cpu_job, trace, tmp_path):
    btf = Path(KERNEL_BTF).read_bytes()
    magic, header, types_at, types_size, strings_at, strings_size = struct.unpack_from("6I", btf)
    types = btf[header + types_at :][:types_size] + struct.pack("4I", 0, 30 << 24, 0, 0)
    strings = btf[header + strings_at :][:strings_size]
    header = struct.pack("6I", magic, 24, 0, len(types), len(types), strings_size)
    (future := tmp_path / "btf").write_bytes(header + types + strings)
    wrapper = ["unshare", "--mount", "sh", "-c", f'mount --bind "$0" {KERNEL_BTF} && "$@"', future]
    cpu_job.load("loops.no_steps")
    options = "--pid", cpu_job.pid, "--baseline", 0, "--duration", "100ms", "-o", trace.path
    with systrace.Capture([*wrapper, systrace.binary(), *options], os.environ) as capture:
        capture.finish()
    assert trace.count("thread_states"), str(capture)


def test_another_architecture_is_refused_a_capture_and_still_reads(attached_gpu_capture, tmp_path):
    def on_i686(*arguments):
        command = ["setarch", "i686", systrace.binary(), *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    assert_says(doctor(wrapper=["setarch", "i686"])["architecture"], "failed", "i686", "x86-64")
    for arguments in (["top"], ["-o", tmp_path / "trace", "--", "touch", tmp_path / "ran"]):
        refusal = on_i686(*arguments)
        assert refusal.returncode == 1 and "only on x86-64" in refusal.stderr
    assert list(tmp_path.iterdir()) == []
    assert on_i686("report", attached_gpu_capture[0].path).returncode == 0


def test_a_rival_is_named_and_keeps_its_records():
    with gpu.start() as running:
        running.load("device.small")
        running.start_profiler()
        assert_says(doctor("--pid", running.pid)["rival"], "failed", "torch.profiler")
        running.run(5)
        assert len(running.stop_profiler().of("kernel")) == 10


def test_an_old_cupti_is_not_started():
    with job.start(env=gpu.environment(SIMGPU_CUPTI_VERSION="22")) as running:
        running.call("plain.load_cuda")
        before = running.mapped_code()
        assert_says(doctor("--pid", running.pid, "--no-inject")["cupti"], "skipped", "--no-inject")
        assert running.mapped_code() == before
        running.load("device.small")
        assert_says(doctor("--pid", running.pid)["cupti"], "warning", "22", "12.6")
        assert not running.call("driver.count", "cupti_active")


def test_a_job_with_nothing_that_is_needed(tmp_path):
    (tmp_path / "static.c").write_text(
        '#include <stdio.h>\nint main() { puts("up"); fflush(0); getchar(); }'
    )
    program = compile_c(tmp_path / "static.c", tmp_path / "static", "-static")
    with Process([program], {"CUDA_INJECTION64_PATH": "/nsight/\x1b[2Jtool.so"}) as process:
        process.stdout.wait_for("up")
        findings = doctor("--pid", process.pid, "--no-inject")
        table = systrace.run("doctor", "--pid", process.pid, "--no-inject").stdout
    assert_says(findings["torch"], "failed", "none of libtorch, TensorFlow, JAX and CUDA")
    assert_says(findings["glibc"], "failed", "2.28")
    assert_says(findings["rival"], "failed", "/nsight/")
    assert_says(findings["driver"], "warning", "libcuda")
    assert "\x1b" not in table and all(it["fix"] in table for it in findings.values() if it["fix"])


def test_a_process_that_is_no_job_is_not_entered():
    with Process(["cat"], os.environ) as process:
        assert_says(doctor("--pid", process.pid)["ptrace"], "skipped", "would not enter")
        assert "memfd" not in Path(f"/proc/{process.pid}/maps").read_text()
