"""Turns rounds into figures, and figures into text."""

from collections.abc import Iterator, Sequence
from statistics import median

from bench.bootstrap import Estimate, median_of, ratio_of_medians
from bench.plan import Traced, Variant
from bench.rounds import Round, Window

# With fewer, the least and greatest of them hold the median less than 95% of the time.
LEAST_ROUNDS = 6

LIVE_TARGET_SECONDS = 1
RSS_TARGET_MB = 200
EVENT_TARGET_BYTES = 8


def is_simulated(device: str) -> bool:
    return "simulat" in device.lower()


def added(rounds: Sequence[Round], variant: Variant) -> list[float]:
    return [samples[variant.name].added for samples in rounds]


def ratio(rounds: Sequence[Round], variant: Traced) -> Estimate:
    return ratio_of_medians(added(rounds, variant), added(rounds, variant.peer))


def verdict(value: float, target: float) -> str:
    return f"target {target}: {'met' if value <= target else 'MISSED'}"


def inflation(rounds: Sequence[Round], variants: Sequence[Variant]) -> Iterator[str]:
    width = max(len(variant.name) for variant in variants)
    yield f"{'':{width}}  {'untraced':>9}  {'in window':>9}  added step time [95% interval]"
    for variant in variants:
        samples = [each[variant.name] for each in rounds]
        untraced = median(sample.untraced_ms for sample in samples)
        timed = median(sample.window.step_ms for sample in samples)
        share = median_of(added(rounds, variant))
        yield f"{variant.name:{width}}  {untraced:6.2f} ms  {timed:6.2f} ms  {share:+.1%}"
    yield ""
    for variant in variants:
        if isinstance(variant, Traced):
            estimate = ratio(rounds, variant)
            noise = ", but within noise" if estimate.low <= variant.target < estimate.high else ""
            outcome = verdict(estimate.value, variant.target) + noise
            yield f"{variant.name} / {variant.peer.name}: {estimate:.2f}, {outcome}"
    if len(rounds) < LEAST_ROUNDS:
        yield f"With fewer than {LEAST_ROUNDS} rounds these intervals are too narrow to trust."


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
