"""A trace, and the questions that it answers."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from systrace._binary import flags, run, warn
from systrace._pages import Diff, Report

if TYPE_CHECKING:
    import pyarrow

REGRESSED = 3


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
        is_url = re.match(r"\w+://", self.name)
        self.path = self.name if is_url else str(Path(os.path.expanduser(self.name)).absolute())

    def __repr__(self) -> str:
        return f"<systrace.Trace {self.name!r}>"

    def sql(self, query: str, *, peaks: str | None = None) -> pyarrow.Table:
        """Runs a query on the tables and views. "SHOW TABLES" lists them.

        What the rows may lack comes as a TraceWarning, and in `to_pandas().attrs["caveats"]`.
        """
        from systrace import _arrow

        rows, messages = run(["sql", *flags(format="arrow", peaks=peaks), "--", self.path, query])
        warn(messages.warnings)
        return _arrow.read(rows)

    def report(
        self,
        *,
        steps: str | None = None,
        what_if: str | Sequence[str] = (),
        ncu: str | os.PathLike[str] | None = None,
        peaks: str | None = None,
    ) -> Report:
        """Says what bounds the steps, and what to try. The options are `systrace report`'s."""
        changes = [what_if] if isinstance(what_if, str) else what_if
        options = flags(name=self.name, steps=steps, ncu=ncu and Trace(ncu).path, peaks=peaks)
        options += [f"--what-if={it}" for it in changes]

        def write(form: str, page: Path | None = None) -> str:
            text, messages = run(
                ["report", *options, *flags(format=form, html=page), "--", self.path]
            )
            warn(messages.warnings if page else [])
            return text.decode()

        with tempfile.TemporaryDirectory(prefix="systrace-") as folder:
            page = Path(folder, "report.html")
            return Report(write("table", page), page.read_text("utf-8"), write)

    def diff(
        self,
        other: Trace | str | os.PathLike[str],
        *,
        steps: str | tuple[str, str] | None = None,
        fail_over: str | None = None,
    ) -> Diff:
        """What changed from this trace, A, to the other, B. The options are `systrace diff`'s.

        With `fail_over`, such as "5%", the decision is in `json["gate"]`.
        """
        b = other if isinstance(other, Trace) else open(other)
        ranges = [steps] if isinstance(steps, str) else steps or []
        options = [*flags(fail_over=fail_over), *(f"--steps={it}" for it in ranges)]
        options += ["--names", self.name, b.name]

        def write(form: str) -> str:
            arguments = ["diff", *options, *flags(format=form), "--", self.path, b.path]
            text, messages = run(arguments, fine=(0, REGRESSED))
            warn(messages.warnings if form == "table" else [])
            return text.decode()

        return Diff(write("table"), write)

    def _temporary_path(self) -> str:
        """A free path, which is removed with this object."""
        folder = tempfile.mkdtemp(prefix="systrace-")
        weakref.finalize(self, remove, folder, os.getpid())
        return os.path.join(folder, "trace")


def remove(folder: str, owner: int) -> None:
    # A forked worker has a copy of the object.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
