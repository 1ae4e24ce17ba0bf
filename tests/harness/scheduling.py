"""Which tests run on which PyTorch release, and which share a worker of pytest-xdist.

SYSTRACE_TEST_PYTHONS    the jobs' interpreters, colon-separated (default: pytest's)
SYSTRACE_TEST_ALL_TORCH  if unset, the others run only the tests that are marked `each_torch`
"""

import os
import sys
from pathlib import Path

import pytest

PYTHONS = os.environ.get("SYSTRACE_TEST_PYTHONS", sys.executable).split(":")


def release(python):
    return Path(python).parents[1].name


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def is_wanted(item):
    """With arguments, the mark chooses only the variants that have one of them as a parameter."""
    if parameters(item).get("python", sys.executable) == sys.executable:
        return True
    mark = item.get_closest_marker("each_torch")
    is_chosen = mark and (not mark.args or any(it in mark.args for it in parameters(item).values()))
    return is_chosen or "SYSTRACE_TEST_ALL_TORCH" in os.environ


def group(item):
    """Tests that share a job or a capture stay together, so that it is made once."""
    if {"traced_job", "reference_job"} & set(item.fixturenames):
        return release(parameters(item)["python"])
    return item.path.stem


# Before pytest-xdist reads the groups.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[it for it in items if not is_wanted(it)])
    items[:] = filter(is_wanted, items)
    for item in items:
        if not item.get_closest_marker("independent"):
            item.add_marker(pytest.mark.xdist_group(group(item)))
