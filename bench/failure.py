"""How a benchmark ends when a measurement fails."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from jobs.failure import Failure


@contextmanager
def exit_on_failure() -> Iterator[None]:
    """Ends a benchmark with status 1 and the failure's message, in place of a traceback."""
    try:
        yield
    except Failure as failure:
        print(f"{failure.stderr}\nbench: error: {failure}".lstrip(), file=sys.stderr)
        sys.exit(1)
