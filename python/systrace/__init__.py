"""See where a PyTorch, TensorFlow or JAX job spends its time.

    with systrace.record() as trace:
        train(steps=20)
    trace.report()

Everything here runs the `systrace` binary that comes with this package.
"""

from systrace._binary import Error, TraceWarning
from systrace._pages import Diff, Report
from systrace._record import record
from systrace._trace import Trace, open

__all__ = ["Diff", "Error", "Report", "Trace", "TraceWarning", "open", "record"]
