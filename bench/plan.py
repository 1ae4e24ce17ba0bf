"""What is measured. A new row in either table is a new row in the report."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    model: str  # A function in models.py.
    device: str


@dataclass(frozen=True)
class Untraced:
    """The control: what it seems to add is the noise."""

    name: str


@dataclass(frozen=True)
class Profiled:
    name: str
    options: Mapping[str, bool] = field(default_factory=dict)  # For torch.profiler.profile.


@dataclass(frozen=True)
class Traced:
    name: str
    peer: Profiled
    target: float  # The most that it may add, as a share of what its peer adds.
    options: tuple[str, ...] = ()  # For systrace.


Variant = Untraced | Profiled | Traced

TRANSFORMER = Workload("transformer", "a dispatch-bound tiny transformer", "transformer", "cuda")
WORKLOADS = [TRANSFORMER]

UNTRACED = Untraced("untraced")
PROFILER = Profiled("torch.profiler")
SYSTRACE = Traced("systrace", peer=PROFILER, target=0.7)
VARIANTS: list[Variant] = [UNTRACED, PROFILER, SYSTRACE]
