"""The release archive, unpacked outside the checkout. `cargo xtask test` makes it, and sets:

SYSTRACE_TEST_RELEASE    the archive
SYSTRACE_TEST_OLD_GLIBC  a conda environment with glibc 2.28's sysroot, libgcc and libstdc++
"""

import os
import re
import subprocess
from pathlib import Path

import pytest
from harness import job, systrace
from harness.trace import Trace

pytestmark = pytest.mark.skipif(
    "SYSTRACE_TEST_RELEASE" not in os.environ, reason="a release needs micromamba"
)


def output(*command, **options):
    done = subprocess.run(map(str, command), stdout=subprocess.PIPE, text=True, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    output("tar", "-xf", os.environ["SYSTRACE_TEST_RELEASE"], "-C", folder, "--strip-components=1")
    return folder


def test_it_traces_a_job_and_reports_with_no_environment(prefix, gpu_job, trace):
    gpu_job.load("device.train")
    gpu_job.spin(job.PAUSE)
    binary, bare = prefix / "bin/systrace", {"env": {}, "cwd": prefix}
    output(binary, "--pid", gpu_job.pid, "--duration", "1s", "-o", trace.path, **bare)
    gpu_job.run(1)
    assert trace.count("kernels WHERE op_id IS NOT NULL") > 0
    assert "aten::" in output(binary, "report", trace.path, **bare)


def test_the_binary_and_the_sidecar_work_on_glibc_2_28(prefix, tmp_path):
    conda = Path(os.environ["SYSTRACE_TEST_OLD_GLIBC"])
    glibc = conda / "x86_64-conda-linux-gnu/sysroot/lib64"
    loader = [glibc / "ld-linux-x86-64.so.2", "--library-path", f"{glibc}:{conda}/lib"]
    [python] = [it for it in os.environ["SYSTRACE_TEST_CPYTHONS"].split(":") if "python-3.11" in it]
    env = job.environment() | {"PYTHONPATH": str(Path(pytest.__file__).parents[1])}
    trace = Trace(tmp_path)
    with job.start(python, env, wrapper=loader) as running:
        assert running.call("os.confstr", "CS_GNU_LIBC_VERSION") == "glibc 2.28"
        running.load("loops.accumulation")
        running.spin(job.PAUSE)
        old = [*loader, prefix / "bin/systrace"]
        output(*old, "--pid", running.pid, "--level", "full", "--duration", "1s", "-o", trace.path)
        assert re.search(r"ok +glibc +2\.28", output(*old, "doctor", "--pid", running.pid))
    # Only the sidecar sees this operator.
    assert trace.count("ops WHERE name = 'aten::linear'") > 0
    assert "aten::" in output(*old, "report", trace.path)


def test_the_man_page_has_every_option(prefix):
    page = output(
        "man", "--warnings", "-M", prefix / "share/man", "systrace", stderr=subprocess.STDOUT
    )
    assert "warning:" not in page
    commands = re.findall(r"^  ([a-z]+)  ", systrace.output("--help"), re.MULTILINE)
    assert "doctor" in commands
    for command in set(commands) - {"help"}:
        assert f"\n{command.upper()}\n" in page
        options = re.findall(
            r"^ +(?:-\w, )?(--[a-z-]+)", systrace.output(command, "-h"), re.MULTILINE
        )
        assert all(it in page for it in options)


def test_bash_completes_options(prefix):
    script = """. "$0"; COMP_WORDS=(systrace report --ht); COMP_CWORD=2
        _systrace systrace --ht report; echo "${COMPREPLY[@]}" """
    completions = prefix / "share/bash-completion/completions/systrace"
    assert output("bash", "-c", script, completions) == "--html\n"
