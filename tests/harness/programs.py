"""Compiles the tests' small C programs and libraries."""

import subprocess
from pathlib import Path

from harness.gpu import simgpu

TESTS = Path(__file__).parents[1]
SHARED = ("-shared", "-fPIC")


def compile_c(source, output, *flags):
    command = ["gcc", "-O1", "-Wall", *simgpu.include_flags(), TESTS / source, *flags]
    subprocess.run([*command, "-o", output], check=True)
    return output


def compile_cuda(source, output):
    folder = simgpu.libraries()
    return compile_c(source, output, folder / "libcudart.so.13", folder / "libcuda.so.1")


def without_call(folder, call, action="SECCOMP_RET_ERRNO|EPERM"):
    """A wrapper for a command. Docker's seccomp profile gives the default answer."""
    flags = f"-DCALL=SYS_{call}", f"-DACTION={action}"
    return compile_c("programs/without_call.c", folder / f"without-{call}", *flags)
