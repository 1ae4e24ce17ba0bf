"""What this host is, and which of the rights that systrace needs are missing on it."""

import json
import os
import platform
import subprocess
from pathlib import Path
from typing import Any


def describe(binary: Path) -> dict[str, Any]:
    findings = doctor(binary)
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
        "doctor": findings,
        "obstacles": obstacles(findings),
    }


def doctor(binary: Path, pid: int | None = None) -> list[dict[str, str]]:
    options = ["--pid", str(pid)] if pid else []
    said = output_of(str(binary), "doctor", "--format", "json", *options, timeout=90)
    try:
        findings: list[dict[str, str]] = json.JSONDecoder().raw_decode(said)[0]
    except ValueError:
        return [{"status": "failed", "found": said, "fix": "run `systrace doctor` by hand"}]
    return findings


def obstacles(findings: list[dict[str, str]]) -> list[str]:
    """These only explain a refusal. Every check is tried regardless."""
    return [f"{it['found']}: {it['fix']}" for it in findings if it["status"] == "failed"]


def read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""


def output_of(*command: str, timeout: int = 5) -> str:
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (done.stdout + done.stderr).strip()
