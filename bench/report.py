"""Turns rounds into figures, and figures into text."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from statistics import median

from bench.bootstrap import Estimate, change, median_of, ratio_of_medians
from bench.plan import Traced, Variant
from bench.rounds import Round, Window

# With fewer, the least and greatest of them hold the median less than 95% of the time.
LEAST_ROUNDS = 6

LIVE_TARGET_SECONDS = 1
RSS_TARGET_MB = 200
EVENT_TARGET_BYTES = 8

HEADINGS: tuple[str, ...] = (
    "Workload",
    "Variant",
    "Step",
    "Added [95% interval]",
    "Of torch.profiler's",
    "After detach",
    "Target",
)


@dataclass
class Row:
    workload: str
    variant: str
    step: str = ""
    added: str = ""
    of_peer: str = ""
    after_detach: str = ""
    target: str = ""


def is_simulated(device: str) -> bool:
    return "simulat" in device.lower()


def added(rounds: Sequence[Round], variant: Variant) -> list[float]:
    return [samples[variant.name].added for samples in rounds]


def ratio(rounds: Sequence[Round], variant: Traced) -> Estimate:
    return ratio_of_medians(added(rounds, variant), added(rounds, variant.peer))


def verdict(value: float, target: float) -> str:
    return f"target {target}: {'met' if value <= target else 'MISSED'}"


def judged(estimate: Estimate, target: float, spec: str) -> str:
    noise = ", within noise" if estimate.low <= target < estimate.high else ""
    return f"{target:{spec}}: {'met' if estimate.value <= target else 'MISSED'}{noise}"


def row(
    workload: str, rounds: Sequence[Round], variant: Variant, fresh: Sequence[float] = ()
) -> Row:
    """`fresh` holds the job's step times before any tool had run, over the yardstick's."""
    samples = [each[variant.name] for each in rounds]
    share = median_of(added(rounds, variant))
    untraced_ms = median(sample.untraced_ms for sample in samples)
    result = Row(workload, variant.name, f"{untraced_ms:.1f} ms", f"{share:+.1%}")
    if fresh:
        after = change(fresh, [sample.relative_after for sample in samples], median)
        result.after_detach = f"{after:+.1%}"
    if isinstance(variant, Traced):
        of_peer = ratio(rounds, variant)
        result.of_peer = f"{of_peer:.2f}" if math.isfinite(of_peer.high) else "lost in noise"
        if not variant.of_peer:
            result.target = judged(share, variant.target, ".0%")
        elif math.isfinite(of_peer.high):
            result.target = judged(of_peer, variant.target, "g")
    return result


def table(rows: Sequence[Row]) -> Iterator[str]:
    """As Markdown."""
    lines = [HEADINGS, *(astuple(each) for each in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    for line in lines:
        yield f"| {' | '.join(map(str.ljust, line, widths))} |"


def collector(windows: Sequence[Window], long: Window, seconds: float) -> Iterator[str]:
    """What systrace itself costs. In a short capture, Parquet's footers would outweigh the rows."""
    assert long.capture and long.contents
    captures = [window.capture for window in [*windows, long] if window.capture]
    waits = [capture.seconds_to_open for capture in captures]
    rss = max(capture.peak_rss_mb for capture in captures)
    contents = long.contents
    size = contents.bytes / contents.events
    rows = {
        "recorded": f"{contents.ops_per_step} ops and {contents.kernels_per_step} kernels a step,"
        f" with no loss in {len(captures)} captures",
        "command to recording": f"{waits[0]:.2f} s at first, median {median(waits):.2f} s,"
        f" worst {max(waits):.2f} s, {verdict(max(waits), LIVE_TARGET_SECONDS)}",
        "peak RSS": f"{rss:.0f} MB, {verdict(rss, RSS_TARGET_MB)}",
        "CPU": f"{long.capture.cpu_share:.1%} of a core at"
        f" {contents.events / seconds:,.0f} events a second",
        "storage": f"{size:.2f} bytes an event over {seconds:g} s,"
        f" {verdict(size, EVENT_TARGET_BYTES)}",
    }
    for label, text in rows.items():
        yield f"  {label:21} {text}"
