"""Records a number of steps into each of some traces, through the bundle's Python package."""

import os
import sys
from pathlib import Path

import launchers

HERE = Path(__file__).parent


def main() -> None:
    sys.path.append(str(HERE / "python"))
    os.environ["PATH"] = f"{HERE}{os.pathsep}{os.environ['PATH']}"
    import systrace

    step = launchers.plain("cuda")
    step()
    steps, *traces = sys.argv[1:]
    for trace in traces:
        with systrace.record(trace):
            # The first only marks where step 0 begins.
            for _ in range(1 + int(steps)):
                step()
    step()


if __name__ == "__main__":
    main()
