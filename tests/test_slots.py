"""Switching linkage slots harms neither the job nor another tool, and misses no call."""

import contextlib
import importlib.util
import os
import signal
from pathlib import Path

import pytest
from harness import job, systrace
from harness.programs import SHARED, compile_c
from harness.tiers import BINDINGS, CPU, GATE, operator, slot, tiers, wait_for_stub, wait_for_stubs
from harness.trace import during

from jobs.process import wait_until
from soak import residue
from soak.linkage import Linkage

LIBRARIES = Path(importlib.util.find_spec("torch").origin).parent / "lib"
MM = BINDINGS, operator("mm")
CAN_CAST = operator("can_cast")


def write(pid, address, value):
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        os.pwrite(memory.fileno(), value.to_bytes(8, "little"), address)


def assert_restored(pid, before):
    after = Linkage(pid)
    assert after.switched() == []
    assert after.changed_since(before) == []
    assert after.protections() == before.protections()


def assert_has_each_mm(trace, log):
    """`log` is from `loops.no_steps`."""
    rows = trace.rows(f"SELECT name, status, parent_id FROM ops WHERE {during(log)}")
    assert rows == [("aten::mm", "ok", None)] * len(log)
    assert trace.losses() == []


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda it: it.name)
@pytest.mark.parametrize("options", [(), ("--level", "full", "--memory")], ids=["stubs", "memory"])
def test_slots_and_protections_are_restored(traced_job, trace, options, ending):
    traced_job.load("eager.mlp")
    before = Linkage(traced_job.pid)
    with systrace.start(traced_job.pid, trace, *options) as capture:
        capture.wait_until_recording()
        if not options:
            wait_for_stubs(traced_job)
        assert Linkage(traced_job.pid).changed_since(before)
        traced_job.spin()
        os.kill(capture.pid, ending)
        assert capture.wait() == (0 if ending == signal.SIGINT else -ending)
    if ending == signal.SIGKILL:
        wait_until(lambda: not residue.has_sidecar(traced_job.pid), "the sidecar has left")
    traced_job.run(1)
    assert_restored(traced_job.pid, before)
    assert not traced_job.call("slots.has_callbacks")


def test_a_job_with_lazy_binding_is_recorded_from_its_first_call(trace):
    addmm, backward = (CPU, operator("addmm")), (BINDINGS, "_ZN5torch8autograd6Engine7executeE")
    with job.start() as running:
        # Python binds its extensions at once unless it is told otherwise.
        running.call("sys.setdlopenflags", os.RTLD_LAZY)
        running.call("torch.get_num_threads")
        before = Linkage(running.pid)
        assert slot(running.pid, *addmm).is_lazy and slot(running.pid, *backward).is_lazy
        with systrace.attach(running.pid, trace):
            running.load("eager.mlp")
            wait_for_stub(running, *addmm)
            running.run(3)
        log = running.history()
        after = Linkage(running.pid)
        assert after.switched() == after.changed_since(before) == []
        running.load("eager.mlp")
        assert running.run(len(log) - 3)[-1]["loss"] == log[-1]["loss"]
    assert tiers(trace) == ["stubs"]
    assert trace.op_counts(log)["aten::addmm"] == 2 * len(log)
    assert trace.count("ops WHERE name = 'backward'") == len(log)
    assert trace.count("steps") == len(log) - 1


def test_a_slot_that_the_loader_resolves_after_it_was_switched(cpu_job, trace):
    cpu_job.load("loops.no_steps")
    before, real = Linkage(cpu_job.pid), slot(cpu_job.pid, *MM)
    with systrace.attach(cpu_job.pid, trace):
        log = wait_for_stub(cpu_job, *MM)
        write(cpu_job.pid, real.address, real.value)
        log += cpu_job.run(5)
    assert_has_each_mm(trace, log)
    assert_restored(cpu_job.pid, before)


@pytest.fixture(scope="module")
def callers(tmp_path_factory):
    """Two builds of an extension: with read-only `GLOB_DAT` slots, and with lazy ones."""
    folder = tmp_path_factory.mktemp("callers")
    builds = {"sealed.so": ["-fno-plt", "-Wl,-z,relro,-z,now"], "lazy.so": ["-Wl,-z,lazy"]}
    return [
        str(compile_c("programs/caller.c", folder / name, *SHARED, *flags, LIBRARIES / CPU))
        for name, flags in builds.items()
    ]


def call_until_through_a_stub(running, caller):
    """Returns how many calls that took, with ten more."""
    calls = []

    def has_stub():
        calls.append(running.call("native.call", caller, "run", 2))
        return slot(running.pid, Path(caller).name, CAN_CAST).is_switched

    wait_until(has_stub, f"{caller} has a stub")
    calls.append(running.call("native.call", caller, "run", 10))
    assert calls == [2] * (len(calls) - 1) + [10]
    return sum(calls)


def test_a_library_whose_slots_are_read_only(cpu_job, callers, trace):
    sealed = callers[0]
    cpu_job.load("loops.no_steps")
    cpu_job.call("native.load", sealed)
    before = Linkage(cpu_job.pid)
    with systrace.attach(cpu_job.pid, trace, "--level", "full"):
        calls = call_until_through_a_stub(cpu_job, sealed)
    assert trace.count("ops WHERE name = 'aten::can_cast'") == calls
    assert_restored(cpu_job.pid, before)
    assert cpu_job.call("native.call", sealed, "run", 2) == 2
    cpu_job.call("native.unload", sealed)


def test_libraries_that_come_and_go_during_the_capture(cpu_job, callers, trace):
    cpu_job.load("loops.no_steps")
    before, calls = Linkage(cpu_job.pid), 0
    with systrace.attach(cpu_job.pid, trace, "--level", "full"):
        # Each is likely to get the addresses of the last, with its slot elsewhere.
        for caller in callers * 2:
            cpu_job.call("native.load", caller)
            calls += call_until_through_a_stub(cpu_job, caller)
            cpu_job.call("native.unload", caller)
            assert caller not in cpu_job.mapped_code()
        assert cpu_job.call("native.churn", callers, 100) == 200
    assert tiers(trace) == ["stubs"]
    assert trace.count("ops WHERE name = 'aten::can_cast'") == calls + 200
    assert_restored(cpu_job.pid, before)


class Rival:
    """Another tool, which hooks one slot of a job that runs `loops.no_steps`."""

    def __init__(self, running, library):
        self._job, self._library, self._real = running, library, Linkage(running.pid)
        self._undo = None

    def hook(self, *place):
        [self._undo] = self._real.slots(*place)
        self._place = place
        self._hook = self._job.call("native.call", self._library, "install", self._undo.address)

    def assert_works(self):
        assert slot(self._job.pid, *self._place).value == self._hook
        calls = self._job.call("native.call", self._library, "count")
        self._job.run(1)
        assert self._job.call("native.call", self._library, "count") > calls

    def assert_is_all_that_is_left(self):
        self.assert_works()
        changed = Linkage(self._job.pid).changed_since(self._real)
        assert [it.address for it in changed] == [self._undo.address]

    def leave(self):
        if self._undo:
            write(self._job.pid, self._undo.address, self._undo.value)


@pytest.fixture(scope="module")
def rival_library(cpu_job, tmp_path_factory):
    path = str(compile_c("programs/rival.c", tmp_path_factory.mktemp("rival") / "hook.so", *SHARED))
    cpu_job.call("native.load", path)
    return path


@pytest.fixture
def rival(cpu_job, rival_library):
    cpu_job.load("loops.no_steps")
    tool = Rival(cpu_job, rival_library)
    yield tool
    tool.leave()


@pytest.mark.parametrize("when", ["before", "during"])
def test_another_tools_hook_on_an_operator(cpu_job, rival, trace, when):
    if when == "before":
        rival.hook(*MM)
    with systrace.attach(cpu_job.pid, trace):
        if when == "before":
            # A sign that the sidecar has been through the operator's slots.
            first = wait_for_stub(cpu_job, CPU, operator("mm"))
        else:
            first = wait_for_stub(cpu_job, *MM)
            rival.hook(*MM)
        rival.assert_works()
        later = cpu_job.run(5)
    assert tiers(trace) == ["stubs"]
    assert_has_each_mm(trace, first)
    assert_has_each_mm(trace, later)
    rival.assert_is_all_that_is_left()


def test_another_tools_hook_on_a_gate_leaves_the_job_to_uprobes(cpu_job, rival, trace):
    rival.hook(CPU, GATE)
    with systrace.attach(cpu_job.pid, trace):
        log = cpu_job.run(5)
        rival.assert_works()
    assert tiers(trace) == ["uprobes"]
    assert_has_each_mm(trace, log)
    rival.assert_is_all_that_is_left()


def test_a_hook_that_comes_to_a_gate_in_mid_capture_changes_the_tier(cpu_job, rival, trace):
    with systrace.attach(cpu_job.pid, trace):
        first = wait_for_stub(cpu_job, *MM)
        rival.hook(CPU, GATE)
        wait_until(lambda: "uprobes" in tiers(trace), "uprobes have taken over")
        later = cpu_job.run(5)
        rival.assert_works()
    assert tiers(trace) == ["stubs", "uprobes"]
    assert_has_each_mm(trace, first)
    assert_has_each_mm(trace, later)
    rival.assert_is_all_that_is_left()


@pytest.mark.parametrize("option", ["--shapes", "--level=full"])
def test_with_a_gate_hooked_the_observer_is_a_global_callback(cpu_job, rival, trace, option):
    rival.hook(CPU, GATE)
    with systrace.attach(cpu_job.pid, trace, option):
        log = cpu_job.run(5)
        assert cpu_job.call("driver.has_observer")
        rival.assert_works()
    assert not cpu_job.call("driver.has_observer")
    assert tiers(trace) == ["observer"]
    shapes = "[[16, 16], [16, 16]]" if option == "--shapes" else "[]"
    assert {it[:2]: n for it, n in trace.inputs(log).items()}["aten::mm", shapes] == 5
    rival.assert_is_all_that_is_left()


@contextlib.contextmanager
def forked(running):
    child = running.call("slots.fork")
    try:
        yield child
    finally:
        assert running.call("slots.end_child", child) == 0


@pytest.mark.parametrize("tier", ["stubs", "uprobes", "observer", "global callback"])
def test_a_forked_child_keeps_nothing_of_the_capture(cpu_job, rival, trace, tier):
    options = {"stubs": [], "uprobes": ["--ops", "ebpf"]}.get(tier, ["--shapes"])
    if tier == "global callback":
        rival.hook(CPU, GATE)
    before = Linkage(cpu_job.pid)
    with systrace.attach(cpu_job.pid, trace, *options):
        if tier == "stubs":
            wait_for_stub(cpu_job, *MM)
        if tier == "uprobes":
            assert residue.probed_pages(cpu_job.pid)
        with forked(cpu_job) as child:
            assert_restored(child, before)
            if tier == "global callback":
                assert cpu_job.call("slots.has_callbacks")
                wait_until(
                    lambda: not cpu_job.call("slots.ask_child", child)["has_callbacks"],
                    "the child has dropped the callback",
                )
            answer = cpu_job.call("slots.ask_child", child)
            assert answer == {"is_right": True, "has_callbacks": False}
            wait_until(lambda: not residue.probed_pages(child), "the child has no breakpoints")
            assert cpu_job.call("slots.ask_child", child)["is_right"]
        log = cpu_job.run(5)
    assert_has_each_mm(trace, log)
    assert trace.count("ops WHERE name = 'aten::cumsum'") == 0


def test_operators_with_many_stack_arguments_give_the_same_bits(cpu_job, trace):
    [expected] = {it["digest"] for it in cpu_job.load("slots.many_arguments")}
    with systrace.attach(cpu_job.pid, trace):
        for overload in ("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward", "convolution_backward"):
            wait_for_stub(cpu_job, CPU, operator(overload))
        log = cpu_job.run(3)
    assert {it["digest"] for it in cpu_job.history()} == {expected}
    assert trace.op_counts(log)["aten::mkldnn_rnn_layer_backward"] == 3


DIGAMMA, INSIDE, OUTSIDE = (BINDINGS, operator("digamma")), "digamma::call", "THPVariable_digamma"


def test_our_native_stacks_pass_through_a_stub(cpu_job, trace):
    cpu_job.load("slots.one_long_op")
    with systrace.attach(cpu_job.pid, trace, "--stacks"):
        wait_for_stub(cpu_job, *DIGAMMA)
        [first] = cpu_job.run(1)
        cpu_job.spin()
        inside = f"samples WHERE native_stack LIKE '%{INSIDE}%' AND time_ns > {first['end_ns']}"
        wait_until(lambda: trace.count(inside) >= 10, "there are samples enough")
        cpu_job.run(1)
    stacks = trace.column(f"SELECT DISTINCT native_stack FROM {inside}")
    assert [it for it in stacks if OUTSIDE not in it] == []


def test_without_a_sound_cycle_counter_the_times_are_still_right(cpu_job, trace, tmp_path):
    source = "/sys/devices/system/clocksource/clocksource0/current_clocksource"
    (other := tmp_path / "clocksource").write_text("hpet\n")
    wrapper = ["unshare", "--mount", "sh", "-c", f'mount --bind "$0" {source} && exec "$@"', other]
    command = [systrace.binary(), "--pid", cpu_job.pid, "--baseline", 0, "-o", trace.path]
    cpu_job.load("loops.no_steps")
    with systrace.Capture([*wrapper, *command], os.environ) as capture:
        capture.wait_until_recording()
        log = wait_for_stub(cpu_job, *MM) + cpu_job.run(5)
        capture.press_ctrl_c()
        capture.finish()
    assert_has_each_mm(trace, log)
