"""The linkage slots of the frameworks' libraries in a process. It shares no code with systrace."""

import mmap
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

# R_X86_64_64, R_X86_64_GLOB_DAT and R_X86_64_JUMP_SLOT.
SYMBOLIC = {1, 6, 7}
# What only the loader writes. A relocated word elsewhere is one of the program's variables.
TABLES = (".got", ".got.plt", ".data.rel.ro")
# The loader itself binds these to a preloaded sidecar.
INTERPOSED = {"execv", "execve"}
FRAMEWORKS = rb"\0lib(torch|c10|tensorflow_framework)"
SIDECAR = "/memfd:systrace-so"
MAPPING = re.compile(r"^(\w+)-(\w+) (\S+) \w+ \S+ \d+ +(/.*)", re.MULTILINE)

# For each library, its runs of equally protected pages: start and end from its base, and rights.
Protections = dict[str, list[tuple[int, int, str]]]


class Section(NamedTuple):
    address: int
    offset: int
    size: int

    def addresses(self) -> range:
        return range(self.address, self.address + self.size)


@dataclass(frozen=True)
class Layout:
    """Addresses are from the library's base."""

    symbols: dict[int, str]  # Of each slot.
    plt: range  # Where a slot points until the loader has resolved it.


def sections_of(file: mmap.mmap) -> dict[str, Section]:
    [table] = struct.unpack_from("<Q", file, 40)
    count, names = struct.unpack_from("<HH", file, 60)
    headers = [struct.unpack_from("<I12xQQQ", file, table + 64 * it) for it in range(count)]
    return {text_at(file, headers[names][2] + name): Section(*rest) for name, *rest in headers}


def text_at(file: mmap.mmap, offset: int) -> str:
    return file[offset : file.find(b"\0", offset)].decode()


@cache
def layout_of(path: str) -> Layout | None:
    """None for a file that neither is nor needs one of a framework's libraries."""
    with open(path, "rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as file:
        sections = sections_of(file)
        names, symbols = sections[".dynstr"], sections[".dynsym"]
        if not re.search(FRAMEWORKS, file[names.offset : names.offset + names.size]):
            return None
        tables = [sections[it].addresses() for it in TABLES if it in sections]
        slots = {}
        for _, offset, size in (
            sections[it] for it in (".rela.dyn", ".rela.plt") if it in sections
        ):
            for address, kind, symbol in struct.iter_unpack("<QII8x", file[offset : offset + size]):
                if kind in SYMBOLIC and any(address in it for it in tables):
                    [name] = struct.unpack_from("<I", file, symbols.offset + 24 * symbol)
                    slots[address] = text_at(file, names.offset + name)
        return Layout(slots, sections.get(".plt", Section(0, 0, 0)).addresses())


class Slot(NamedTuple):
    library: str
    symbol: str
    address: int
    value: int
    is_lazy: bool
    is_switched: bool  # It points into the sidecar.


@dataclass(frozen=True)
class Library:
    name: str
    base: int
    layout: Layout
    protections: list[tuple[int, int, str]]
    image: bytes  # Its memory, from the first slot to the last.

    def values(self) -> Iterator[tuple[int, int]]:
        """Each slot's address from the base, and what it holds."""
        words, first = memoryview(self.image).cast("Q"), min(self.layout.symbols)
        return ((it, words[(it - first) // 8]) for it in self.layout.symbols)


class Linkage:
    """What the slots held at one moment."""

    def __init__(self, pid: int) -> None:
        files: dict[str, list[tuple[int, int, str]]] = {}
        for start, end, rights, path in MAPPING.findall(Path(f"/proc/{pid}/maps").read_text()):
            files.setdefault(path, []).append((int(start, 16), int(end, 16), rights))
        self._libraries: list[Library] = []
        self._sidecar: list[range] = []
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            for path, mappings in files.items():
                if path.startswith(SIDECAR):
                    self._sidecar += [range(start, end) for start, end, _ in mappings]
                elif any("x" in rights for _, _, rights in mappings):
                    # Its file may be gone, as a compiler's temporary output is.
                    with suppress(FileNotFoundError):
                        self._add(path, mappings, memory.fileno())

    def _add(self, path: str, mappings: list[tuple[int, int, str]], memory: int) -> None:
        layout, base = layout_of(path), mappings[0][0]
        if not layout or not layout.symbols:
            return
        runs: list[tuple[int, int, str]] = []
        for start, end, rights in mappings:
            # The kernel need not rejoin a mapping that `mprotect` has split.
            if runs and runs[-1][1:] == (start - base, rights):
                start = base + runs.pop()[0]
            runs.append((start - base, end - base, rights))
        first, last = min(layout.symbols), max(layout.symbols)
        image = os.pread(memory, last + 8 - first, base + first)
        self._libraries.append(Library(Path(path).name, base, layout, runs, image))

    def _slot(self, library: Library, address: int, value: int) -> Slot:
        symbol = library.layout.symbols[address]
        return Slot(
            library.name,
            symbol,
            library.base + address,
            value,
            is_lazy=value - library.base in library.layout.plt,
            is_switched=symbol not in INTERPOSED and any(value in it for it in self._sidecar),
        )

    def protections(self) -> Protections:
        return {it.name: it.protections for it in self._libraries}

    def slots(self, library: str, prefix: str) -> list[Slot]:
        """Those whose mangled name starts with `prefix`."""
        return [
            self._slot(it, address, value)
            for it in self._libraries
            if it.name == library
            for address, value in it.values()
            if it.layout.symbols[address].startswith(prefix)
        ]

    def switched(self) -> list[Slot]:
        low = min((it.start for it in self._sidecar), default=0)
        high = max((it.stop for it in self._sidecar), default=0)
        near = (
            self._slot(it, address, value)
            for it in self._libraries
            for address, value in it.values()
            if low <= value < high
        )
        return [it for it in near if it.is_switched]

    def changed_since(self, earlier: "Linkage") -> list[Slot]:
        """The slots that differ, but for lazy ones that the loader has resolved."""
        olds = {(it.name, it.base): it for it in earlier._libraries}
        changed = []
        for library in self._libraries:
            old = olds.get((library.name, library.base), library)
            for (address, value), (_, was) in zip(library.values(), old.values(), strict=True):
                if value != was:
                    slot = self._slot(library, address, value)
                    if slot.is_switched or not earlier._slot(old, address, was).is_lazy:
                        changed.append(slot)
        return changed
