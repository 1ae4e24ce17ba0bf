"""What is measured. A new variant or workload is a new row in the report."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Variant:
    name: str
    # In each cycle. Those whose figures must be finest get the most.
    turns: int = field(default=1, kw_only=True)


@dataclass(frozen=True)
class Untraced(Variant):
    """The control: what it seems to add is the noise."""


@dataclass(frozen=True)
class Profiled(Variant):
    options: Mapping[str, bool] = field(default_factory=dict)  # For torch.profiler.profile.


@dataclass(frozen=True)
class Compared(Variant):
    """What it adds is given as a share of what its peer adds."""

    peer: Profiled


@dataclass(frozen=True)
class PlainCupti(Compared):
    """CUPTI under a client that discards its records: the floor of every level on a GPU."""


@dataclass(frozen=True)
class Traced(Compared):
    options: tuple[str, ...] = ()  # For systrace.
    tier: str | None = "stubs"  # That must have recorded the ops. None if there must be no ops.
    sources: frozenset[str] = frozenset({"ops", "cupti"})  # Needed on a GPU.


UNTRACED = Untraced("untraced", turns=2)
PROFILER = Profiled("torch.profiler")
PROFILER_SHAPES = Profiled("torch.profiler-shapes", {"record_shapes": True})
CUPTI = PlainCupti("cupti-alone", PROFILER, turns=2)

MINIMAL = Traced("minimal", PROFILER, ("--level", "minimal"), None, frozenset({"cupti"}), turns=3)
STANDARD = Traced("standard", PROFILER, turns=3)
FULL = Traced("full", PROFILER, ("--level", "full"), turns=2)
EBPF = Traced(
    "standard-ebpf", PROFILER, ("--ops", "ebpf"), "uprobes", STANDARD.sources | {"cuda_calls"}
)
OBSERVER = Traced("standard-observer", PROFILER, ("--ops", "observer"), "observer")
SHAPES = Traced("full-shapes", PROFILER_SHAPES, (*FULL.options, "--shapes"), "observer")

# In the order of the report.
VARIANTS = (
    *(UNTRACED, PROFILER, CUPTI, MINIMAL, STANDARD, FULL),
    *(EBPF, OBSERVER, PROFILER_SHAPES, SHAPES),
)


@dataclass(frozen=True)
class Workload:
    name: str
    model: str  # `MODULE:FUNCTION`, as those of models.py.
    device: str
    variants: tuple[Variant, ...]
    # By the variant's name: the most that it may add, as a share of what its peer adds.
    targets: Mapping[str, float] = field(default_factory=dict)
    # Variants that need only a rough figure, and so take part in the first few rounds alone.
    rough: tuple[Variant, ...] = ()
    rounds: int = 6
    cycles: int = 16  # Of turns, in a round's window.
    threads: int = 1  # Each tool must see ops on at least this many.
    # Whether its first job compiles or downloads something that the others can then reuse.
    fills_cache: bool = False


ROUGH = (EBPF, OBSERVER, PROFILER_SHAPES, SHAPES)

TRANSFORMER = Workload(
    "transformer",
    "bench.models:transformer",
    "cuda",
    (UNTRACED, PROFILER, CUPTI, MINIMAL, STANDARD, FULL),
    {MINIMAL.name: 0.08, STANDARD.name: 0.15, FULL.name: 0.25},
    ROUGH,
    rounds=10,
)
TRANSFORMER_CPU = Workload(
    "transformer-cpu",
    "bench.models:narrow_transformer",
    "cpu",
    (UNTRACED, PROFILER, MINIMAL, STANDARD, FULL),
    {MINIMAL.name: 0.02, STANDARD.name: 0.08, FULL.name: 0.2},
    ROUGH,
    rounds=10,
)
# Those that share the work of `threads`.
DISPATCHING_THREADS = 8
WORKLOADS = [
    TRANSFORMER,
    TRANSFORMER_CPU,
    Workload(
        "compiled-cpu",
        "bench.models:compiled_transformer",
        "cpu",
        (UNTRACED, PROFILER, STANDARD),
        {STANDARD.name: 0.25},
        fills_cache=True,
    ),
    Workload(
        "threads-cpu",
        "bench.models:threaded_transformer",
        "cpu",
        (UNTRACED, PROFILER, STANDARD),
        cycles=4,
        threads=DISPATCHING_THREADS,
    ),
    # On a CPU its steps are all arithmetic, and every tool's cost is lost in the noise.
    Workload(
        "trainer",
        "bench.trainer:Distilgpt2",
        "cuda",
        (UNTRACED, PROFILER, CUPTI, STANDARD),
        {STANDARD.name: TRANSFORMER.targets[STANDARD.name]},
        cycles=6,
        fills_cache=True,
    ),
    Workload(
        "decode",
        "bench.decode:distilgpt2",
        "cuda",
        (UNTRACED, PROFILER, CUPTI, STANDARD),
        {STANDARD.name: 0.25},
        fills_cache=True,
    ),
]

# What the simulator charges a launch while CUPTI is on, in the parts that train without a pause.
CUPTI_LAUNCH_NS = (0, 2000)
