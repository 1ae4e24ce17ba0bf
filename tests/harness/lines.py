"""Finds the lines of a workload that a test expects to be named."""

from pathlib import Path

WORKLOADS = Path(__file__).parents[1] / "workloads"


def line_of(file, text):
    lines = (WORKLOADS / file).read_text().splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if text in line]
    return f"{WORKLOADS / file}:{number}"


def trouble(verb):
    return line_of("troubles.py", f"# {verb}")
