"""The tracer is root, and the job and the caller are not."""

import json
import os
import shutil
import signal
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import gpu, systrace
from harness.programs import compile_cuda
from harness.trace import Trace, times
from harness.users import NOBODY, as_nobody, through_sudo

from jobs.process import PATIENCE_S

STRANGER = 65000
UNDER_SUDO = os.environ | {"SUDO_UID": str(NOBODY), "SUDO_GID": str(NOBODY)}


@pytest.fixture
def home():
    """pytest's own folders are closed to other users."""
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, NOBODY, NOBODY)
        os.chmod(folder, 0o755)
        yield Path(folder)


def run(*command, env=os.environ):
    command = [str(it) for it in command]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE_S)


def record(running, output, env=UNDER_SUDO):
    options = "--duration", "50ms", "--baseline", 0, "-o", output
    return systrace.run("--pid", running.pid, *options, env=env)


def owners(path):
    return {(it.lstat().st_uid, it.lstat().st_gid) for it in [path, *path.rglob("*")]}


def plant(link, target, owner):
    link.symlink_to(target)
    os.lchown(link, owner, owner)


@pytest.fixture
def small_job(gpu_job):
    gpu_job.load("device.small")
    gpu_job.spin(0.005)
    yield gpu_job
    gpu_job.run(1)


def test_real_sudo_runs_the_command_as_if_it_were_not_there(home, tmp_path):
    script = 'id -u; id -ru; id -G; grep CapPrm /proc/self/status; echo "$HOME $MINE $SUDO_UID"'
    (home / "mine").write_text(f"#!/bin/sh\n{script}\nexit 7\n")
    (home / "mine").chmod(0o755)
    env = {"PATH": f"{home}:{os.environ['PATH']}", "HOME": str(home), "MINE": "kept"}
    done = run(*through_sudo(tmp_path), systrace.binary(), "-o", home / "t", "--", "mine", env=env)
    assert done.returncode == 7, done.stderr
    assert done.stdout.split() == [str(NOBODY)] * 3 + ["CapPrm:", "0" * 16, str(home), "kept"]


def test_real_sudo_traces_the_callers_command_into_a_trace_of_theirs(home, tmp_path):
    libraries = shutil.copytree(gpu.simgpu.libraries(), home / "lib")
    solver = compile_cuda("programs/solver.c", home / "solver")
    env = {"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": str(libraries)}
    trace = Trace(home)
    command = [systrace.binary(), "--stacks", "-o", trace.path, "--", solver]
    with systrace.Capture([*through_sudo(tmp_path), *command], env) as capture:
        capture.wait_until_recording()
        trace.wait_until_live("cupti", "cuda_calls", "thread_states", "stacks")
        pid = trace.value("SELECT pid FROM processes")
        assert f"Uid:\t{NOBODY}\t{NOBODY}\t{NOBODY}" in Path(f"/proc/{pid}/status").read_text()
        os.kill(pid, 15)
        assert capture.wait() == 128 + 15
    assert trace.is_complete() and trace.count("kernels") > 0
    assert owners(trace.path) == {(NOBODY, NOBODY)}


def test_a_launched_job_keeps_sudos_terminal_when_the_tracer_is_killed(home, tmp_path):
    script = """echo "tracer $PPID"; while [ -e /proc/$PPID ]; do sleep 0.1; done
        sleep 1; echo survived && exit 7"""
    command = [systrace.binary(), "-o", home / "trace", "--", "sh", "-c", script]
    ours, theirs = os.openpty()
    with (
        subprocess.Popen(
            ["setsid", "--ctty", *through_sudo(tmp_path), *command],
            **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
        ) as sudo,
        open(ours) as terminal,
    ):
        os.close(theirs)
        tracer = next(it for it in terminal if "tracer " in it).split()[-1]
        os.kill(int(tracer), signal.SIGKILL)
        assert sudo.wait(PATIENCE_S) == 7
        assert next(it for it in terminal if "runs on untraced" in it)
        assert next(it for it in terminal if "survived" in it)


@pytest.mark.parametrize("is_roots_folder", [False, True])
def test_the_trace_is_the_callers_and_closed_to_others(small_job, home, tmp_path, is_roots_folder):
    trace = Trace(tmp_path if is_roots_folder else home)
    done = record(small_job, trace.path)
    assert done.returncode == 0, done.stderr
    assert trace.count("kernels") > 0 and trace.count("ops") > 0
    assert owners(trace.path) == {(NOBODY, NOBODY)}
    assert stat.S_IMODE(trace.path.stat().st_mode) == 0o700

    for command in (["export", "-o"], ["report", "--html"]):
        output = home / f"{command[0]}.json"
        assert (
            systrace.run(command[0], trace.path, command[1], output, env=UNDER_SUDO).returncode == 0
        )
        assert owners(output) == {(NOBODY, NOBODY)}


def test_a_capture_that_fails_leaves_nothing_in_roots_folder(tmp_path):
    done = systrace.run("-o", tmp_path / "trace", "--", "/no/such/program", env=UNDER_SUDO)
    assert done.returncode == 1 and list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("env", [UNDER_SUDO, os.environ], ids=["sudo", "root"])
@pytest.mark.parametrize("planter", [NOBODY, STRANGER])
def test_planted_links_are_not_followed(small_job, home, tmp_path, env, planter):
    plant(home / "folder", tmp_path, planter)
    plant(home / "dangling", tmp_path / "new", planter)
    for output, cause in [("folder/trace", "link"), ("folder", "exists"), ("dangling", "exists")]:
        done = record(small_job, home / output, env)
        assert done.returncode == 1 and cause in done.stderr, done.stderr
    assert list(tmp_path.iterdir()) == []


def test_the_callers_own_link_to_their_own_folder_is_followed(small_job, home):
    (home / "scratch").mkdir()
    os.chown(home / "scratch", NOBODY, NOBODY)
    plant(home / "link", "scratch", NOBODY)
    assert record(small_job, home / "link/trace").returncode == 0
    assert Trace(home / "scratch").is_complete()


def test_a_link_that_is_planted_during_the_capture_ends_it(small_job, home, tmp_path):
    trace = Trace(home)
    with systrace.start(small_job.pid, trace) as capture:
        capture.wait_until_recording()
        plant(trace.path / "memory", tmp_path, NOBODY)
        capture.press_ctrl_c()
        assert capture.wait() == 1
    assert "symbolic link" in str(capture.stderr)
    assert list(tmp_path.iterdir()) == [] and not trace.is_complete()


def test_another_users_trace_is_not_joined(home):
    (home / "trace/writers").mkdir(parents=True)
    os.chown(home / "trace", STRANGER, STRANGER)
    entry = {"host": "elsewhere", "complete": False, "alive_ns": 2**62}
    (home / "trace/writers/bait.json").write_text(json.dumps(entry))
    done = systrace.run("-o", home / "trace", "--", "true")
    assert done.returncode == 1 and "another user's" in done.stderr


def test_a_capture_opens_no_socket_and_no_shared_file(small_job, trace):
    with systrace.attach(small_job.pid, trace, "--stacks") as capture:
        files = [os.readlink(it) for it in Path(f"/proc/{capture.pid}/fd").iterdir() if it.exists()]
        maps = Path(f"/proc/{capture.pid}/maps").read_text()
    assert any("pidfd" in it for it in files)
    assert not [it for it in files if it.startswith(("socket:", "/dev/shm"))]
    assert "/dev/shm" not in maps and "SYSV" not in maps


LEAST = ("bpf", "perfmon", "sys_ptrace")


@pytest.mark.parametrize("missing", [None, *LEAST])
def test_the_documented_capabilities_are_enough_and_each_is_needed(small_job, home, missing):
    trace = Trace(home)
    user = as_nobody(*(it for it in LEAST if it != missing))
    options = "--stacks", "--duration", "0.3", "--baseline", 0, "-o", trace.path
    done = run(*user, systrace.binary(), "--pid", small_job.pid, *options)
    live = "SELECT source FROM sources WHERE start_ns IS NOT NULL"
    sources = set(trace.column(live)) if done.returncode == 0 else set()
    everything = {"ops", "cuda_calls", "cupti", "thread_states", "gil", "gc", "stacks"}
    assert (sources >= everything) == (missing is None), done.stderr
    if missing is None:
        assert trace.count("samples") > 0 and "observer" not in done.stderr


def test_a_launched_command_gets_none_of_the_tracers_capabilities(home):
    show = ["grep", "-E", "^Cap(Inh|Prm|Eff|Amb)", "/proc/self/status"]

    def held(*wrapper):
        lines = run(*as_nobody(*LEAST), *wrapper, *show).stdout.splitlines()
        return [int(line.split()[1], 16) != 0 for line in lines]

    assert held() == [True] * 4
    assert held(systrace.binary(), "-o", home / "trace", "--") == [False] * 4


@pytest.mark.parametrize("seed", [1, 2])
def test_a_job_that_scribbles_on_the_rings_harms_only_its_own_trace(seed, tmp_path):
    scribbled, later = Trace(tmp_path, "scribbled"), Trace(tmp_path, "later")
    with gpu.start() as running:
        running.load("device.small")
        with systrace.attach(running.pid, scribbled, "--level", "full", "--memory"):
            running.run(5)
            running.call("plain.scribble", seed)
        with systrace.attach(running.pid, later):
            log = running.run(5)
    assert any("malformed" in it["reason"] for it in scribbled.losses())
    systrace.output("report", scribbled.path, "--html", tmp_path / "report.html")
    systrace.output("export", scribbled.path, "-o", tmp_path / "export.json")
    assert later.launches(log) == times(5, gpu.SMALL)
