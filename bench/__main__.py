"""Measures the step time that systrace adds, beside torch.profiler."""

import argparse
import os
import platform
import sys
from pathlib import Path

from bench import report
from bench.failure import Failure
from bench.plan import VARIANTS, WORKLOADS, Traced, Workload
from bench.rounds import experiment, scratch_path, traced_window
from bench.systrace import Systrace

# The capture that the collector's own figures come from, in windows.
LONG_CAPTURE = 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="cargo xtask bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="default: %(default)s")
    parser.add_argument(
        "--seconds", type=float, default=0.5, help="length of a window (default: %(default)s)"
    )
    parser.add_argument(
        "--workload", choices=[workload.name for workload in WORKLOADS], help="default: all"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not 0.2 <= arguments.seconds <= 60:
        parser.error("--rounds must be at least 1, and --seconds from 0.2 to 60")
    if "SYSTRACE" not in os.environ:
        parser.error("SYSTRACE does not name the binary; run this as `cargo xtask bench`")
    return arguments


def measure(systrace: Systrace, workload: Workload, count: int, seconds: float) -> None:
    with experiment(systrace, workload, VARIANTS) as bench:
        rounds = []
        for number in range(count):
            rounds.append(bench.round(seconds))
            shares = ", ".join(f"{v.name} {rounds[-1][v.name].added:+.0%}" for v in VARIANTS)
            print(f"round {number + 1} of {count}: {shares}", file=sys.stderr)

        about = bench.jobs[VARIANTS[0].name].about
        print(f"\n{workload.name}: {workload.description}, {count} rounds of {seconds:g} s")
        host = f"Linux {platform.release()}, {os.cpu_count()} cores"
        print(f"{about['device']}, torch {about['torch']}, {host}")
        if report.is_simulated(about["device"]):
            print("The GPU is SIMULATED: these figures leave out a real driver's and CUPTI's cost.")
        print("", *report.inflation(rounds, VARIANTS), sep="\n", flush=True)

        long_seconds = LONG_CAPTURE * seconds
        for variant in VARIANTS:
            if isinstance(variant, Traced):
                job = bench.jobs[variant.name]
                with scratch_path("trace") as trace:
                    long = traced_window(systrace, job, long_seconds, trace, variant.options)
                windows = [samples[variant.name].window for samples in rounds]
                lines = report.collector(windows, long, long_seconds)
                print(f"\n{variant.name}", *lines, sep="\n", flush=True)


def main() -> int:
    arguments = parse_arguments()
    systrace = Systrace(Path(os.environ["SYSTRACE"]))
    try:
        for workload in WORKLOADS:
            if arguments.workload in (None, workload.name):
                measure(systrace, workload, arguments.rounds, arguments.seconds)
    except Failure as failure:
        print(f"{failure.stderr}\nbench: error: {failure}".lstrip(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
