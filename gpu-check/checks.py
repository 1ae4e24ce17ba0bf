"""The checks. Each starts its own jobs, notes figures as it goes, and raises if it fails."""

from collections.abc import Callable

import assumptions
import captures
import graphs
import limits
import timing
import xla
from context import Context

# With the seconds that each may take, besides those that earlier ones have left over.
CHECKS: list[tuple[Callable[[Context], None], int]] = [
    (captures.pytorch, 35),
    (captures.late_attach, 25),
    (captures.launch, 20),
    (captures.record, 10),
    (captures.kernel_to_op, 20),
    (captures.tiers_agree, 15),
    (captures.layers, 10),
    (assumptions.probes_alone, 15),
    (assumptions.first_uses, 10),
    (graphs.graph_decode, 20),
    (assumptions.stuck_device, 15),
    (assumptions.family, 15),
    (assumptions.nvml, 15),
    (assumptions.rivals, 30),
    (assumptions.cupti_joins, 10),
    (assumptions.driver_alone, 5),
    (assumptions.many_threads, 15),
    (limits.roofline, 15),
    (limits.predictions, 75),
    (captures.other_launchers, 55),
    (captures.restarts, 25),
    (timing.after_detach, 35),
    (timing.inflation, 95),
]
if xla.has_jax_with_cuda():
    CHECKS.append((xla.jax, 45))
