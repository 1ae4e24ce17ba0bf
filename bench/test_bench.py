"""The benchmark's arithmetic, and that its checks can fail."""

import json
import math
import random
import re
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest

from bench import report
from bench.audit import require_tier, uniform_counts
from bench.bootstrap import change, median_of, ratio_of_medians
from bench.budget import is_full_detail, misnamed
from bench.grow import grow
from bench.job import Run
from bench.plain_cupti import RECORDED_CALL
from bench.plan import PROFILER, STANDARD, TRANSFORMER
from bench.rounds import Sample
from bench.self_measured import CANNOT_TELL, CLOSE, SILENT, WRONG, outcome
from bench.turns import Turn
from jobs.failure import Failure

MS = 1_000_000


def test_only_settled_steps_wholly_inside_the_window_are_timed():
    run = Run([(0, 110 * MS), (110 * MS, 90 * MS), (200 * MS, 2 * MS), (202 * MS, 4 * MS)])
    run.steps.append((206 * MS, 100 * MS))
    assert run.step_ms(100 * MS, 300 * MS) == 3
    with pytest.raises(Failure, match="no whole step"):
        run.step_ms(203 * MS, 300 * MS)


def test_intervals_hold_the_true_median_about_as_often_as_they_claim():
    generator = random.Random(1)
    estimates = [median_of([generator.gauss(5, 1) for _ in range(16)]) for _ in range(60)]
    assert sum(each.low <= 5 <= each.high for each in estimates) >= 52
    assert max(each.high - each.low for each in estimates) < 2.5


def test_a_ratio_keeps_each_rounds_pair_together():
    theirs = [0.1, 0.9, 0.4, 0.2, 0.7]
    estimate = ratio_of_medians([each / 2 for each in theirs], theirs)
    assert (estimate.low, estimate.value, estimate.high) == (0.5, 0.5, 0.5)


def test_a_peer_that_adds_nothing_meets_no_target():
    assert ratio_of_medians([0.2, 0.2], [-0.1, -0.1]).value == math.inf


def sample(times):
    """Of a job that is a tenth slower than its yardstick, on a machine that keeps slowing down."""
    untraced = [Turn(1.1, 1)] * 5
    during = [Turn(1.1 * it * drift, drift) for drift, it in enumerate(times, 100)]
    return Sample(untraced, during, untraced)


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        ([[1.04] * 10] * 6, 1.4, "0.15: met"),
        ([[1.08] * 10] * 6, 1.4, "0.15: MISSED"),
        # The machine disturbs two rounds, and a tool stalls the job in all six.
        ([[1.04] * 10] * 4 + [[1.04] * 9 + [3]] * 2, 1.4, "0.15: met"),
        ([[1.04] * 9 + [3]] * 6, 1.4, "0.15: MISSED with outliers"),
        ([[1.04] * 10] * 6, 0.99, "0.15: cannot tell"),
    ],
)
def test_a_target_forgives_the_machines_outliers_but_not_a_tools(ours, theirs, verdict):
    rounds = [{STANDARD.name: sample(it), PROFILER.name: sample([theirs] * 10)} for it in ours]
    assert report.row(TRANSFORMER, rounds, STANDARD).target == verdict
    assert report.compare(rounds, STANDARD).meets(0.15) == verdict.endswith("met")


@pytest.mark.parametrize("tiers", [[], [None], ["uprobes"], ["stubs", "uprobes"]])
def test_a_trace_from_another_tier_is_refused(tiers):
    systrace = SimpleNamespace(sql=lambda *_: [{"tier": it} for it in tiers])
    with pytest.raises(Failure, match="not through stubs"):
        require_tier(systrace, None, "stubs")


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"share": 0.07}, CLOSE),
        ({"share": 0.01}, WRONG),
        ({"share": 0.3, "note": "cannot tell"}, WRONG),
        ({"share": None, "note": "cannot tell: the steps scatter"}, CANNOT_TELL),
        ({"share": None, "note": None}, SILENT),
        ({}, SILENT),
    ],
)
def test_a_capture_must_be_close_or_say_that_it_cannot_tell(stated, expected):
    assert outcome(stated, 0.05) == expected


def test_a_budget_that_fits_has_no_bursts_and_infers_nothing():
    whole = [False] + [True] * 98 + [False]
    assert is_full_detail(whole, inferred=0)
    assert not is_full_detail(whole, inferred=1)
    assert not is_full_detail(whole + whole, inferred=0)
    assert not is_full_detail(whole + [False] * 50, inferred=0)


def test_the_plain_client_records_the_calls_that_the_sidecar_does():
    table = Path(__file__).parents[1] / "tracer-common/src/sidecar/calls.rs"
    names = re.findall(r'Class::\w+, "(\w+)"', table.read_text())
    assert names and all(map(RECORDED_CALL.match, names))
    others = ["cudaGetDevice", "cudaGetLastError", "cudaStreamIsCapturing", "cuMemAlloc_v2"]
    assert not any(map(RECORDED_CALL.match, others))


@pytest.mark.parametrize(
    ("counts", "complaint"),
    [
        ([], "no whole step"),
        ([(0, 5, 5)], "no ops"),
        ([(9, 0, 0)], "no kernels"),
        ([(9, 5, 5), (9, 4, 4)], "steps differ"),
        ([(9, 5, 5), (9, 5, 4)], "only 9 of 10 kernels"),
    ],
)
def test_an_incomplete_trace_is_refused(counts, complaint):
    steps = [
        {"step": step, "ops": ops, "kernels": kernels, "attributed": attributed}
        for step, (ops, kernels, attributed) in enumerate(counts)
    ]
    with pytest.raises(Failure, match=complaint):
        uniform_counts(steps, "cuda")


def test_a_minimal_trace_must_hold_no_ops():
    step = {"step": 0, "ops": 0, "kernels": 5, "attributed": 0}
    assert uniform_counts([step], "cuda", with_ops=False) == (0, 5)
    with pytest.raises(Failure, match="not asked for"):
        uniform_counts([{**step, "ops": 1}], "cuda", with_ops=False)


def test_one_costly_second_counts_against_a_budget():
    assert change([2.0] * 5, [2.0] * 9 + [4.0], fmean).value == pytest.approx(0.1)


def test_a_wrong_name_is_counted_and_a_missing_one_is_not():
    places = [(1, "aten::mm", 50), (1, None, 7), (2, "aten::mm", 3), (3, "aten::neg", 1)]
    rows = [{"place": place, "op": op, "total": total} for place, op, total in places]
    assert misnamed(rows, {1: "aten::mm", 2: "aten::neg"}) == 4


def test_a_grown_trace_repeats_its_source_later_and_with_fresh_ids(tmp_path):
    events = [
        {"ph": "M", "name": "process_name"},
        {"ph": "X", "name": "ProfilerStep#7", "ts": 10.5, "dur": 90},
        {"ph": "X", "name": "5%", "cat": "kernel", "ts": 20.004, "args": {"correlation": 3}},
    ]
    source = tmp_path / "source.json"
    source.write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
    grown = grow(source, tmp_path / "grown.json", 200e-6)
    assert (grown.kernels, grown.middle_step) == (2, 8)
    assert json.loads(grown.path.read_text())["traceEvents"] == [
        *events[1:],
        events[1] | {"name": "ProfilerStep#8", "ts": 1100.5},
        events[2] | {"ts": 1110.004, "args": {"correlation": 6}},
        events[0],
    ]
