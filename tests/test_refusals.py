"""Bad input gets one message that names the remedy, and changes nothing on disk."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from harness import job, systrace
from harness.users import NOBODY

FAILURE, BAD_USAGE = 1, 2


def assert_refused(result, status, cause, remedy):
    """`cause` is text that the message holds, and `remedy` a pattern."""
    assert result.returncode == status, result.stderr
    assert result.stdout == ""
    assert result.stderr.startswith("systrace: error: ")
    assert result.stderr.count("error:") == 1
    assert str(cause) in result.stderr
    assert re.search(remedy, result.stderr), result.stderr


@pytest.fixture
def pid(cpu_job):
    """A job that could be traced."""
    cpu_job.load("loops.no_steps")
    return cpu_job.pid


def test_a_wrong_pid(trace):
    never_allocated = int(Path("/proc/sys/kernel/pid_max").read_text())
    result = systrace.run("--pid", never_allocated, "-o", trace.path)
    assert_refused(result, FAILURE, never_allocated, r"pgrep|\bps\b|nvidia-smi")
    assert not trace.path.exists()


def test_missing_rights(pid):
    with tempfile.TemporaryDirectory() as folder:
        # The binary's own folder, and pytest's, may be closed to other users.
        os.chown(folder, NOBODY, NOBODY)
        binary = shutil.copy(systrace.binary(), folder)
        output = Path(folder) / "trace"
        as_nobody = {"executable": binary, "cwd": folder, "user": NOBODY, "group": NOBODY}
        result = systrace.run("--pid", pid, "-o", output, extra_groups=[], **as_nobody)
        assert_refused(result, FAILURE, "", "sudo")
        assert not output.exists()


def test_a_job_of_which_nothing_can_be_recorded_is_not_waited_for(plain_job, trace):
    result = systrace.run(
        "--pid", plain_job.pid, "--no-inject", "--level", "minimal", "-o", trace.path
    )
    assert result.returncode == FAILURE and "nothing can be recorded" in result.stderr
    assert not trace.path.exists()


def test_a_process_without_libtorch_or_cuda(trace):
    with job.start() as running:
        result = systrace.run("--pid", running.pid, "-o", trace.path)
        assert running.exit(0) == 0
    assert_refused(result, FAILURE, running.pid, r"pgrep|\bps\b|nvidia-smi|-- ")
    assert re.search("libtorch|PyTorch", result.stderr)
    assert "CUDA" in result.stderr
    assert not trace.path.exists()


def test_a_command_that_does_not_exist(trace, tmp_path):
    result = systrace.run("-o", trace.path, "--", tmp_path / "train")
    assert_refused(result, FAILURE, tmp_path / "train", "(?i)path|spell")
    assert not trace.path.exists()


ANOTHER_OUTPUT = r"-o\b|another|remove"


@pytest.mark.parametrize("kept", ["out", "out/notes.txt"], ids=["file", "folder"])
def test_an_existing_output(kept, pid, tmp_path):
    (tmp_path / kept).parent.mkdir(exist_ok=True)
    (tmp_path / kept).write_text("keep me")
    before = set(tmp_path.rglob("*"))
    result = systrace.run("--pid", pid, "--duration", "1s", "-o", tmp_path / "out")
    assert_refused(result, FAILURE, tmp_path / "out", ANOTHER_OUTPUT)
    assert set(tmp_path.rglob("*")) == before
    assert (tmp_path / kept).read_text() == "keep me"


def test_an_existing_output_is_refused_before_the_command_starts(tmp_path):
    (tmp_path / "out").write_text("keep me")
    result = systrace.run("-o", tmp_path / "out", "--", "touch", tmp_path / "started")
    assert_refused(result, FAILURE, tmp_path / "out", ANOTHER_OUTPUT)
    assert not (tmp_path / "started").exists()


def test_an_export_overwrites_nothing(attached_gpu_capture, tmp_path):
    trace, _ = attached_gpu_capture
    (tmp_path / "out").write_text("keep me")
    result = systrace.run("export", trace.path, "--format", "chrome", "-o", tmp_path / "out")
    assert_refused(result, FAILURE, tmp_path / "out", ANOTHER_OUTPUT)
    assert (tmp_path / "out").read_text() == "keep me"


@pytest.mark.parametrize("duration", ["soon", "0s", "-5s", "10 parsecs", "1e999s"])
def test_a_bad_duration(duration, pid, trace):
    result = systrace.run("--pid", pid, f"--duration={duration}", "-o", trace.path)
    assert_refused(result, BAD_USAGE, duration, r"(such as|like|example|e\.g\.).*\d+m?s")
    assert not trace.path.exists()


def test_neither_a_pid_nor_a_command(trace):
    assert_refused(systrace.run("-o", trace.path), BAD_USAGE, "", "--pid")
    assert not trace.path.exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--steps=15-10", "15-10"),
        ("--level=minimal --shapes", "--shapes"),
    ],
)
def test_bad_or_conflicting_options(options, cause, pid, trace):
    result = systrace.run("--pid", pid, *options.split(), "-o", trace.path)
    assert_refused(result, BAD_USAGE, cause, "")
    # That would be the answer to an option that does not exist.
    assert "unexpected argument" not in result.stderr
    assert not trace.path.exists()
