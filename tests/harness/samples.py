"""Other profilers' files: the project's own, and those in the folder SYSTRACE_TEST_TRACES.

That folder holds `real/`, with an `expected.json`, and `native/`. Tests skip without it.
"""

import json
import os
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[1] / "fixtures"
TRACES = os.environ.get("SYSTRACE_TEST_TRACES")
REASON = "set SYSTRACE_TEST_TRACES to a folder that holds real/ and native/"


def folder(kind):
    if not TRACES:
        pytest.skip(REASON)
    return Path(TRACES) / kind


def real(name):
    return folder("real") / name


def expected(kind):
    """What is known of each file of such a folder, by its name."""
    return json.loads((folder(kind) / "expected.json").read_text())
