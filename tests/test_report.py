"""`systrace report` as a command, and on captures. Verdicts on files are tested in Rust."""

from harness import samples, systrace
from harness.reports import report

H100 = samples.FIXTURES / "h100-torch.json.gz"


def test_the_text_and_the_json_have_one_headline():
    text = " ".join(systrace.output("report", H100).split())
    assert text.startswith(report(H100)["verdict"]["headline"])


def test_a_page_replaces_nothing_and_a_failure_leaves_nothing(tmp_path):
    page = tmp_path / "report.html"
    assert systrace.run("report", tmp_path / "absent", "--html", page).returncode == 1
    assert list(tmp_path.iterdir()) == []
    page.write_text("mine")
    result = systrace.run("report", H100, "--html", page)
    assert (result.returncode, result.stdout, page.read_text()) == (1, "", "mine")
    assert "already exists: choose another path with --html" in result.stderr


def test_a_capture_of_a_cpu_job_says_so(cpu_job, trace):
    cpu_job.load("eager.mlp")
    systrace.record(cpu_job, trace, 6)
    verdict = report(trace.path)["verdict"]
    assert (verdict["bound"], verdict["hottest_kernel"]) == ("cpu", None)


def test_a_gpu_job_without_cupti_is_not_taken_for_a_cpu_job(gpu_job, trace):
    gpu_job.load("device.train")
    systrace.record(gpu_job, trace, 6, "--no-inject")
    verdict = report(trace.path)["verdict"]
    assert verdict["bound"] == "unknown"
    assert trace.source("cupti")["note"] in verdict["evidence"][0]


def test_a_capture_names_its_hottest_kernel(attached_gpu_capture):
    trace, _ = attached_gpu_capture
    hottest = trace.value(
        "SELECT name FROM kernels GROUP BY 1 ORDER BY sum(dur_ns) DESC, 1 LIMIT 1"
    )
    assert report(trace.path)["verdict"]["hottest_kernel"]["name"] == hottest
    named = "kernels WHERE op_name = op_name(op_id) AND NOT op_inferred"
    assert trace.count(named) == trace.count("kernels WHERE op_id IS NOT NULL") > 0
