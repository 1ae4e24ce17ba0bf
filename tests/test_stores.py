"""Traces go to a real S3-compatible server, and are read from it."""

import contextlib
import json
import shlex
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest
from harness import gpu, job, systrace
from harness.network import private_network
from harness.reports import write_profile
from harness.systrace import Capture
from harness.trace import during
from harness.weed import BUCKET, ENDPOINT, KEY, SECRET, Weed

from jobs.process import wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with private_network() as network:
        weed = Weed(tmp_path_factory.mktemp("weed"), network)
        try:
            yield weed
        finally:
            weed.stop()


@pytest.fixture
def weed(server):
    if not server.server:
        server.start()
    return server


@contextlib.contextmanager
def recording(weed, pid, url):
    with Capture(weed.command("--pid", pid, "--baseline", 0, "-o", url), weed.env) as capture:
        capture.wait_until_recording()
        yield capture


def kernels(weed, url, log):
    launched = f"SELECT id FROM runtime_calls WHERE {during(log)}"
    return weed.value(url, f"SELECT count(*) FROM kernels WHERE call_id IN ({launched})")


def is_whole(weed, url):
    return "incomplete" not in weed.run("sql", url, "SELECT 1").stderr


def wait_for_ops(weed, url):
    def has_ops():
        return "aten::" in weed.run("sql", url, "SELECT name FROM ops").stdout

    wait_until(has_ops, "the first parts are uploaded")


def test_two_captures_go_to_one_trace_and_are_read_from_it(weed):
    url = f"s3://{BUCKET}/runs/two ranks"
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(job.start(env=gpu.environment(RANK=it))) for it in "01"]
        for running in jobs:
            running.load("device.train")
        captures = [stack.enter_context(recording(weed, it.pid, url)) for it in jobs]
        log = jobs[0].run(4) + jobs[1].run(5)
        wait_for_ops(weed, url)
        for capture in captures:
            assert not is_whole(weed, url)
            capture.press_ctrl_c()
            capture.finish()
    assert is_whole(weed, url)
    assert shlex.quote(url) in captures[0].summary
    assert kernels(weed, url, log) == gpu.total(log, "kernels")
    assert len(json.loads(weed.output("report", url, "--format", "json"))["ranks"]["rows"]) == 2
    rows = f'print(parquet.read_table("{url[5:]}/kernels", filesystem=s3).num_rows)'
    assert int(weed.client(rows).stdout) == gpu.total(log, "kernels")
    assert weed.spools() == []


def test_python_records_to_a_url_and_opens_a_trace_or_a_file_there(weed, tmp_path):
    profile = write_profile(tmp_path / "profile.json", ["a", "b"])
    weed.output("export", profile, "-o", f"s3://{BUCKET}/of-python.json")
    script = f"""
sys.path.append("{Path(__file__).parents[1] / "python"}")
import os, systrace, torch
os.environ["PATH"] = "{Path(systrace.binary()).parent}"
with systrace.record("s3://{BUCKET}/of-python"):
    torch.ones(4, 4) @ torch.ones(4, 4)
for name, rows in [("of-python", "ops WHERE name = 'aten::mm'"), ("of-python.json", "kernels")]:
    print(systrace.open("s3://{BUCKET}/" + name).sql("SELECT * FROM " + rows).num_rows)
"""
    done = weed.client("sys.dont_write_bytecode = True" + script)
    assert done.stdout.split() == ["1", "8"], done.stderr


def test_a_capture_outlasts_a_stop_of_the_server(weed, gpu_job):
    url = f"s3://{BUCKET}/outage"
    gpu_job.load("device.train")
    with recording(weed, gpu_job.pid, url) as capture:
        log = gpu_job.run(3)
        wait_for_ops(weed, url)
        weed.stop()
        log += gpu_job.run(3)
        assert capture.stderr.wait_for(f"systrace: warning: cannot use {url}") is not None
        weed.start()
        log += gpu_job.run(3)
        capture.press_ctrl_c()
        capture.finish()
    assert kernels(weed, url, log) == gpu.total(log, "kernels")
    assert is_whole(weed, url)


def test_a_failed_upload_prints_the_command_that_resumes_it(weed, gpu_job):
    url = f"s3://{BUCKET}/resumed"
    gpu_job.load("device.train")
    with recording(weed, gpu_job.pid, url) as capture:
        log = gpu_job.run(3)
        wait_for_ops(weed, url)
        weed.stop()
        log += gpu_job.run(3)
        capture.press_ctrl_c()
        assert capture.wait() == 1
    program, *resume = shlex.split(str(capture.stderr).splitlines()[-1])
    assert program == "systrace"
    weed.start()
    assert not is_whole(weed, url)
    weed.output(*resume)
    assert kernels(weed, url, log) == gpu.total(log, "kernels")
    assert is_whole(weed, url)
    assert weed.spools() == []


def test_the_spool_of_a_killed_capture_goes_up_with_the_rows_that_it_held(weed, tmp_path):
    url, spool = f"s3://{BUCKET}/killed", tmp_path / "spool"
    killed = Path(__file__).with_name("fixtures") / "format-1/killed"
    shutil.copytree(killed, spool / "content")
    (spool / "destination").write_text(url)
    written, held = (
        sum(pyarrow.parquet.read_metadata(it).num_rows for it in killed.glob(pattern))
        for pattern in ("ops/*/*.parquet", ".held/ops+*")
    )
    weed.output("upload", spool)
    assert held and weed.value(url, "SELECT count(*) FROM ops") == written + held
    assert not is_whole(weed, url)


def test_every_command_takes_urls_of_every_kind(weed, tmp_path):
    file = write_profile(tmp_path / "a b.json", ["a", "b"])
    bare = {name: weed.env[name] for name in ("HOME", "PATH")}
    cos = bare | {"COS_SECRET_ID": KEY, "TENCENTCLOUD_SECRET_KEY": SECRET, "COS_ENDPOINT": ENDPOINT}
    weed.output("import", file.as_uri(), "-o", f"cos://{BUCKET}/imported", env=cos)
    weed.output("export", f"s3://{BUCKET}/imported", "-o", f"s3://{BUCKET}/exported.json")
    weed.output("import", f"s3://{BUCKET}/exported.json", "-o", (tmp_path / "again").as_uri())
    weed.output("diff", f"s3://{BUCKET}/imported", tmp_path / "again")
    count = "SELECT count(*) FROM kernels"
    assert weed.value(f"cos://{BUCKET}/imported", count, env=cos) == 8
    assert weed.value((tmp_path / "again").as_uri(), count) == 8
    assert is_whole(weed, f"s3://{BUCKET}/imported")


def test_a_query_fetches_only_the_tables_that_it_reads(weed, tmp_path):
    url = f"s3://{BUCKET}/lazy"
    weed.output("import", write_profile(tmp_path / "a.json", ["a", "b"]), "-o", url)

    def fetched():
        parts = Path(weed.env["HOME"]).rglob("lazy/*/rank=0/*.parquet")
        return {part.parents[1].name for part in parts}

    assert weed.value(url, "SELECT count(*) FROM steps") == 4
    assert fetched() == {"processes", "steps"}
    assert "bound by the GPU" in weed.output("report", url)
    assert {"ops", "kernels"} < fetched()


def test_bad_places_and_keys_are_refused_before_the_job_starts(weed, tmp_path):
    weed.output("import", write_profile(tmp_path / "a.json", ["a"]), "-o", f"s3://{BUCKET}/taken")
    command = ["--", "touch", tmp_path / "started"]
    wrong_key = weed.env | {"AWS_SECRET_ACCESS_KEY": "another-made-up-secret"}
    for url, env, words in [
        (f"s3://{BUCKET}/taken", None, "already exists"),
        (f"s3://{BUCKET}/new", wrong_key, "AWS_SECRET_ACCESS_KEY"),
        ("s3://no-such-bucket/new", None, "Check the bucket"),
        (f"cos://{BUCKET}/new", None, "COS_SECRET_ID"),
        ("gs://bucket/new", None, "unknown scheme"),
    ]:
        result = weed.run("-o", url, *command, env=env)
        assert result.returncode == 1 and words in result.stderr, url
        assert "made-up-secret" not in result.stderr
    assert not (tmp_path / "started").exists()
    assert weed.spools() == []
    assert "there is no trace" in weed.run("report", f"s3://{BUCKET}/absent").stderr
    assert "is no spool" in systrace.run("upload", tmp_path).stderr
