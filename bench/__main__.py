"""Measures the step time that systrace adds, beside torch.profiler."""

import argparse
import os
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench import budget, collector, frameworks, report, self_measured, system, what_if
from bench.failure import exit_on_failure
from bench.job import Job
from bench.pair import pair
from bench.plan import (
    CUPTI,
    CUPTI_LAUNCH_NS,
    TRANSFORMER,
    UNTRACED,
    VARIANTS,
    WORKLOADS,
    Compared,
    Workload,
)
from bench.rounds import Round, experiment
from bench.systrace import Systrace
from bench.turns import typical

PARTS = ["levels", "collector", "system", "budget", "self-measured", "what-if", "frameworks"]
SYSTEM_ROUNDS, ROUGH_ROUNDS, WHAT_IF_ROUNDS = 8, 3, 9
# Of a job's speed before any tool has run.
FRESH_SAMPLES = 4


@dataclass
class Results:
    rows: list[report.Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    collector: list[Sequence[str]] = field(default_factory=list)
    what_if: list[Sequence[str]] = field(default_factory=list)
    frameworks: list[Sequence[str]] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def describe(self, job: Job) -> None:
        self.note(
            f"torch {job.about['torch']}, Linux {platform.release()}, {os.cpu_count()} cores."
        )
        if report.is_simulated(job.about["device"]):
            self.note("The GPU is SIMULATED: its rows leave out a real driver's and CUPTI's cost.")
        if (workload := job.workload).threads > 1:
            self.note(
                f"{workload.name}: {workload.threads} threads dispatch, on one core."
                " torch.profiler has profile_all_threads on, without which it sees none of them."
            )

    def show(self) -> None:
        if self.rows:
            print("", *report.table(self.rows), sep="\n")
        if self.collector:
            print("", *report.markdown(collector.HEADINGS, self.collector), sep="\n")
        if self.what_if:
            print("", *report.markdown(what_if.HEADINGS, self.what_if), sep="\n")
        if self.frameworks:
            print("", *report.markdown(frameworks.HEADINGS, self.frameworks), sep="\n")
        if self.rows or self.collector or self.what_if:
            print("", *(f"- {it}" for it in self.notes), sep="\n")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="cargo xtask bench", description=__doc__)
    for flag, choices in [
        ("--part", PARTS),
        ("--workload", [workload.name for workload in WORKLOADS]),
        ("--variant", [variant.name for variant in VARIANTS]),
    ]:
        parser.add_argument(flag, action="append", choices=choices, help="repeatable; default: all")
    parser.add_argument("--rounds", type=int, help="of each workload (default: its own)")
    parser.add_argument("--cycles", type=int, help="of turns in a window (default: its own)")
    parser.add_argument("--collector-seconds", type=float, default=6, help="default: %(default)s")
    parser.add_argument("--budget-seconds", type=float, default=30, help="default: %(default)s")
    parser.add_argument(
        "--captures", type=int, default=5, help="that measure themselves (default: %(default)s)"
    )
    parser.add_argument(
        "--cupti-ns",
        type=int,
        action="append",
        help=f"CUPTI's cost a launch, for budget and self-measured (default: {CUPTI_LAUNCH_NS})",
    )
    arguments = parser.parse_args()
    for name in ("rounds", "cycles", "collector_seconds", "budget_seconds", "captures"):
        if (value := getattr(arguments, name)) is not None and not 0 < value <= 240:
            parser.error(f"--{name.replace('_', '-')} must be above 0, and at most 240")
    if "SYSTRACE" not in os.environ:
        parser.error("SYSTRACE does not name the binary; run this as `cargo xtask bench`")
    arguments.part = arguments.part or (
        ["levels"] if arguments.workload or arguments.variant else PARTS
    )
    arguments.levels = chosen_workloads(arguments) if "levels" in arguments.part else []
    if "levels" in arguments.part and not arguments.levels:
        parser.error(f"{CUPTI.name} needs a workload on the GPU")
    return arguments


def chosen_workloads(arguments: argparse.Namespace) -> list[Workload]:
    chosen = []
    for workload in WORKLOADS:
        if arguments.workload and workload.name not in arguments.workload:
            continue
        if arguments.variant:
            workload = narrowed(workload, arguments.variant, bool(arguments.workload))
        if workload.variants:
            rounds, cycles = (
                arguments.rounds or workload.rounds,
                arguments.cycles or workload.cycles,
            )
            chosen.append(replace(workload, rounds=rounds, cycles=cycles))
    return chosen


def narrowed(workload: Workload, names: Sequence[str], is_named: bool) -> Workload:
    """With only those variants, their peers and the control. If it was named, it takes any."""
    possible = [each for each in VARIANTS if each != CUPTI or workload.device == "cuda"]
    offered = possible if is_named else [*workload.variants, *workload.rough]
    chosen = [each for each in offered if each.name in names]
    if chosen:
        chosen += [UNTRACED, *(each.peer for each in chosen if isinstance(each, Compared))]
    return replace(workload, variants=tuple(each for each in VARIANTS if each in chosen), rough=())


def measure_levels(systrace: Systrace, workload: Workload, results: Results) -> None:
    every, count = (*workload.variants, *workload.rough), workload.rounds
    rounds: list[Round] = []
    with experiment(systrace, workload, every) as bench:
        results.describe(bench.yardstick)
        fresh = [bench.untraced(every, workload.cycles // 4 + 1) for _ in range(FRESH_SAMPLES)]
        for number in range(count):
            variants = every if number < ROUGH_ROUNDS else workload.variants
            rounds.append(bench.round(variants, workload.cycles))
            shares = ", ".join(f"{name} {it.added:+.1%}" for name, it in rounds[-1].items())
            print(f"{workload.name}, round {number + 1} of {count}: {shares}", file=sys.stderr)
    for variant in every:
        untouched = [typical(each[variant.name]) for each in fresh]
        results.rows.append(report.row(workload, rounds, variant, untouched))
    if count < report.LEAST_ROUNDS or workload.rough:
        results.note(f"A figure from under {report.LEAST_ROUNDS} rounds is given no interval.")


def measure(systrace: Systrace, arguments: argparse.Namespace, results: Results) -> None:
    for workload in arguments.levels:
        measure_levels(systrace, workload, results)
    for workload in collector.WORKLOADS if "collector" in arguments.part else []:
        if workload.name in (arguments.workload or [workload.name]):
            with Job(workload) as job:
                results.collector += collector.measure(systrace, job, arguments.collector_seconds)
                results.describe(job)
    if "system" in arguments.part:
        with pair(0) as jobs:
            results.describe(jobs.job)
            results.rows += system.measure(systrace, jobs, arguments.rounds or SYSTEM_ROUNDS)
    if "what-if" in arguments.part:
        with Job(TRANSFORMER) as job:
            job.wait_until_warm()
            results.describe(job)
        for outcome in what_if.measure(systrace, what_if.CASES, arguments.rounds or WHAT_IF_ROUNDS):
            results.what_if.append(outcome.row())
    for name in frameworks.WORKLOADS if "frameworks" in arguments.part else []:
        rounds = arguments.rounds or frameworks.ROUNDS
        results.frameworks.append(frameworks.measure(systrace, name, rounds))
    # Each part has a job that no tool has touched, to compare with the time after detach.
    for cost in arguments.cupti_ns or CUPTI_LAUNCH_NS:
        for limit in budget.BUDGETS if "budget" in arguments.part else []:
            with pair(cost) as jobs:
                print(f"{jobs.name}: budget {limit.option}", file=sys.stderr)
                results.describe(jobs.job)
                row, note = budget.measure(systrace, jobs, limit, arguments.budget_seconds)
            results.rows.append(row)
            results.note(note)
        if "self-measured" in arguments.part:
            with pair(cost) as jobs:
                print(f"{jobs.name}: self-measured", file=sys.stderr)
                results.describe(jobs.job)
                rows, note = self_measured.measure(systrace, jobs, arguments.captures)
            results.rows += rows
            results.note(note)


def set_up_jobs() -> None:
    """Some fifty jobs start, so their bytecode and kernels are kept, outside the checkout."""
    cache = Path(os.environ.get("SYSTRACE_CACHE") or Path.home() / ".cache/systrace")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(
        PYTHONPYCACHEPREFIX=str(cache / "pycache"),
        TORCHINDUCTOR_CACHE_DIR=str(cache / "inductor"),
        HF_HUB_DISABLE_TELEMETRY="1",
    )


def main() -> int:
    arguments, results = parse_arguments(), Results()
    set_up_jobs()
    try:
        with exit_on_failure():
            measure(Systrace(Path(os.environ["SYSTRACE"])), arguments, results)
    except KeyboardInterrupt:
        return 130
    finally:
        results.show()
    return 0


if __name__ == "__main__":
    sys.exit(main())
