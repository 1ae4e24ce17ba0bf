"""The commands of the README and the tutorial do what their text says, and links lead somewhere."""

import contextlib
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from harness import job, systrace

from jobs.process import Process

ROOT = Path(__file__).parents[1]
README, TUTORIAL, DIFF = ROOT / "README.md", ROOT / "docs/tutorial.md", ROOT / "docs/diff.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# These would install or build, so they are checked without being run.
SET_UP = ("cargo ", "pip install ")


def commands(language, block):
    """Each command of a block, and the output that the page shows for it."""
    if language == "sh":
        return [(line.split("  #")[0].strip(), "") for line in block.splitlines()]
    if language == "python":
        # test_wheel.py runs these.
        return []
    assert language == "console", f"nothing runs a block of {language!r}"
    sessions = re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]
    return [tuple(session.split("\n", 1)) for session in sessions]


class Reader:
    """Follows a page from top to bottom, in a folder that has a copy of the examples."""

    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.shown, self.printed = {}, {}
        self.stand_ins = {"python": sys.executable, "systrace": systrace.binary()}
        shutil.copytree(ROOT / "examples", folder / "examples")

    def follow(self, page):
        for language, block in BLOCK.findall(page.read_text()):
            if language == "diff":
                self.edit(block)
                continue
            for command, shown in commands(language, block):
                if command.endswith(" &"):
                    self.start_job(command.removesuffix(" &"), shown)
                elif not command.startswith(SET_UP):
                    self.shown[command], self.printed[command] = shown, self.run(command)
                    assert_has_the_same_headings(shown, self.printed[command])
                if "--pid" in command:
                    # `top` needs a job to list, but that job need not take a core.
                    self.background.popen.send_signal(signal.SIGSTOP)

    def start(self, command):
        # The tests are root already.
        words = shlex.split(command.removeprefix("sudo ").replace("$(which systrace)", "systrace"))
        words = [self.stand_ins.get(word, word) for word in words]
        return Process(words, job.environment(), self.folder)

    def start_job(self, command, shown):
        greeting = "training in process "
        self.background = self.stack.enter_context(self.start(command))
        assert self.background.stdout.wait_for(greeting) is not None, str(self.background)
        self.stand_ins[shown.removeprefix(greeting).strip()] = self.background.pid

    def run(self, command):
        with self.start(command) as process:
            process.stdin.close()
            assert process.wait() == 0, str(process)
            return str(process.stdout)

    def edit(self, block):
        old, new = (line[1:] for line in block.splitlines())
        script = self.folder / "examples/digits.py"
        assert script.read_text().count(old) == 1
        script.write_text(script.read_text().replace(old, new))

    def json(self, command):
        return json.loads(self.run(f"{command} --format json"))


def assert_has_the_same_headings(shown, printed):
    """Figures differ from run to run, but the names of the lines and tables must not."""
    for heading in re.findall(r"^([A-Z][A-Za-z', ]*?)(?:  | \(\d|$)", shown, re.MULTILINE):
        assert re.search(f"^{heading}", printed, re.MULTILINE), f"no {heading!r} in:\n{printed}"


def assert_blames_the_input(reader, command):
    parts = {it["name"]: it["share"] for it in reader.json(command)["verdict"]["parts"]}
    waiting_for_a_core = parts.pop("preempted", 0)
    assert max(parts, key=parts.get) == "dataloader"
    # On a busy machine the report rightly blames the other work instead.
    is_quiet = waiting_for_a_core < parts["dataloader"]
    for text in [reader.shown[command]] + [reader.printed[command]] * is_quiet:
        assert re.match(r"The job runs on the CPU alone, .* in the input pipeline\.", text)
        assert "1. Load data ahead of the step" in text


@pytest.fixture
def reader(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Reader(tmp_path, stack)


def test_the_readme_gives_a_summary_and_a_verdict(reader):
    reader.follow(README)
    [summary] = [text for command, text in reader.printed.items() if "--pid" in command]
    assert "by optimizer" in summary and "aten::mm" in summary
    assert_blames_the_input(reader, "systrace report trace")
    assert all((reader.folder / name).stat().st_size for name in ("report.html", "run.pftrace"))


def test_the_tutorial_finds_the_slow_line_and_proves_the_fix(reader):
    reader.follow(TUTORIAL)
    report, diff = "systrace report slow", "systrace diff slow fixed"
    assert_blames_the_input(reader, report)

    slow_line = re.search(r"examples/digits.py:\d+", reader.shown[report])[0]
    assert reader.json(report)["input_lines"][0]["source_line"].endswith(slow_line)
    assert slow_line in reader.printed[report]
    [excerpt] = [command for command in reader.shown if command.startswith("sed ")]
    assert reader.printed[excerpt] == reader.shown[excerpt]

    parts = {it["name"]: it for it in reader.json(diff)["parts"]}
    assert parts["dataloader"]["change"] < -0.8
    # Other work on the machine can come and go enough to hide any change in noise.
    waited = parts.get("preempted", {}).get("a_ns") or 0
    if waited < parts["dataloader"]["a_ns"] / 2:
        assert reader.printed[diff].startswith("B is faster than A")


def test_the_readme_installs_and_tests_with_what_the_repository_has():
    def toml(path):
        return tomllib.loads((ROOT / path).read_text())

    blocks = BLOCK.findall(README.read_text())
    every = [command for block in blocks for command, _ in commands(*block)]
    install, *tasks = [it.split() for it in every if it.startswith(SET_UP)]
    version = toml("Cargo.toml")["workspace"]["package"]["version"]
    assert every[0] == " ".join(install) and install[2].startswith(f"systrace-{version}-")
    channel = toml("rust-toolchain.toml")["toolchain"]["channel"]
    assert f"cargo +{channel} install" in (ROOT / "docs/install.md").read_text()
    assert ["cargo", "xtask", "test"] in tasks
    for _, xtask, task in tasks:
        assert xtask in toml(".cargo/config.toml")["alias"]
        assert re.search(rf"^    {task.title()}\b", (ROOT / "xtask/src/main.rs").read_text(), re.M)


def test_the_workflow_for_pull_requests_fails_on_a_slower_job_and_has_a_comment(tmp_path):
    [workflow] = [it for kind, it in BLOCK.findall(DIFF.read_text()) if kind == "yaml"]
    [steps] = [it["steps"] for it in yaml.safe_load(workflow)["jobs"].values()]
    scripts = {it["name"]: it["run"] for it in steps if "run" in it}
    for side in ("base", "head", "temp"):
        shutil.copytree(ROOT / "examples", tmp_path / side / "examples")
    fixed = tmp_path / "base/examples/digits.py"
    fixed.write_text(
        re.sub(r"torch.tensor\(\[int.*", "self.pixels[index] / 255", fixed.read_text())
    )
    env = job.environment() | {"RUNNER_TEMP": str(tmp_path / "temp")}
    env["PATH"] = f"{Path(systrace.binary()).parent}:{Path(sys.executable).parent}:{env['PATH']}"

    def run(name, folder):
        return subprocess.run(["bash", "-ec", scripts[name]], cwd=folder, env=env).returncode

    assert run("Record", tmp_path) == 0 and run("Compare", tmp_path / "temp") == 3
    comment = (tmp_path / "temp/comment.md").read_text()
    assert "**The gate failed" in comment and "`digits.py:23`" in comment


def prose(page):
    return BLOCK.sub("", page.read_text())


def links(page):
    """The file and the anchor of each link within the repository."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(ROOT.resolve().glob("docs/*.md")) <= {path for path, _ in links(README)}
