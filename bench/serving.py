"""Measures memory and the time to stop in a long capture of a busy vLLM, beside its profiler."""

import argparse
import os
import time
from collections.abc import Sequence
from pathlib import Path

from bench.audit import LOSSES
from bench.failure import exit_on_failure
from bench.report import markdown
from bench.rounds import scratch_path
from bench.systrace import Systrace
from jobs.failure import require
from jobs.vllm_server import Server, serve

CLIENTS = 4
# Rings and buffers fill, and the heap finds its size.
SETTLE_SHARE = 0.25
HEADINGS = (
    *("Tool", "Seconds", "Steps", "Server's memory", "Its growth"),
    *("systrace's memory", "Its growth", "To stop", "Longest request then"),
)


def family(pid: int) -> list[int]:
    lists = (it.read_text() for it in Path(f"/proc/{pid}/task").glob("*/children"))
    return [pid, *(it for text in lists for child in text.split() for it in family(int(child)))]


def resident_mb(pid: int) -> float:
    """Of a process and all under it."""
    pages = sum(int(Path(f"/proc/{it}/statm").read_text().split()[1]) for it in family(pid))
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def watch(pids: Sequence[int], seconds: float) -> list[str]:
    """Each one's memory at the end, and its growth after it has settled."""
    time.sleep(SETTLE_SHARE * seconds)
    rest = (1 - SETTLE_SHARE) * seconds
    first = [resident_mb(it) for it in pids]
    time.sleep(rest)
    last = [resident_mb(it) for it in pids]
    rates = [60 * (b - a) / rest for a, b in zip(first, last, strict=True)]
    return [
        cell
        for mb, rate in zip(last, rates, strict=True)
        for cell in (f"{mb:.0f} MB", f"{rate:+.1f} MB a minute")
    ]


def longest_request(server: Server, start: float, end: float) -> str:
    spans = [b - a for a, b in server.requests if a < end and start < b]
    require(spans, "no request was under way")
    return f"{max(spans):.2f} s"


def untraced(server: Server, seconds: float) -> list[str]:
    with server.under_load(CLIENTS):
        memory = watch([server.process.pid], seconds)
        start = time.monotonic()
        time.sleep(1)
    longest = longest_request(server, start, start + 1)
    return ["None", f"{seconds:g}", "", *memory, "", "", "", longest]


def traced(server: Server, systrace: Systrace, seconds: float) -> list[str]:
    with scratch_path("trace") as trace:
        with server.under_load(CLIENTS), systrace.start(server.process.pid, trace) as capture:
            capture.wait_until_recording()
            memory = watch([server.process.pid, capture.pid], seconds)
            start = time.monotonic()
            capture.press_ctrl_c()
            capture.finish()
            end = time.monotonic()
        losses = systrace.sql(trace, LOSSES)
        require(not losses, f"the trace has losses: {losses}")
        [steps] = systrace.sql(trace, "SELECT count(*) AS count FROM steps")
    stop = [f"{end - start:.2f} s", longest_request(server, start, end)]
    return ["systrace", f"{seconds:g}", f"{steps['count']:,}", *memory, *stop]


def profiled(server: Server, seconds: float) -> list[str]:
    with server.under_load(CLIENTS):
        server.ask("/start_profile")
        memory = watch([server.process.pid], seconds)
        start = time.monotonic()
        server.ask("/stop_profile")
        end = time.monotonic()
    stop = [f"{end - start:.2f} s", longest_request(server, start, end)]
    return ["vLLM's torch.profiler", f"{seconds:g}", "", *memory, "", "", *stop]


@exit_on_failure()
def main() -> None:
    parser = argparse.ArgumentParser(prog="cargo xtask bench-serving", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="default: %(default)s")
    parser.add_argument("--profiler-seconds", type=float, default=10, help="default: %(default)s")
    arguments, systrace = parser.parse_args(), Systrace(Path(os.environ["SYSTRACE"]))
    with serve(Path(os.environ["SYSTRACE_TEST_VLLM"]), os.environ) as server:
        rows = [
            untraced(server, arguments.seconds / 10),
            traced(server, systrace, arguments.seconds),
            # Last, since it never gives CUPTI back.
            profiled(server, arguments.profiler_seconds),
        ]
    print(*markdown(HEADINGS, rows), "", "- The GPU is SIMULATED.", sep="\n")


if __name__ == "__main__":
    main()
