"""Compares, step by step, the op that systrace and torch.profiler each give every kernel.

The two spell demangled names differently, so a kernel is known by its place in the step's order
of launches and by its geometry.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, zip_longest
from typing import Any

from jobs.failure import require

KERNELS = """
SELECT k.step, k.name AS kernel, o.name AS op,
       k.grid_x, k.grid_y, k.grid_z, k.block_x, k.block_y, k.block_z
FROM kernels k JOIN steps s ON s.step = k.step LEFT JOIN ops o ON o.id = k.op_id
ORDER BY k.step, k.correlation_id
"""


@dataclass(frozen=True)
class Launch:
    op: str | None
    geometry: tuple[int, ...]
    kernel: str = field(default="", compare=False)


def traced_steps(rows: list[dict[str, Any]]) -> list[list[Launch]]:
    """From the rows of `KERNELS`."""
    geometry = [f"{part}_{axis}" for part in ("grid", "block") for axis in "xyz"]
    return [
        [Launch(row.get("op"), tuple(row[it] for it in geometry), row["kernel"]) for row in step]
        for _, step in groupby(rows, key=lambda row: row["step"])
    ]


def profiled_step(events: list[dict[str, Any]], steps: int) -> list[Launch]:
    """The step that a Chrome trace repeats. An external id names the innermost op of a launch."""
    ops = {it["args"]["External id"]: it["name"] for it in events if it.get("cat") == "cpu_op"}
    kernels = [it for it in events if it.get("cat") == "kernel"]
    kernels.sort(key=lambda it: it["args"]["correlation"])
    require(kernels, "torch.profiler recorded no kernels")
    launches = []
    for kernel in kernels:
        about = kernel["args"]
        op = ops.get(about.get("External id"))
        launches.append(Launch(op, (*about["grid"], *about["block"]), kernel["name"]))
    step = launches[: len(launches) // steps]
    require(step * steps == launches, "torch.profiler's own steps differ, so it is no reference")
    return step


def profiled_geometries(events: list[dict[str, Any]], steps: int) -> Counter[tuple[int, ...]]:
    """Of one step, in no order: the kernels of a graph share one launch."""
    kernels = (it["args"] for it in events if it.get("cat") == "kernel")
    counts = Counter((*it["grid"], *it["block"]) for it in kernels)
    is_even = all(count % steps == 0 for count in counts.values())
    require(counts and is_even, "torch.profiler's own steps differ, so it is no reference")
    return Counter({geometry: count // steps for geometry, count in counts.items()})


def compare(steps: Sequence[Sequence[Launch]], reference: Sequence[Launch]) -> dict[str, Any]:
    pairs = [pair for step in steps for pair in zip_longest(step, reference)]
    differences = Counter((ours, theirs) for ours, theirs in pairs if ours != theirs)
    return {
        "steps": len(steps),
        "kernels": len(pairs),
        "agreement": 1 - differences.total() / len(pairs) if pairs else 0,
        "commonest_differences": [
            {"systrace": repr(ours), "torch.profiler": repr(theirs), "times": times}
            for (ours, theirs), times in differences.most_common(20)
        ],
    }
