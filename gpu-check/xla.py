"""The check of JAX, for a host that has it with CUDA."""

import pkgutil
import sys
from importlib.util import find_spec
from statistics import median

from context import Context

from bench import frameworks
from bench.rounds import scratch_path
from jobs.failure import require

STEPS = 60
SETTINGS = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
KERNELS = """
SELECT count(*) AS kernels, count(op_id) AS with_op, count(DISTINCT step) AS steps
FROM kernels JOIN steps USING (step)
"""
OWNERS = """
SELECT o.name, count(*) AS kernels FROM kernels k LEFT JOIN ops o ON o.id = k.op_id
GROUP BY o.name ORDER BY kernels DESC LIMIT 8
"""


def has_jax_with_cuda() -> bool:
    plugins = find_spec("jax_plugins")
    folders = plugins.submodule_search_locations if plugins else None
    return any("cuda" in it.name for it in pkgutil.iter_modules(folders or []))


def jax(context: Context) -> None:
    """A running job gives steps, and kernels with their programs. Its own profiler comes first."""
    figures, systrace = context.figures, context.systrace
    with frameworks.start("jax", [sys.executable], SETTINGS) as job:
        job.ask("set", "pause", 0.002)
        with scratch_path("trace") as trace:
            with systrace.attached(job.pid, trace) as usage:
                starts = job.ask("steps", STEPS + 20)[10:-10]
            inside = f"start_ns BETWEEN {starts[0]} AND {starts[-1]}"
            steps = systrace.sql(trace, f"SELECT dur_ns, source FROM steps WHERE {inside}")
            [kernels], owners = systrace.sql(trace, KERNELS), systrace.sql(trace, OWNERS)
            losses = systrace.sql(trace, "SELECT reason, count FROM losses")
        own_ns = median(b - a for a, b in zip(starts, starts[1:], strict=False))
        figures.update(kernels, owners=owners, losses=losses, stderr=usage.stderr, own_ns=own_ns)
        require(len(steps) == STEPS - 1, f"{len(steps)} steps of {STEPS - 1}")
        figures["step_ns"] = median(it["dur_ns"] for it in steps)
        require(kernels["steps"] >= STEPS, "some steps have no kernels")
        require(kernels["with_op"] >= 0.99 * kernels["kernels"], "kernels lack their programs")
        require(not losses, f"the trace has losses: {losses}")
        require("systrace knows" not in usage.stderr, "this jaxlib's TraceMe cannot be read")

        def profile() -> int:
            job.ask("start_profiler")
            job.ask("steps", 5)
            events = job.ask("stop_profiler")
            require("PjitFunction(update)" in events, "jax.profiler has no host events")
            return sum(len(it) for name, it in events.items() if name.startswith("device: "))

        with scratch_path("trace") as trace, systrace.attached(job.pid, trace) as usage:
            job.ask("steps", 5)
            figures["profiled_during"] = profile()
        figures.update(profiled_after=profile(), stderr_with_profiler=usage.stderr)
        require(figures["profiled_during"], "during a capture, jax.profiler saw no kernels")
        require(figures["profiled_after"], "after a capture, jax.profiler saw no kernels")
        figures["digests"] = len(job.ask("results"))
