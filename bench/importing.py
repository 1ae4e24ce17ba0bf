"""Measures import, report and export on large files, beside HolisticTraceAnalysis."""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench.failure import exit_on_failure
from bench.grow import Grown, grow
from bench.report import verdict
from bench.systrace import Systrace
from jobs.failure import require

HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
TraceAnalysis(trace_files={0: sys.argv[1]}).get_temporal_breakdown(visualize=False)
"""
SMALL_MB, LEAST_SPEEDUP, SMALL_RSS_MB = 300, 10, 400
LARGE_RSS_MB, REPORT_SECONDS, EXPORT_SECONDS = 1000, 10, 2


@dataclass(frozen=True)
class Cost:
    seconds: float
    rss_mb: float
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.rss_mb:.0f} MB"


def cost_of(*command: str | Path) -> Cost:
    """Through GNU time, since a child of this process would inherit its peak memory."""
    with tempfile.NamedTemporaryFile("r") as peak:
        began = time.perf_counter()
        timed = ["time", "--format=%M", f"--output={peak.name}", *command]
        done = subprocess.run(timed, capture_output=True, errors="replace")
        seconds = time.perf_counter() - began
        require(done.returncode == 0, f"{command[0]} failed", done.stderr)
        return Cost(seconds, int(peak.read()) * 1024 / 1e6, done.stdout)


def imported(systrace: Systrace, file: Grown, trace: Path) -> Cost:
    """An importer that drops events is fast for no credit."""
    shutil.rmtree(trace, ignore_errors=True)
    cost = cost_of(systrace.binary, "import", file.path, "-o", trace)
    [row] = systrace.sql(trace, "SELECT count(*) AS kernels FROM kernels")
    require(row["kernels"] == file.kernels, f"{row['kernels']} of {file.kernels} kernels came in")
    return cost


def beside_hta(systrace: Systrace, file: Grown, trace: Path, rounds: int) -> float:
    """Returns the import's seconds a megabyte."""
    ratios, imports, peak_mb = [], [], 0.0
    for _ in range(rounds):
        ours = imported(systrace, file, trace), cost_of(systrace.binary, "report", trace)
        theirs = cost_of(os.environ["SYSTRACE_TEST_HTA"], "-c", HTA, file.path)
        print(f"{file.megabytes:.0f} MB: import {ours[0]}; report {ours[1]}; HTA {theirs}")
        ratios.append(theirs.seconds / sum(it.seconds for it in ours))
        imports.append(ours[0].seconds)
        peak_mb = max(peak_mb, *(it.rss_mb for it in ours))
    met = "met" if median(ratios) >= LEAST_SPEEDUP else "MISSED"
    print(f"  {median(ratios):.1f} times as fast as HTA, target {LEAST_SPEEDUP}: {met}")
    print(f"  in {peak_mb:.0f} MB, {verdict(peak_mb, SMALL_RSS_MB)}", flush=True)
    return median(imports) / file.megabytes


def at_scale(systrace: Systrace, file: Grown, trace: Path, small_pace: float) -> None:
    cost = imported(systrace, file, trace)
    print(f"{file.megabytes:.0f} MB: import {cost}, {verdict(cost.rss_mb, LARGE_RSS_MB)}")
    print(f"  {cost.seconds / file.megabytes / small_pace:.2f} times the small file's time a byte")
    cost = cost_of(systrace.binary, "report", trace)
    print(f"  report {cost}, {verdict(cost.seconds, REPORT_SECONDS)}")
    options = "--steps", str(file.middle_step), "-o", trace.with_name("step.json")
    cost = cost_of(systrace.binary, "export", trace, *options)
    print(f"  export of one step {cost}, {verdict(cost.seconds, EXPORT_SECONDS)}")


@exit_on_failure()
def main() -> None:
    parser = argparse.ArgumentParser(prog="cargo xtask bench-import", description=__doc__)
    parser.add_argument("source", type=Path, help="a torch.profiler file with steps, to grow")
    parser.add_argument("--rounds", type=int, default=3, help="beside HTA (default: %(default)s)")
    parser.add_argument("--gigabytes", type=float, default=10, help="0 leaves the large file out")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not shutil.which("time"):
        parser.error("GNU time is missing; install the package `time`")
    systrace = Systrace(Path(os.environ["SYSTRACE"]))
    with tempfile.TemporaryDirectory(prefix="systrace-") as name:
        folder, trace = Path(name), Path(name, "trace")
        small = grow(arguments.source, folder / "small.json", SMALL_MB)
        pace = beside_hta(systrace, small, trace, arguments.rounds)
        if arguments.gigabytes > 0:
            large = grow(arguments.source, folder / "large.json", 1000 * arguments.gigabytes)
            at_scale(systrace, large, trace, pace)


if __name__ == "__main__":
    main()
