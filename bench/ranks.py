"""Measures the report on a generated trace of 1,024 ranks and 100 million events."""

import json
import os
import subprocess
from pathlib import Path

from bench.audit import TOTALS
from bench.failure import exit_on_failure
from bench.importing import cost_of
from bench.report import verdict
from bench.rounds import scratch_path
from bench.systrace import Systrace
from jobs.failure import require

RANKS, LATE_RANK, LEAST_EVENTS = 1024, 777, 100_000_000
REPORT_SECONDS, REPORT_RSS_MB = 60, 2000
OF_ONE_RANK = f"SELECT sum(idle_ns) AS ns FROM step_breakdown WHERE rank = {LATE_RANK}"


def measure(systrace: Systrace, trace: Path) -> None:
    generator = systrace.binary.with_name("examples") / "ranks"
    subprocess.run([generator, trace, str(RANKS), str(LATE_RANK)], check=True)
    [totals] = systrace.sql(trace, TOTALS)
    require(totals["events"] >= LEAST_EVENTS, f"the trace has only {totals['events']} events")
    parts = list(trace.rglob("*.parquet"))
    size = sum(part.stat().st_size for part in parts)
    print(f"{RANKS} ranks, {totals['events']:,} events, {len(parts):,} parts, {size / 1e6:.0f} MB")

    cost = cost_of(systrace.binary, "report", trace, "--format", "json")
    late = json.loads(cost.output)["stragglers"]["rows"][0]
    require(late["rank"] == LATE_RANK, f"the report blames {late}")
    targets = f"{verdict(cost.seconds, REPORT_SECONDS)}, {verdict(cost.rss_mb, REPORT_RSS_MB)}"
    print(f"report: {cost}; {targets}")
    print(f"  rank {late['rank']} is {late['step_delay_ns'] / 1e6:.2f} ms late, in {late['doing']}")

    # A query that opened one of these would fail.
    expected = systrace.sql(trace, OF_ONE_RANK)
    for part in parts:
        if part.parent.name != f"rank={LATE_RANK}":
            part.write_bytes(b"not Parquet")
    cost = cost_of(systrace.binary, "sql", trace, OF_ONE_RANK, "--format", "json")
    require(json.loads(cost.output) == expected, "the answer depends on other ranks' files")
    print(f"a query on one rank, with every other rank's files spoilt: {cost}")


@exit_on_failure()
def main() -> None:
    with scratch_path("trace") as trace:
        measure(Systrace(Path(os.environ["SYSTRACE"])), trace)


if __name__ == "__main__":
    main()
