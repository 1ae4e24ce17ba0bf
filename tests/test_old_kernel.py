"""Linux 6.1 gives the results that this machine does. `cargo xtask test-kernel` runs this."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from harness import gpu, job
from harness.network import private_network
from harness.trace import Trace, during
from old_kernel import guest
from old_kernel.record import IS_GUEST, STEPS

KERNEL = os.environ.get("SYSTRACE_TEST_KERNEL")
TESTS = Path(__file__).parent
CAPTURES = ["default", "capabilities", "overlayfs", "ranks", "invited"]
# What is compared. Each has a column `t`, for the time that puts a row among the iterations.
ROWS = {
    "ops": """SELECT o.start_ns AS t, o.rank, o.kind, o.name, p.name AS parent
              FROM ops o LEFT JOIN ops p ON p.id = o.parent_id""",
    "kernels": """SELECT c.start_ns AS t, k.rank, k.name, c.name AS call, o.name AS op
                  FROM kernels k JOIN runtime_calls c ON c.id = k.call_id
                  LEFT JOIN ops o ON o.id = k.op_id""",
    "copies": """SELECT c.start_ns AS t, k.rank, k.bytes
                 FROM copies k JOIN runtime_calls c ON c.id = k.call_id""",
    "steps": "SELECT start_ns AS t, rank, source, probed FROM steps",
    "collectives": """SELECT coalesce(called_ns, start_ns) AS t, rank, backend, name, bytes,
                             group_rank, group_size, status FROM collectives""",
}

pytestmark = [
    pytest.mark.skipif(KERNEL is None, reason="run `cargo xtask test-kernel`"),
    pytest.mark.timeout(1800),
]


class Machine:
    """What old_kernel/record.py has left."""

    def __init__(self, folder):
        self.folder = folder
        self.command = [sys.executable, "-m", "old_kernel.record", folder]

    def read(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    def findings(self, name):
        return {it["requirement"]: it for it in self.read(name)}

    def trace(self, name):
        return Trace(self.folder, name)

    def rows(self, name, table):
        trace, logs = self.trace(name), self.read(name)
        ranks = trace.column("SELECT rank FROM processes ORDER BY rank")
        spans = [f"rank = {at} AND {during(log, 't')}" for at, log in zip(ranks, logs, strict=True)]
        query = f"SELECT * EXCLUDE (t) FROM ({ROWS[table]}) WHERE {' OR '.join(spans)}"
        return Counter(trace.rows(query))

    def sources(self, name):
        """A short capture may end before it has missed NVML."""
        query = "SELECT rank, source, tier, note FROM sources WHERE source <> 'nvml'"
        return set(self.trace(name).rows(query))


def environment():
    kept = ["PATH", "HOME", "SYSTRACE", "SYSTRACE_CACHE", "PYTHONPYCACHEPREFIX"]
    env = {name: value for name, value in job.environment().items() if name in kept}
    return env | {"PYTHONPATH": f"{TESTS}:{TESTS.parent}"}


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("here"))
    with private_network() as network:
        subprocess.run([*network, *machine.command], env=environment(), check=True)
    return machine


@pytest.fixture(scope="module")
def old(here, tmp_path_factory):
    """It comes second, since it can write neither the simulator nor Python's bytecode."""
    machine = Machine(tmp_path_factory.mktemp("old"))
    guest.run(Path(KERNEL), machine.command, environment() | {IS_GUEST: "1"}, machine.folder)
    assert machine.read("release").startswith("6.1.")
    return machine


@pytest.mark.parametrize("name", ["doctor", "doctor-of-job"])
def test_doctor_misses_only_uprobe_multi(here, old, name):
    found, expected = old.findings(name), here.findings(name)
    kernel, _ = found.pop("kernel"), expected.pop("kernel")
    assert kernel["status"] == "warning" and "uprobe_multi" in kernel["found"]
    assert found == expected
    assert found["ptrace"]["status"] == "ok"


def test_doctor_names_the_capability_that_a_paranoid_kernel_wants(old):
    findings = old.findings("doctor-with-capabilities")
    assert {findings[it]["status"] for it in ("rights", "btf", "ptrace")} == {"ok"}
    for finding in (findings["kernel"], findings["perf events"]):
        assert "perf_event_paranoid is 4" in finding["found"]
        assert "CAP_SYS_ADMIN" in finding["fix"]


@pytest.mark.parametrize("table", ROWS)
@pytest.mark.parametrize("name", CAPTURES)
def test_the_rows_are_the_same(here, old, name, table):
    rows = old.rows(name, table)
    assert rows == here.rows(name, table)
    assert rows or (table == "collectives" and name != "ranks")


def test_uprobes_without_uprobe_multi_record_fewer_ops_and_say_so(here, old):
    trace, [log] = old.trace("uprobes"), old.read("uprobes")
    note = trace.source("ops")["note"]
    assert "uprobe_multi" in note
    assert note in " ".join((old.folder / "uprobes.txt").read_text().split())

    counts, expected = trace.op_counts(log), here.trace("uprobes").op_counts(*here.read("uprobes"))
    assert counts.keys() >= {"aten::mm", "aten::addmm"}
    assert counts.keys() < expected.keys()
    assert counts == {name: expected[name] for name in counts}
    assert old.rows("uprobes", "steps") == here.rows("uprobes", "steps") != {}


@pytest.mark.parametrize("name", [*CAPTURES, "uprobes"])
def test_nothing_is_lost(old, name):
    assert old.trace(name).is_complete() and old.trace(name).losses() == []
    launched = sum(gpu.total(log, "kernels") for log in old.read(name))
    assert old.rows(name, "kernels").total() == launched


@pytest.mark.parametrize("name", ["default", "overlayfs", "ranks"])
def test_the_sources_are_the_same(here, old, name):
    assert old.sources(name) == here.sources(name)
    assert old.trace(name).count("thread_states")


def test_a_job_records_itself_with_its_lines_where_yama_forbids_ptrace(old):
    assert "Yama" in old.findings("doctor-under-yama")["ptrace"]["found"]
    trace = old.trace("invited")
    assert trace.source("ops")["tier"] == "stubs"
    assert trace.count("kernel_sources") == trace.count("kernels") > 0


def test_both_ranks_have_their_collectives_from_probes(old):
    assert old.rows("ranks", "collectives") == {
        (rank, backend, "all_reduce", size, rank, 2, "ok"): STEPS
        for rank in (0, 1)
        for backend, size in [("gloo", 40), ("nccl", 80)]
    }


def test_frames_of_a_library_on_overlayfs_have_names(old):
    assert old.trace("overlayfs").count("samples WHERE native_stack LIKE '%at::_ops::%'")
