"""`systrace diff` as a command, and on captures. Planted changes are tested in Rust."""

import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import cmarkgfm
import duckdb
import pytest
from harness import samples, systrace
from harness.events import span, write
from harness.reports import HOSTILE_NAMES, write_profile
from harness.trace import Trace

from jobs.process import wait_until

LISTS = ["ops_on_host", "ops_on_device", "categories", "kernels"]


def steps_of(path, milliseconds):
    events, now = [], 1000
    for step, length in enumerate(milliseconds):
        events.append(span("user_annotation", f"ProfilerStep#{step}", now, 1000 * length))
        events.append(span("cpu_op", "aten::mm", now + 1, 10))
        now += 1000 * length
    return write(path, *events)


@pytest.fixture
def a(tmp_path):
    return steps_of(tmp_path / "a.json", [100, 101, 99])


def diff(a, b):
    return json.loads(systrace.output("diff", a, b, "--format", "json"))


def by_name(rows):
    return {row["name"]: row for row in rows}


@pytest.mark.parametrize(
    ("milliseconds", "limit", "status", "outcome"),
    [
        ([100, 101, 99], "5%", 0, "passed"),
        ([130, 131, 129], "5%", 3, "regressed"),
        ([130, 131, 129], "50%", 0, "passed"),
        ([95, 120, 100], "5%", 0, "inconclusive"),
        ([130], "5%", 1, "cannot_judge"),
    ],
)
def test_the_gate_has_a_status_and_a_reason(a, tmp_path, milliseconds, limit, status, outcome):
    b = steps_of(tmp_path / "b.json", milliseconds)
    result = systrace.run("diff", a, b, "--fail-over", limit, "--format", "json")
    found = json.loads(result.stdout)["gate"]
    assert (result.returncode, found["outcome"]) == (status, outcome)
    assert found["reason"] in result.stderr


def test_the_gate_wants_a_percentage_and_survives_a_closed_pipe(a, tmp_path):
    b = steps_of(tmp_path / "b.json", [130, 131, 129])
    assert systrace.run("diff", a, b, "--fail-over", "5").returncode == 2
    reader, writer = os.pipe()
    os.close(reader)
    command = [systrace.binary(), "diff", a, b, "--fail-over", "5%"]
    assert subprocess.run(command, stdout=writer).returncode == 3
    os.close(writer)


def test_a_gpu_is_compared_with_an_ascend_by_operator(standard):
    ascend = samples.real("ascend-level1-rank0.json.gz")
    result = diff(standard.path, ascend)
    assert "the tools differ (A: systrace; B: ascend)" in result["warnings"][0]
    assert result["kernels"] is None and by_name(result["categories"])["matmul"]["b_ns"] > 0
    assert result["categories"][0]["name"] == "communication"
    on_device = result["ops_on_device"]
    assert [row for row in on_device if row["presence"] == "both" and "::" in row["name"]]
    assert not [row for row in on_device + result["ops_on_host"] if "aclnn" in row["name"]]


def capture(job, folder, *options):
    trace = Trace(folder)
    job.load("device.train")
    systrace.record(job, trace, 20, *options)
    return trace


@pytest.fixture(scope="module")
def standard(gpu_job, tmp_path_factory):
    return capture(gpu_job, tmp_path_factory.mktemp("standard"))


def calls(rows, side):
    return {row["name"]: row[f"{side}_calls"] for row in rows}


def test_self_times_are_those_that_duckdb_finds(standard):
    ops, steps = (f"'{standard.path}/{table}/*/*.parquet'" for table in ("ops", "steps"))
    expected = duckdb.sql(f"""
        SELECT name, sum(dur_ns - coalesce(inside, 0)) / (SELECT count(*) FROM {steps} WHERE probed)
        FROM {ops} LEFT JOIN (
            SELECT parent_id AS id, sum(dur_ns) AS inside FROM {ops} GROUP BY 1
        ) USING (id)
        WHERE kind = 'op' AND step IN (SELECT step FROM {steps} WHERE probed) GROUP BY name""")
    result = diff(standard.path, standard.path)
    found = {row["name"]: row["a_ns"] for row in result["ops_on_host"]}
    assert found == pytest.approx(dict(expected.fetchall()))
    assert {row["change_ns"] for name in LISTS for row in result[name]} == {0}


@pytest.mark.parametrize("level", ["minimal", "full"])
def test_at_other_levels_the_same_job_has_the_same_rows(gpu_job, standard, tmp_path, level):
    result = diff(standard.path, capture(gpu_job, tmp_path, "--level", level).path)
    assert f"the levels differ (A: standard; B: {level})" in result["warnings"][0]
    compared = [name for name in LISTS if result[name] is not None]
    assert compared == (LISTS if level == "full" else ["categories", "kernels"])
    for name in compared:
        assert calls(result[name], "a") == calls(result[name], "b")


@pytest.mark.parametrize(
    "options",
    [
        ("--steps", "3-6,12-15"),
        ("--durations", "0.1-0.3,0.5-0.7"),
        ("--budget", "5%", "--baseline", "200ms"),
    ],
    ids=lambda options: options[0],
)
def test_only_whole_recorded_steps_count(gpu_job, standard, trace, options):
    gpu_job.load("device.train")
    gpu_job.spin()
    with systrace.attach(gpu_job.pid, trace, *options) as running:
        enough = "steps WHERE probed"
        wait_until(lambda: not running.is_running() or trace.count(enough) > 2, "ops are recorded")
    gpu_job.run(1)
    result = diff(standard.path, trace.path)
    for name in LISTS:
        assert calls(result[name], "a") == calls(result[name], "b")
    if options[0] == "--steps":
        assert result["b"]["steps"] == result["b"]["steps_with_device_work"] == 8


def test_a_trace_that_is_incomplete_or_has_losses_is_named(standard, trace):
    shutil.copytree(standard.path, trace.path)
    manifest = trace.path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"complete": False}))
    loss = "SELECT 'cupti' AS source, 'invalid time' AS reason, 7::BIGINT AS count"
    duckdb.sql(loss).write_parquet(str(trace.path / "losses" / "rank=0" / "000099.parquet"))
    warnings = systrace.run("diff", standard.path, trace.path).stderr
    assert "B is incomplete" in warnings and "B has losses (7 cupti: invalid time)" in warnings
    assert "A has" not in warnings


def rendered(markdown):
    """As GitHub's parser sees it, with any raw HTML let through."""
    unsafe = cmarkgfm.Options.CMARK_OPT_UNSAFE
    page = cmarkgfm.github_flavored_markdown_to_html(markdown, unsafe)
    return ElementTree.fromstring(f"<body>{page}</body>")


@pytest.mark.parametrize(
    "name",
    [
        *HOSTILE_NAMES[1:],
        r"a|b \| c\\|",
        "`a`` @team #12 :tada: `",
        "[x](http://127.0.0.1) www.a.io me@a.io",
        "</details> *a* _b_ ~c~ $d$ &amp; <!--",
    ],
)
def test_names_stay_text_in_markdown(name, tmp_path):
    a = write_profile(tmp_path / "a.json", [name, "other"], kernel_us=20)
    b = write_profile(tmp_path / "b.json", [name, "other"], shrinks=False)
    page = rendered(systrace.output("diff", a, b, "--format", "markdown", "--names", name, "B"))
    ours = "body p strong ul li code table thead tbody tr th td em details summary".split()
    assert {it.tag for it in page.iter()} <= set(ours)
    rows = [["".join(cell.itertext()) for cell in row] for row in page.iter("tr")]
    assert all(row[1] or row[0] == "no change" for row in rows)
    shown = name.replace("\x1b", r"\u{1b}").replace("\x9b", r"\u{9b}")
    shown = shown.replace("\u202e", r"\u{202e}").replace("\n", r"\n")
    assert shown in [row[0] for row in rows]
    assert page.find("ul/li/code").text == shown
    # GitHub links and notifies in whatever text is not code.
    bare = [text for it in page.iter() for text in (it.tag != "code" and it.text, it.tail) if text]
    assert not re.search(r"[@#$]|:\w+:", " ".join(bare))


def test_markdown_has_the_gate_and_the_warnings_that_stderr_has(a, tmp_path):
    b = steps_of(tmp_path / "b.json", [200, 201, 199, 200])
    b.write_text(b.read_text()[:-20])
    done = systrace.run("diff", a, b, "--fail-over", "5%", "--format", "markdown")
    page = rendered(done.stdout)
    assert done.returncode == 3
    assert page.find("p/strong").text.startswith("The gate failed")
    assert "B has losses" in "".join(page.find("blockquote").itertext())
    step_time = ["".join(it.itertext()) for it in page.find("table/tbody/tr")]
    assert step_time[:5] == ["Step time", "100 ms", "200 ms", "+100 ms", "+100.0%"]
