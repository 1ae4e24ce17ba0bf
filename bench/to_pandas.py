"""Measures how soon a million rows reach pandas, beside the time that `sql` takes to find them."""

import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import pandas
import systrace

from bench.failure import exit_on_failure
from bench.report import verdict
from bench.rounds import scratch_path
from jobs.failure import require

MILLION_EVENTS, ROWS, ROUNDS, MOST_RATIO = 6, 1_000_000, 9, 1.5
# A view that a pass works out, a view that only renames, and a stored table.
SOURCES = ["gpu_idle", "gpu_work", "ops"]


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def compare(binary: Path, trace: systrace.Trace, source: str) -> None:
    query = f"SELECT * FROM {source} LIMIT {ROWS}"
    # The cheapest way to have every row worked out: nothing is formatted, and nothing reads it.
    command = [str(binary), "sql", trace.path, query, "--format", "arrow"]

    def compute() -> None:
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)

    def fetch() -> pandas.DataFrame:
        return trace.sql(query).to_pandas()

    frame = fetch()
    require(len(frame) == ROWS, f"{source} has only {len(frame):,} rows")
    times = frame.filter(regex="_ns$|id$").dtypes
    require(all(it.kind == "i" for it in times), f"times and ids are not all integers: {times}")
    rounds = [(seconds(compute), seconds(fetch)) for _ in range(ROUNDS)]
    alone, whole = (median(it) for it in zip(*rounds, strict=True))
    ratio = median(b / a for a, b in rounds)
    print(
        f"{source}, {frame.shape[1]} columns: sql {alone:.2f} s, into pandas {whole:.2f} s, "
        f"{ratio:.2f} times; {verdict(ratio, MOST_RATIO)}"
    )


@exit_on_failure()
def main() -> None:
    binary = Path(os.environ["SYSTRACE"])
    os.environ["PATH"] = f"{binary.parent}{os.pathsep}{os.environ['PATH']}"
    with scratch_path("trace") as path:
        generator = binary.with_name("examples") / "throughput"
        subprocess.run([generator, str(MILLION_EVENTS), path], check=True, capture_output=True)
        for source in SOURCES:
            compare(binary, systrace.open(path), source)


if __name__ == "__main__":
    main()
