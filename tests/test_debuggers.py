"""gdb, py-spy and the reader of a core dump work during a capture, and after it."""

import re
import subprocess
import sys
from pathlib import Path

from harness import job, systrace
from harness.tiers import BINDINGS, operator, slot, wait_for_stub

from jobs.process import PATIENCE_S, wait_until

DIGAMMA, INSIDE, OUTSIDE = (BINDINGS, operator("digamma")), "digamma::call", "THPVariable_digamma"


def output(*command):
    done = subprocess.run(map(str, command), capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr
    return done.stdout


def gdb(*arguments):
    """Reading the symbols of every library would take long."""
    settings = "-iex", "set debuginfod enabled off", "-iex", "set auto-solib-add off"
    return output("gdb", "-nx", "-batch", *settings, *arguments)


def assert_py_spy_sees_the_operators_callers(running):
    spy = Path(sys.executable).with_name("py-spy"), "dump", "--native", "--pid", running.pid
    dumps = []

    def is_inside():
        dumps.append(output(*spy))
        return INSIDE in dumps[-1]

    running.spin()
    wait_until(is_inside, "py-spy has caught the job in the operator")
    running.run(1)
    callers = dumps[-1].partition(INSIDE)[2]
    assert OUTSIDE in callers and "one_long_op (slots.py" in callers, dumps[-1]


def test_py_spy_passes_through_a_stub_and_works_afterwards(cpu_job, trace):
    cpu_job.load("slots.one_long_op")
    with systrace.attach(cpu_job.pid, trace):
        wait_for_stub(cpu_job, *DIGAMMA)
        assert_py_spy_sees_the_operators_callers(cpu_job)
    assert_py_spy_sees_the_operators_callers(cpu_job)


def assert_gdb_reads_the_sidecar(pid):
    listed = gdb("-p", pid, "-ex", "info sharedlibrary")
    # A library has addresses there only once gdb has opened it.
    assert re.search(rf"^0x\w+ +0x\w+ .* /proc/{pid}/map_files/", listed, re.MULTILINE), listed
    assert "/proc/self/" not in listed


def test_gdb_attaches_during_and_after_a_capture(cpu_job, trace):
    cpu_job.load("eager.mlp")
    with systrace.attach(cpu_job.pid, trace):
        assert_gdb_reads_the_sidecar(cpu_job.pid)
    assert_gdb_reads_the_sidecar(cpu_job.pid)
    assert cpu_job.run(1)


def test_gdb_attaches_to_a_launched_job(trace):
    with systrace.launch(trace) as (capture, running):
        running.load("eager.mlp")
        capture.wait_until_recording()
        assert_gdb_reads_the_sidecar(running.pid)
        assert running.exit(0) == 0


def dump_at(running, address, core):
    # Only what the job has written. Otherwise gdb copies gigabytes of libraries.
    Path(f"/proc/{running.pid}/coredump_filter").write_text("3")
    running.spin(job.PAUSE)
    gdb("-p", running.pid, "-ex", f"tbreak *{address}", "-ex", "continue", "-ex", f"gcore {core}")
    running.run(1)


def stack_in(core):
    read = r"sharedlibrary python\.so\|libpython\|libc\.so\|map_files"
    return gdb(sys.executable, core, "-ex", read, "-ex", "backtrace")


def assert_is_whole(stack):
    assert OUTSIDE in stack and "Py_RunMain" in stack, stack


def test_core_dumps_from_during_and_after_a_capture(trace, tmp_path):
    during, after = tmp_path / "during.core", tmp_path / "after.core"
    with job.start() as running:
        running.load("slots.one_long_op")
        function = slot(running.pid, *DIGAMMA).value
        with systrace.attach(running.pid, trace):
            wait_for_stub(running, *DIGAMMA)
            dump_at(running, function, during)
        assert_is_whole(stack_in(during))
        dump_at(running, function, after)
    assert_is_whole(stack_in(after))
    # The sidecar's unwind table has gone with the job, so only the frames inside the stub are sure.
    assert re.search(rf"^#0 +0x0*{function:x} .*libtorch_cpu", stack_in(during), re.MULTILINE)
    for core in (during, after):
        core.unlink()
