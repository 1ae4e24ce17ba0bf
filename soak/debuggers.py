"""Other tools must be able to enter a job that has been captured."""

import subprocess
import sys
from pathlib import Path

from jobs.failure import Failure, require
from jobs.process import PATIENCE_S

GDB = ["gdb", "-nx", "-batch", "--readnever", "-iex", "set debuginfod enabled off"]


def output(*command: str) -> str:
    name = Path(command[0]).name
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    except subprocess.TimeoutExpired:
        raise Failure(f"{name} hangs") from None
    require(done.returncode == 0, f"{name} failed: {done.stderr}")
    return done.stdout


def attach_gdb(pid: int) -> None:
    """It opens every library, and reads the symbols of none, which would take long."""
    listing = "-iex", "set auto-solib-add off", "-ex", "info sharedlibrary"
    rows = output(*GDB, *listing, "-p", str(pid)).splitlines()
    has_opened = any(it.startswith("0x") and f"/proc/{pid}/map_files/" in it for it in rows)
    require(has_opened, "gdb could not open the sidecar")


def attach_py_spy(pid: int) -> None:
    stacks = output(str(Path(sys.executable).with_name("py-spy")), "dump", "--pid", str(pid))
    require("main (soak/worker.py" in stacks or "main (worker.py" in stacks, f"py-spy saw {stacks}")
