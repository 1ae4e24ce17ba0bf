"""Real vLLM on the simulated GPU. `cargo xtask vllm` installs it, and runs this."""

import os
import time
from pathlib import Path

import pytest
from harness import gpu, systrace
from harness.reports import report
from harness.trace import Trace

from jobs.process import wait_until
from jobs.vllm_server import serve

pytestmark = pytest.mark.skipif(
    "SYSTRACE_TEST_VLLM" not in os.environ, reason="run `cargo xtask vllm`"
)

REQUESTS, TOKENS, PAUSE_S = 6, 20, 0.2
# The first token comes from the prefill.
PHASES = (["prefill"] + ["decode"] * (TOKENS - 1)) * REQUESTS


def start(*options, **settings):
    python = Path(os.environ["SYSTRACE_TEST_VLLM"])
    return serve(python, gpu.environment(**settings), options)


def send_requests(server):
    for _ in range(REQUESTS):
        server.complete(40, TOKENS)
        time.sleep(PAUSE_S)


def phases(trace, rank=0):
    return trace.column(f"SELECT phase FROM steps WHERE rank = {rank} ORDER BY step")


def assert_waits_between_requests(trace):
    """vLLM's workers spin for a second after each request, and still only wait."""
    for waiting_ns, phase in trace.rows("SELECT waiting_ns, phase FROM serving"):
        if phase == "prefill":
            assert waiting_ns >= 0.9 * (REQUESTS - 1) * PAUSE_S * 1e9
        else:
            assert waiting_ns == 0
    assert "waiting" not in [it["name"] for it in report(trace.path)["verdict"]["parts"]]


@pytest.fixture(scope="module")
def server():
    with start() as running:
        yield running


def test_a_late_capture_has_a_step_for_each_token(server, trace):
    with systrace.attach(server.process.pid, trace):
        send_requests(server)
    assert trace.rows("SELECT rank, trim(command) FROM processes") == [(0, "VLLM::EngineCore")]
    assert phases(trace) == PHASES
    assert trace.losses() == []
    replays = """SELECT s.phase, count(*) FROM runtime_calls c LEFT JOIN steps s USING (step)
                 WHERE class = 'graph_launch' GROUP BY 1"""
    assert trace.rows(replays) == [("decode", PHASES.count("decode"))]
    assert_waits_between_requests(trace)


def test_two_workers_are_the_ranks_and_their_own_profiles_give_the_same_steps(tmp_path):
    trace, busy, profile = (Trace(tmp_path, it) for it in ["trace", "busy", "profile"])
    with start("--tensor-parallel-size=2", SIMGPU_DEVICES="2") as server:
        with systrace.attach(server.process.pid, trace) as capture:
            assert capture.stderr.wait_for("systrace: recording", 1) is not None
            send_requests(server)
        with server.under_load(2), systrace.attach(server.process.pid, busy):
            wait_until(lambda: busy.count("steps") > 400, "both ranks have steps")
        server.ask("/start_profile")
        send_requests(server)
        server.ask("/stop_profile")
        systrace.output("import", server.folder / "profiles", "-o", profile.path)
    titles = trace.rows("SELECT rank, trim(command) FROM processes ORDER BY rank")
    assert titles == [(rank, f"VLLM::Worker_TP{rank}") for rank in range(2)]
    prefills = "SELECT step FROM steps WHERE phase = 'prefill' AND step BETWEEN 10 AND 150"
    [first, second] = (busy.column(f"{prefills} AND rank = {it} ORDER BY 1") for it in range(2))
    assert first == second != []
    for it in [trace, profile]:
        assert [phases(it, 0), phases(it, 1)] == [PHASES, PHASES]
        assert_waits_between_requests(it)
