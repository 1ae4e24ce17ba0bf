"""A trace, and the questions that it answers."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from systrace._binary import Error, flags, run, warn
from systrace._pages import Diff, Report

if TYPE_CHECKING:
    import pyarrow

# A regression is an answer too.
ANSWERED = (0, 3)


def open(source: str | os.PathLike[str]) -> Trace:
    """A trace's folder, another profiler's file or folder, or the URL of any of them.

    Another profiler's is imported once, into a temporary folder that goes with the Trace.
    """
    trace = Trace(source)
    imported = trace._temporary_path()
    _, messages = run(["import", "--unless-trace", *flags(output=imported), "--", trace.path])
    if os.path.exists(imported):
        trace.path = imported
    warn(messages.warnings)
    return trace


class Trace:
    """From `systrace.open` or `systrace.record`. `path` is where its Parquet files are."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.name = os.fspath(source)
        self._folder: TemporaryFolder | None = None
        is_url = re.match(r"\w+://", self.name)
        self.path = self.name if is_url else str(Path(os.path.expanduser(self.name)).absolute())

    def __repr__(self) -> str:
        return f"<systrace.Trace {self.name!r}>"

    def sql(self, query: str, *, peaks: str | None = None) -> pyarrow.Table:
        """Runs a query on the tables and views. "SHOW TABLES" lists them.

        What the rows may lack comes as a TraceWarning, and in `to_pandas().attrs["caveats"]`.
        """
        from systrace import _arrow

        arguments = ["sql", *flags(format="arrow", peaks=peaks), "--", self.path, query]
        # A pipe would copy every byte once more.
        with tempfile.NamedTemporaryFile(prefix="systrace-") as rows:
            _, messages = run(arguments, stdout=rows.fileno())
            warn(messages.warnings)
            return _arrow.read(rows.name)

    def report(
        self,
        *,
        steps: str | None = None,
        what_if: str | Sequence[str] = (),
        ncu: str | os.PathLike[str] | None = None,
        peaks: str | None = None,
    ) -> Report:
        """Says what bounds the steps, and what to try. The options are `systrace report`'s."""
        arguments = ["report", *flags(name=self.name, steps=steps, peaks=peaks, what_if=what_if)]
        arguments += flags(ncu=ncu and Trace(ncu).path)
        with tempfile.TemporaryDirectory(prefix="systrace-") as folder:
            page = Path(folder, "report.html")
            text, messages = run([*arguments, *flags(html=page), "--", self.path])
            warn(messages.warnings)
            return Report(text.decode(), page.read_text("utf-8"), later(arguments, self))

    def diff(
        self,
        other: Trace | str | os.PathLike[str],
        *,
        steps: str | tuple[str, str] | None = None,
        fail_over: str | None = None,
    ) -> Diff:
        """What changed from this trace, A, to the other, B. The options are `systrace diff`'s.

        With `fail_over`, such as "5%", the decision ends the text, and is in `json["gate"]`.
        """
        b = other if isinstance(other, Trace) else open(other)
        arguments = ["diff", *flags(fail_over=fail_over, steps=steps), "--names", self.name, b.name]
        text, messages = run([*arguments, "--", self.path, b.path], ANSWERED)
        warn(messages.warnings)
        gate = [f"\n{it}\n" for it in messages.remarks if it.startswith("the gate")]
        return Diff("".join([text.decode(), *gate]), later(arguments, self, b))

    def _temporary_path(self) -> str:
        """A free path, which is removed with this object."""
        self._folder = TemporaryFolder()
        return os.path.join(self._folder.path, "trace")

    def _version(self) -> int | None:
        """It changes if the folder is recorded again, or its capture ends."""
        manifest = Path(self.path, "manifest.json")
        return manifest.stat().st_mtime_ns if manifest.exists() else None


def later(arguments: list[str], *traces: Trace) -> Callable[[str], str]:
    """Gives the same answer in another format, when that is asked for."""
    versions = [it._version() for it in traces]

    def write(form: str) -> str:
        if versions != [it._version() for it in traces]:
            raise Error(f"the trace has changed since this answer: call {arguments[0]}() again")
        paths = [it.path for it in traces]
        return run([*arguments, *flags(format=form), "--", *paths], ANSWERED)[0].decode()

    return write


class TemporaryFolder:
    """Unlike tempfile's, it is not removed by a forked worker that has a copy of it."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="systrace-")
        weakref.finalize(self, self._remove, self.path, os.getpid())

    @staticmethod
    def _remove(path: str, owner: int) -> None:
        if os.getpid() == owner:
            shutil.rmtree(path, ignore_errors=True)
