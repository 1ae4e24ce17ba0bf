"""Which tier serves a capture, as its trace and the job's linkage slots show it."""

from jobs.process import wait_until
from soak.linkage import Linkage

CPU, BINDINGS = "libtorch_cpu.so", "libtorch_python.so"
GATE = "_ZN2at27getStepCallbacksUnlessEmptyE"


def operator(overload):
    """The start of the mangled name of `at::_ops::<overload>::call`."""
    return f"_ZN2at4_ops{len(overload)}{overload}4callE"


def slot(pid, library, symbol):
    [found] = Linkage(pid).slots(library, symbol)
    return found


def tiers(trace):
    """Of the intervals in which operators were recorded, in order."""
    live = "sources WHERE source = 'ops' AND start_ns IS NOT NULL"
    return trace.column(f"SELECT tier FROM {live} ORDER BY start_ns")


def wait_for_stub(running, library, symbol):
    """Returns the log of the iterations that it took."""
    log = []

    def has_stub():
        log.extend(running.run(1))
        return slot(running.pid, library, symbol).is_switched

    wait_until(has_stub, f"{symbol} has a stub in {library}")
    return log


def wait_for_stubs(running):
    """Runs the workload until it has stubs on operators, and gains no more."""
    counts = [0]

    def has_settled():
        running.run(1)
        counts.append(sum("4_ops" in it.symbol for it in Linkage(running.pid).switched()))
        return counts[-1] == counts[-2] > 0

    wait_until(has_settled, "the workload's operators have stubs")
