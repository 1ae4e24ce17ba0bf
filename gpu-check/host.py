"""What this host is, and which of the rights that systrace needs are missing on it."""

import os
import platform
import subprocess
from pathlib import Path
from typing import Any

CAP_SYS_PTRACE = 19
CAP_SYS_ADMIN = 21
CAP_PERFMON = 38
CAP_BPF = 39


def describe(binary: Path) -> dict[str, Any]:
    gpu_fields = "--query-gpu=name,driver_version"
    return {
        "kernel": platform.release(),
        "glibc": platform.libc_ver()[1],
        "python": platform.python_version(),
        "cores": os.cpu_count(),
        "user": os.geteuid(),
        "driver": read("/proc/driver/nvidia/version") or None,
        "nvidia_smi": output_of("nvidia-smi", gpu_fields, "--format=csv,noheader"),
        "systrace": output_of(str(binary), "--version"),
        "obstacles": obstacles(),
    }


def obstacles() -> list[str]:
    """These only explain a refusal. Every check is tried regardless."""
    status = dict(line.partition(":")[::2] for line in read("/proc/self/status").splitlines())
    capabilities = int(status.get("CapEff", "0"), 16)

    def has(capability: int) -> bool:
        return bool(capabilities >> capability & 1)

    scope = read("/proc/sys/kernel/yama/ptrace_scope")
    found = {
        "no BPF rights: run as root, in a privileged container if in one": not (
            has(CAP_SYS_ADMIN) or (has(CAP_BPF) and has(CAP_PERFMON))
        ),
        "no BPF rights in a user namespace: run as the host's root": (
            read("/proc/self/uid_map").split() not in ([], ["0", "0", "4294967295"])
        ),
        "the kernel shows no uprobes: use a host with them, and not a sandbox such as gVisor": (
            not Path("/sys/bus/event_source/devices/uprobe").exists()
        ),
        "the kernel has no BTF: use one built with CONFIG_DEBUG_INFO_BTF": (
            not Path("/sys/kernel/btf/vmlinux").exists()
        ),
        "no ptrace rights: run as root, or with CAP_SYS_PTRACE": (
            scope in ("1", "2") and not has(CAP_SYS_PTRACE)
        ),
        "ptrace is off until reboot: kernel.yama.ptrace_scope is 3": scope == "3",
        "a seccomp filter may refuse BPF or injection: run without one": (
            status.get("Seccomp", "0").strip() != "0"
        ),
    }
    return [obstacle for obstacle, applies in found.items() if applies]


def read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""


def output_of(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=5)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (done.stdout + done.stderr).strip()
