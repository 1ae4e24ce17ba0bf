"""The wheel, installed outside the checkout and used with no Rust on the PATH.

`cargo xtask test` builds it, and names it in SYSTRACE_TEST_WHEEL.
"""

import email
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import nbformat
import pytest
from harness import job
from harness.trace import Trace
from harness.users import NOBODY, WITHOUT_RIGHTS, as_nobody, through_sudo

WHEEL = os.environ.get("SYSTRACE_TEST_WHEEL")
ROOT = Path(__file__).parents[1]
TRAIN = """import torch
def train(steps: int) -> None:
    model = torch.nn.Linear(256, 256)
    optimizer = torch.optim.SGD(model.parameters())
    for batch in torch.utils.data.DataLoader(torch.ones(steps, 256, 256)):
        model(batch).sum().backward()
        optimizer.step()
"""
pytestmark = pytest.mark.skipif(WHEEL is None, reason="a wheel needs micromamba")


def run(*command, status=0, **options):
    done = subprocess.run(map(str, command), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def home():
    """pytest's own folders are closed to other users."""
    with tempfile.TemporaryDirectory(prefix="a home ") as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


@pytest.fixture(scope="module")
def venv(home):
    """It has the wheel of its own, and borrows PyTorch and Jupyter from the tests."""
    folder = home / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = [sys._base_executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "--no-index", WHEEL)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder


@pytest.fixture
def outside(home):
    kept = {it: job.environment()[it] for it in ("OMP_NUM_THREADS", "PYTHONPYCACHEPREFIX")}
    return {"cwd": home, "env": {"PATH": "/usr/bin:/bin", "HOME": str(home), **kept}}


def test_it_requires_nothing_and_has_its_licences():
    with zipfile.ZipFile(WHEEL) as wheel:
        names = {Path(it).name: it for it in wheel.namelist()}
        metadata = email.message_from_bytes(wheel.read(names["METADATA"]))
    assert all("extra ==" in it for it in metadata.get_all("Requires-Dist"))
    assert {"py.typed", "LICENSE-MIT", "LICENSE-GPL", "LICENSE-THIRD-PARTY"} <= names.keys()
    assert not (ROOT / "LICENSE-THIRD-PARTY").exists()


def test_uvx_and_python_m_run_the_command(venv, outside):
    uvx = [Path(sys.executable).with_name("uvx"), "--offline", "--python", sys.executable]
    for command in ([*uvx, "--from", WHEEL], [venv / "bin/python", "-m"]):
        assert run(*command, "systrace", "--version", **outside).stdout.startswith("systrace 0.")


@pytest.mark.parametrize("rights", [(), ("sys_ptrace",)], ids=["refused", "reduced"])
def test_without_rights_it_prints_the_command_that_captures_the_job(
    venv, outside, cpu_job, rights, tmp_path
):
    cpu_job.load("eager.mlp")
    cpu_job.spin(job.PAUSE)
    options = "--pid", cpu_job.pid, "--duration", "1s", "--baseline", 0, "-o", tmp_path.name
    first = [*as_nobody(*rights), "env", f"PATH={venv}/bin", "systrace", *options]
    said = run(*first, status=0 if rights else 1, **outside).stderr
    sudo, *command = shlex.split(said.splitlines()[-1])
    assert sudo == "sudo"
    run(*through_sudo(tmp_path), *command, **outside)
    cpu_job.run(1)
    trace = Trace(outside["cwd"], command[-1])
    assert trace.path.stat().st_uid == NOBODY
    assert trace.count("ops") > 0 and trace.count("thread_states") > 0


def test_doctor_prints_the_command_too(venv, outside):
    said = run(*as_nobody(), venv / "bin/systrace", "doctor", status=1, **outside).stderr
    assert shlex.split(said.splitlines()[-1]) == ["sudo", f"{venv}/bin/systrace", "doctor"]


def test_the_notebook_finds_the_slow_line_and_proves_the_fix(venv, outside, home):
    path = shutil.copy(ROOT / "examples/slow_job.ipynb", home)
    execute = [venv / "bin/python", "-c", "from nbclient.cli import main; main()", "--inplace"]
    run(*WITHOUT_RIGHTS, *execute, path, **outside)
    cells = {it.id: it for it in nbformat.read(path, 4).cells}
    assert [it.outputs for it in (cells["record"], cells["fix"])] == [[], []]
    [report], [lines], [proof] = (cells[it].outputs for it in ("report", "line", "proof"))

    assert report.data["text/html"].startswith("<iframe")
    assert "Load data ahead of the step" in report.data["text/plain"]
    number = int(re.search(r"\.py:(\d+)", lines.data["text/plain"])[1])
    assert "for pixel in" in cells["job"].source.splitlines()[number - 1]
    assert re.search(r"^\| dataloader \|.*\| faster \|$", proof.data["text/markdown"], re.M)


@pytest.fixture
def manuals_code(home):
    pages = (ROOT / "README.md").read_text() + (ROOT / "docs/python.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", pages, re.DOTALL)
    (home / "good.py").write_text(TRAIN + "".join(blocks))
    return "good.py"


def test_the_readme_names_this_wheel_and_the_manuals_code_runs(venv, outside, manuals_code):
    assert f"pip install {Path(WHEEL).name}" in (ROOT / "README.md").read_text()
    printed = run(*WITHOUT_RIGHTS, venv / "bin/python", manuals_code, **outside).stdout
    assert "The job runs on the CPU" in printed and "aten::addmm" in printed


def test_mypy_accepts_the_manuals_code_and_finds_a_mistake(venv, outside, home, manuals_code):
    (home / "bad.py").write_text("import systrace\nsystrace.open('t').report().txet\n")
    # What the tests lend would take minutes to check.
    (home / "mypy.ini").write_text(
        "[mypy]\n[mypy-duckdb.*,polars.*,torch.*]\nfollow_imports = skip\n"
    )
    mypy = [venv / "bin/python", "-m", "mypy", "--strict"]
    [error, _] = run(*mypy, manuals_code, "bad.py", status=1, **outside).stdout.splitlines()
    assert error.startswith('bad.py:2: error: "Report" has no attribute "txet"')
