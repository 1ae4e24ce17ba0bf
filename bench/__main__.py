"""Measures the step time that systrace adds, beside torch.profiler."""

import argparse
import os
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench import budget, minimal, report, self_measured, system
from bench.failure import Failure
from bench.job import Job
from bench.pair import pair
from bench.plan import (
    CUPTI_LAUNCH_NS,
    MINIMAL,
    STANDARD,
    TRANSFORMER,
    UNTRACED,
    VARIANTS,
    WORKLOADS,
    Traced,
    Workload,
)
from bench.rounds import experiment, scratch_path, traced_window
from bench.systrace import Systrace

PARTS = ["levels", "system", "budget", "self-measured"]
# The capture that the collector's own figures come from.
LONG_CAPTURE_SECONDS = 5
SYSTEM_ROUNDS = 16


@dataclass
class Results:
    rows: list[report.Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    collector: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def describe(self, job: Job) -> None:
        self.note(
            f"torch {job.about['torch']}, Linux {platform.release()}, {os.cpu_count()} cores."
        )
        if report.is_simulated(job.about["device"]):
            self.note("The GPU is SIMULATED: its rows leave out a real driver's and CUPTI's cost.")

    def show(self) -> None:
        if self.rows:
            print("", *report.table(self.rows), "", *(f"- {it}" for it in self.notes), sep="\n")
        if self.collector:
            print(f"\nThe collector at {STANDARD.name}", *self.collector, sep="\n")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="cargo xtask bench", description=__doc__)
    for flag, choices in [
        ("--part", PARTS),
        ("--workload", [workload.name for workload in WORKLOADS]),
        ("--variant", [variant.name for variant in VARIANTS]),
    ]:
        parser.add_argument(flag, action="append", choices=choices, help="repeatable; default: all")
    parser.add_argument("--rounds", type=int, help="of each workload (default: its own)")
    parser.add_argument("--seconds", type=float, help="of a window in a round (default: 0.25)")
    parser.add_argument("--budget-seconds", type=float, default=60, help="default: %(default)s")
    parser.add_argument(
        "--captures", type=int, default=6, help="that measure themselves (default: %(default)s)"
    )
    parser.add_argument(
        "--cupti-ns",
        type=int,
        action="append",
        help=f"CUPTI's cost a launch, for budget and self-measured (default: {CUPTI_LAUNCH_NS})",
    )
    arguments = parser.parse_args()
    for name in ("rounds", "seconds", "budget_seconds", "captures"):
        if (value := getattr(arguments, name)) is not None and not 0 < value <= 240:
            parser.error(f"--{name.replace('_', '-')} must be above 0, and at most 240")
    if "SYSTRACE" not in os.environ:
        parser.error("SYSTRACE does not name the binary; run this as `cargo xtask bench`")
    arguments.part = arguments.part or (
        ["levels"] if arguments.workload or arguments.variant else PARTS
    )
    return arguments


def narrowed(workload: Workload, names: Sequence[str]) -> Workload:
    """With only those variants, their peers and the control."""
    chosen = [each for each in workload.variants if each.name in names]
    chosen += [UNTRACED, *(each.peer for each in chosen if isinstance(each, Traced))]
    return replace(workload, variants=tuple(each for each in workload.variants if each in chosen))


def measure_levels(systrace: Systrace, workload: Workload, results: Results) -> None:
    variants, count = workload.variants, workload.rounds
    with experiment(systrace, workload, variants) as bench:
        results.describe(bench.jobs[UNTRACED.name])
        fresh = [bench.relative(workload.seconds / 2) for _ in range(max(3, count // 2))]
        rounds = []
        for number in range(count):
            rounds.append(bench.round(workload.seconds))
            shares = ", ".join(f"{v.name} {rounds[-1][v.name].added:+.0%}" for v in variants)
            print(f"{workload.name}, round {number + 1} of {count}: {shares}", file=sys.stderr)
        for variant in variants:
            untouched = [each[variant.name] for each in fresh]
            results.rows.append(report.row(workload.name, rounds, variant, untouched))
        if count < report.LEAST_ROUNDS:
            results.note(f"Under {report.LEAST_ROUNDS} rounds, intervals are too narrow to trust.")

        if workload.name == TRANSFORMER.name and STANDARD in variants:
            job = bench.jobs[STANDARD.name]
            with scratch_path("trace") as trace:
                long = traced_window(systrace, job, LONG_CAPTURE_SECONDS, trace)
            windows = [samples[STANDARD.name].window for samples in rounds]
            results.collector += report.collector(windows, long, LONG_CAPTURE_SECONDS)
    if workload.name == TRANSFORMER.name and MINIMAL in variants:
        with pair(0) as jobs:
            results.rows.append(minimal.measure(systrace, jobs))


def measure(systrace: Systrace, arguments: argparse.Namespace, results: Results) -> None:
    for workload in WORKLOADS if "levels" in arguments.part else []:
        if workload.name in (arguments.workload or [workload.name]):
            chosen = replace(
                narrowed(workload, arguments.variant or [each.name for each in VARIANTS]),
                rounds=arguments.rounds or workload.rounds,
                seconds=arguments.seconds or workload.seconds,
            )
            measure_levels(systrace, chosen, results)
    if "system" in arguments.part:
        with pair(0) as jobs:
            results.describe(jobs.job)
            results.rows += system.measure(systrace, jobs, arguments.rounds or SYSTEM_ROUNDS)
    # Each part has a job that no tool has touched, to compare with the time after detach.
    for cost in arguments.cupti_ns or CUPTI_LAUNCH_NS:
        if "budget" in arguments.part:
            with pair(cost) as jobs:
                print(f"{jobs.name}: budget", file=sys.stderr)
                results.describe(jobs.job)
                row, note = budget.measure(systrace, jobs, arguments.budget_seconds)
            results.rows.append(row)
            results.note(note)
        if "self-measured" in arguments.part:
            with pair(cost) as jobs:
                print(f"{jobs.name}: self-measured", file=sys.stderr)
                results.describe(jobs.job)
                rows, note = self_measured.measure(systrace, jobs, arguments.captures)
            results.rows += rows
            results.note(note)


def main() -> int:
    arguments, results = parse_arguments(), Results()
    try:
        measure(Systrace(Path(os.environ["SYSTRACE"])), arguments, results)
    except Failure as failure:
        print(f"{failure.stderr}\nbench: error: {failure}".lstrip(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        results.show()
    return 0


if __name__ == "__main__":
    sys.exit(main())
