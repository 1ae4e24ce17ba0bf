"""Runs a command on the simulated GPU: `PYTHON simgpu.py [--cache DIR] -- COMMAND...`.

The stand-ins are built for the CUDA 13 wheels that are installed for PYTHON.
"""

import argparse
import fcntl
import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "src"

COMPILER_FLAGS = [
    *("-O2", "-fPIC", "-shared", "-Wall"),
    # Entry points begin with `push %rbp`, as NVIDIA's do; that sets the price of a probe.
    *("-fno-omit-frame-pointer", "-fcf-protection=none", "-fno-shrink-wrap"),
    "-fno-schedule-insns2",
]


class BuildError(Exception):
    """The simulated GPU cannot be built."""


@dataclass(frozen=True)
class Library:
    """A stand-in, built from the folder `src/<name>`."""

    name: str
    soname: str
    # The real library, under `nvidia/`, whose exports this one copies.
    original: str | None
    # The library's own "not supported" status, returned by functions that are not simulated.
    unsupported: int
    versioned_symbols: bool = True


LIBRARIES = [
    Library("cuda", "libcuda.so.1", None, 801, versioned_symbols=False),
    Library("cudart", "libcudart.so.13", "cu13/lib", 801),
    Library("cupti", "libcupti.so.13", "cu13/lib", 27),
    Library("cublas", "libcublas.so.13", "cu13/lib", 15),
    Library("cublasLt", "libcublasLt.so.13", "cu13/lib", 15),
    Library("nccl", "libnccl.so.2", "nccl/lib", 5, versioned_symbols=False),
]

# Lists of names that the sources include: the header to read, and the pattern to collect.
NAME_LISTS = {
    "driver_functions": ("cupti_driver_cbid.h", r"CUPTI_DRIVER_TRACE_CBID_(cu\w+)"),
    "runtime_functions": ("cupti_runtime_cbid.h", r"CUPTI_RUNTIME_TRACE_CBID_(_*cuda\w+)"),
    "driver_errors": ("cuda.h", r"(CUDA_SUCCESS|CUDA_ERROR_\w+)"),
    "runtime_errors": ("driver_types.h", r"(cudaSuccess|cudaError[A-Z]\w+)"),
    "cupti_errors": ("cupti_result.h", r"(CUPTI_SUCCESS|CUPTI_ERROR_\w+)"),
}


def site_packages() -> Path:
    """The folder that holds this Python's NVIDIA and Triton wheels."""
    for entry in sys.path:
        if (Path(entry) / "nvidia/cu13/include/cupti.h").is_file():
            return Path(entry).resolve()
    raise BuildError(
        f"{sys.executable} has no CUDA 13 wheels; use a Python with torch 2.11 or later from PyPI"
    )


def include_flags() -> list[str]:
    """Compiler flags that find NVIDIA's headers. Only Triton's wheel carries `crt/`."""
    site = site_packages()
    return [
        *("-isystem", str(site / "nvidia/cu13/include")),
        *("-isystem", str(site / "nvidia/nccl/include")),
        *("-idirafter", str(site / "triton/backends/nvidia/include")),
    ]


def _run(*command: str | Path) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise BuildError(f"{command[0]} is missing; install g++ and binutils") from None
    if done.returncode:
        raise BuildError(f"{command[0]} failed:\n{done.stderr}")
    sys.stderr.write(done.stderr)
    return done.stdout


def _enumerators(name_list: str) -> list[str]:
    header, pattern = NAME_LISTS[name_list]
    text = (site_packages() / "nvidia/cu13/include" / header).read_text(errors="replace")
    return re.findall(rf"^\s*{pattern}\s*=\s*\d", text, re.MULTILINE)


def _exports(library: Library) -> list[str]:
    if library.original is None:
        return _enumerators("driver_functions")
    original = site_packages() / "nvidia" / library.original / library.soname
    return re.findall(r" [TW] (\w+)", _run("nm", "-D", "--defined-only", original))


def _build_library(library: Library, scratch: Path) -> None:
    """Every export that the sources do not define becomes a function that says so and fails."""
    stem = scratch / library.name
    exports = _exports(library)
    stem.with_suffix(".c").write_text(
        "#include <stdio.h>\n"
        "static int missing(const char *name) {\n"
        '  fprintf(stderr, "simgpu: %s is not simulated\\n", name);\n'
        f"  return {library.unsupported};\n"
        "}\n"
        + "".join(
            f'__attribute__((weak)) int {name}(void) {{ return missing("{name}"); }}\n'
            for name in exports
        )
    )
    _run("gcc", "-c", "-fPIC", "-fcf-protection=none", f"{stem}.c", "-o", f"{stem}.o")
    version = library.soname if library.versioned_symbols else ""
    stem.with_suffix(".map").write_text(
        f"{version} {{ global: simgpu_*; {'; '.join(exports)}; local: *; }};\n"
    )
    # One translation unit a library: parsing NVIDIA's headers is most of the build.
    stem.with_suffix(".cc").write_text(
        "".join(f'#include "{file}"\n' for file in sorted((SOURCES / library.name).glob("*.cc")))
    )
    _run(
        *("g++", "-std=c++17", *COMPILER_FLAGS, *include_flags(), f"-I{SOURCES}", f"-I{scratch}"),
        *(f"{stem}.cc", f"{stem}.o", "-o", scratch / library.soname, "-pthread", "-ldl"),
        f"-Wl,-soname,{library.soname},--version-script={stem}.map",
        "-Wl,-Bsymbolic-functions,-z,nodelete,-z,defs",
    )


def _build_loader(scratch: Path, final: Path) -> None:
    def literal(path: Path) -> str:
        return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(path)) + '"'

    redirects = {library.soname: literal(final / library.soname) for library in LIBRARIES}
    redirects["libcuda.so"] = redirects["libcuda.so.1"]
    # On a host with real GPUs, NVML would make torch count those.
    redirects["libnvidia-ml.so.1"] = "NULL"
    (scratch / "redirects.inc").write_text(
        "".join(f'{{"{name}", {path}}},\n' for name, path in redirects.items())
    )
    _run(
        *("gcc", *COMPILER_FLAGS, "-nostdlib", "-ffreestanding", "-fno-stack-protector"),
        *(f"-I{scratch}", SOURCES / "loader/redirect.c", "-o", scratch / "simgpu-loader.so"),
    )


def _build(final: Path) -> None:
    scratch = final.with_suffix(".building")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    for name_list in NAME_LISTS:
        lines = "".join(f"X({name})\n" for name in _enumerators(name_list))
        (scratch / f"{name_list}.inc").write_text(lines)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        builds = [pool.submit(_build_library, library, scratch) for library in LIBRARIES]
    if errors := [str(error) for build in builds if (error := build.exception())]:
        raise BuildError("\n".join(errors))
    _build_loader(scratch, final)
    for file in scratch.iterdir():
        if ".so" not in file.suffixes:
            file.unlink()
    (scratch / "libcuda.so").symlink_to("libcuda.so.1")
    scratch.rename(final)


def _fingerprint() -> str:
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for file in sorted(SOURCES.glob("*/*")):
        digest.update(f"{file.relative_to(SOURCES)}\0".encode() + file.read_bytes())
    for wheel in sorted(site_packages().glob("nvidia_*.dist-info")):
        digest.update(wheel.name.encode())
    return digest.hexdigest()[:16]


def libraries(cache: Path | None = None) -> Path:
    """The folder of stand-ins for this Python, which is built first if need be."""
    if cache is None:
        cache = Path(os.environ.get("SYSTRACE_CACHE") or Path.home() / ".cache/systrace")
        cache /= "sim-gpu"
    folder = cache.resolve() / _fingerprint()
    if not folder.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.is_dir():
                print(f"simgpu: building the simulated GPU in {folder}", file=sys.stderr)
                _build(folder)
    return folder


def environment(cache: Path | None = None) -> dict[str, str]:
    """The variables to add to a process's environment to put it on the simulated GPU."""
    folder = libraries(cache)
    loader = folder / "simgpu-loader.so"
    others = [
        module
        for module in os.environ.get("LD_AUDIT", "").split(":")
        if module and Path(module).name != loader.name
    ]
    return {
        "LD_AUDIT": ":".join([str(loader), *others]),
        # Triton links its launchers against the libcuda in this folder.
        "TRITON_LIBCUDA_PATH": str(folder),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs a command on the simulated GPU.")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="where to keep the builds")
    parser.add_argument("command", nargs="+", metavar="COMMAND")
    arguments = parser.parse_args()
    try:
        os.environ.update(environment(arguments.cache))
    except (BuildError, OSError) as error:
        sys.exit(f"simgpu: {error}")
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(arguments.command[0], arguments.command)
    except OSError as error:
        sys.exit(f"simgpu: cannot run {arguments.command[0]}: {error.strerror}")


if __name__ == "__main__":
    main()
