"""What a tracer could leave behind in a process, as /proc shows it."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PAGE = 4096
# With a private copy of some page. The groups are its start, end and offset.
CHANGED_CODE = re.compile(
    r"^(\w+)-(\w+) r-xp (\w+) \S+ [1-9].*\n(?:[A-Z].*\n)*?Anonymous: +[1-9]", re.MULTILINE
)


@dataclass(frozen=True)
class Holdings:
    threads: int
    descriptors: int
    mappings: int

    @staticmethod
    def of(pid: int) -> "Holdings":
        threads, descriptors = (len(os.listdir(f"/proc/{pid}/{it}")) for it in ("task", "fd"))
        return Holdings(threads, descriptors, Path(f"/proc/{pid}/maps").read_text().count("\n"))


def thread_fields(pid: int, name: str) -> list[str]:
    """One field of each thread's status."""
    values = []
    for status in Path(f"/proc/{pid}/task").glob("*/status"):
        with suppress(OSError):
            values += re.findall(rf"^{name}:\s*(\S*)", status.read_text(), re.MULTILINE)
    return values


def is_stopped(pid: int) -> bool:
    return bool({"t", "T"} & set(thread_fields(pid, "State")))


def has_sidecar(pid: int) -> bool:
    """Its threads or its channel. The library itself stays."""
    channel = re.search(r" rw-s .*memfd:systrace", Path(f"/proc/{pid}/maps").read_text())
    return "systrace" in thread_fields(pid, "Name") or channel is not None


def probed_pages(pid: int) -> int:
    """Pages of code that differ from their files. A mapping's last may hold the trampoline."""
    count = 0
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for found in CHANGED_CODE.findall(Path(f"/proc/{pid}/smaps").read_text()):
            start, end, offset = (int(it, 16) for it in found)
            with open(f"/proc/{pid}/map_files/{start:x}-{end:x}", "rb", buffering=0) as file:
                for at in range(0, end - start - PAGE, PAGE):
                    mapped = os.pread(memory.fileno(), PAGE, start + at)
                    count += mapped != os.pread(file.fileno(), PAGE, offset + at)
    return count
