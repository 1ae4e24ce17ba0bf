"""Profiles jobs of `torch_jobs` with torch.profiler: `profile_jobs.py FOLDER JOB...`.

Writes FOLDER/JOB.json, a Chrome trace with the simulator's own counts under "simulator".
"""

import json
import sys
from pathlib import Path

import torch
import torch_jobs

COUNTERS = ("kernels", "copies", "memsets")
STEPS = 3


def profile(job: str, trace: Path) -> None:
    step = getattr(torch_jobs, job)()
    for _ in range(STEPS):
        step()
    before = {name: torch_jobs.count(name) for name in COUNTERS}
    with torch.profiler.profile() as profiler:
        results = [step() for _ in range(STEPS)]
    counts = {name: torch_jobs.count(name) - before[name] for name in COUNTERS}
    profiler.export_chrome_trace(str(trace))
    numbers = [result for result in results if isinstance(result, float)]
    facts = {**counts, "steps": STEPS, "results": numbers}
    trace.write_text(json.dumps({**json.loads(trace.read_text()), "simulator": facts}))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        profile(name, Path(sys.argv[1]) / f"{name}.json")
