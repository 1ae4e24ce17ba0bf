"""Run it as root on the simulated GPU, with the binary in SYSTRACE: `cargo xtask soak`."""

import argparse
import ctypes
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from jobs.failure import Failure, require
from jobs.process import wait_until
from soak import frameworks, job, launches, residue
from soak.cycles import AIMS, BY_JOB, Cycle, Kind, Untraced
from soak.launches import Launch
from soak.linkage import Linkage
from soak.residue import Holdings

CLONE_NEWNS = 0x20000
# glibc keeps the stacks and arenas of threads that have ended, for later ones.
SPARE_MAPPINGS = 64
# Among this many cycles of a kind, some must have met the moment that it aims at.
ENOUGH_TO_HIT = 20
LAUNCHED = "launched"
# A launch imports PyTorch, so it takes as long as about four other cycles. The other frameworks
# get as few, since they have fewer kinds.
LAUNCH_WEIGHT = 0.25


def settled(pid: int) -> Holdings:
    """The least of several looks, since the job's own forks and allocations come and go."""
    wait_until(lambda: not residue.has_sidecar(pid), "the sidecar has left")
    looks = []
    for _ in range(300):
        looks.append(vars(Holdings.of(pid)))
        time.sleep(0.002)
    return Holdings(**{name: min(it[name] for it in looks) for name in looks[0]})


def check_residue(pid: int, before: Holdings) -> Holdings:
    def is_back() -> bool:
        now = settled(pid)
        return now.threads <= before.threads and now.descriptors <= before.descriptors

    wait_until(is_back, f"the job has no more threads and descriptors than its first {before}")
    require(not residue.probed_pages(pid), "probes are left in the job's code")
    after = settled(pid)
    require(after.mappings <= before.mappings + SPARE_MAPPINGS, f"{before} grew to {after}")
    return after


def soak(name: str, plan: list[Kind], seed: int, untraced: Untraced) -> tuple[Counter[str], bool]:
    """All of one job's cycles. Returns their counts, and whether all went well."""
    notes: Counter[str] = Counter()
    where, stays = "at its start", name != "exiting"
    try:
        with job.start(name) as running:
            if stays:
                running.ask("results")
                untouched = Linkage(running.pid)
            for number, kind in enumerate(plan):
                where = f"in cycle {number}, {kind.__name__}"
                with tempfile.TemporaryDirectory(prefix="systrace-soak-") as folder:
                    chance = random.Random(f"{seed} {name} {number}")
                    cycle = Cycle(running, chance, Path(folder), untraced, notes)
                    kind(cycle)
                    if stays:
                        cycle.check_job()
                    # Not always, so that some captures begin while the last one's sidecar leaves.
                    if stays and (chance.random() < 0.5 or number == len(plan) - 1):
                        cycle.check_linkage()
                notes[kind.__name__] += 1
                if number == 0:
                    # The first capture leaves the library, and CUPTI a thread of its own.
                    before = settled(running.pid)
            where = "at its end"
            if stays:
                runs = sum(running.ask("results").values())
                after = check_residue(running.pid, before)
                changed = Linkage(running.pid).changed_since(untouched)
                require(not changed, f"slots do not hold what they held: {changed[:5]}")
                print(f"{name}: {runs} identical runs; {before}, and then {after}", flush=True)
    except Failure as failure:
        print(f"{name} FAILED {where}: {failure}\n{failure.stderr}", flush=True)
        return notes, False
    return notes, True


def soak_launches(cycles: int | None, seed: int, untraced: Untraced) -> tuple[Counter[str], bool]:
    notes: Counter[str] = Counter()
    for number, kind in enumerate(launches.plan(cycles)):
        with tempfile.TemporaryDirectory(prefix="systrace-soak-") as folder:
            chance = random.Random(f"{seed} {LAUNCHED} {number}")
            try:
                kind(Launch(chance, Path(folder), untraced, notes))
            except Failure as failure:
                where = f"in cycle {number}, {kind.__name__}"
                print(f"{LAUNCHED} FAILED {where}: {failure}\n{failure.stderr}", flush=True)
                return notes, False
        notes[kind.__name__] += 1
    return notes, True


def shares(names: list[str], cycles: int) -> dict[str, int]:
    weights = {it: 1 if it in BY_JOB else LAUNCH_WEIGHT for it in names}
    return {name: math.ceil(cycles * it / sum(weights.values())) for name, it in weights.items()}


def plan_for(name: str, cycles: int | None, seed: int) -> list[Kind]:
    kinds = BY_JOB[name]
    if cycles is None:
        return kinds + kinds[:1]
    return kinds[:1] + random.Random(f"{seed} {name}").choices(kinds, k=cycles - 1)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="cargo xtask soak", description=sys.modules["soak"].__doc__
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--cycles", type=int, default=1000, help="over all jobs; default: 1000")
    length.add_argument("--short", action="store_true", help="each kind about once, with seed 0")
    parser.add_argument("--seed", type=int, help="fixes the choices, but not the machine's timing")
    jobs = [*BY_JOB, LAUNCHED, *frameworks.JOBS]
    parser.add_argument("--job", action="append", choices=jobs, help="repeatable; default: all")
    parser.add_argument("--parallel", type=int, default=2, help="jobs at a time; default: 2")
    arguments = parser.parse_args()
    names = arguments.job or jobs
    if arguments.cycles < 1 or arguments.parallel < 1:
        parser.error("--cycles and --parallel must be at least 1")
    usual_seed = 0 if arguments.short else random.randrange(10**6)
    seed = usual_seed if arguments.seed is None else arguments.seed
    counts = {} if arguments.short else shares(names, arguments.cycles)

    # The small disks are mounted where no other process sees them.
    if ctypes.CDLL(None).unshare(CLONE_NEWNS) != 0:
        parser.error("a mount namespace cannot be made: run as root")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    print(f"seed {seed}, on the SIMULATED GPU", flush=True)
    with job.start("idle") as reference:
        [result] = reference.ask("results")
        untraced = Untraced(result, Linkage(reference.pid).protections())
    with ProcessPoolExecutor(arguments.parallel) as pool:
        work = [
            pool.submit(soak_launches, counts.get(it), seed, untraced)
            if it == LAUNCHED
            else pool.submit(frameworks.soak, it, counts.get(it), seed)
            if it in frameworks.JOBS
            else pool.submit(soak, it, plan_for(it, counts.get(it), seed), seed, untraced)
            for it in names
        ]
        outcomes = [it.result() for it in work]
    notes = sum((it for it, _ in outcomes), Counter[str]())
    for note, count in sorted(notes.items()):
        print(f"{count:6} {note}")
    missed = [
        aim for it, aim in AIMS.items() if notes[it.__name__] >= ENOUGH_TO_HIT and not notes[aim]
    ]
    for aim in missed:
        print(f"FAILED: there were no {aim}")
    has_passed = all(it for _, it in outcomes) and not missed
    print("soak: passed" if has_passed else f"soak: FAILED; repeat it with --seed {seed}")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
