"""A job that a test steers. Each command names a method of `Commands`.

A workload is a generator in this folder that yields a dict after each iteration. Nothing here
knows of systrace, and torch is not imported until a workload needs it.
"""

import importlib
import re
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
from jobs.commands import announce, answer, is_waiting, receive  # noqa: E402


class Commands:
    def __init__(self):
        self.workload = None
        self.log = []

    def load(self, name):
        """Starts the workload `module.generator` afresh and warms it up."""
        module, generator = name.split(".")
        self.workload = getattr(importlib.import_module(module), generator)()
        self.log = []
        return self.run(3)

    def run(self, count):
        """Runs `count` iterations, and returns their entries in the log."""
        for _ in range(count):
            start_ns = time.time_ns()
            entry = next(self.workload)
            self.log.append({"start_ns": start_ns, "end_ns": time.time_ns(), **entry})
        return self.log[-count:]

    def spin(self, pause):
        """Answers at once, then iterates until the next command arrives."""
        answer(None)
        while not is_waiting(pause):
            self.run(1)
        return NO_ANSWER

    def history(self):
        return self.log

    def mapped_code(self):
        with open("/proc/self/maps") as maps:
            return re.findall(r"^\S+ ..x. [^/\n]*(/.*)", maps.read(), re.MULTILINE)

    def start_profiler(self, options):
        import torch

        self.profiler = torch.profiler.profile(**options)
        self.profiler.start()

    def stop_profiler(self, path):
        self.profiler.stop()
        self.profiler.export_chrome_trace(path)

    def call(self, name, arguments):
        module, function = name.rsplit(".", 1)
        return getattr(importlib.import_module(module), function)(*arguments)

    def exit(self, status):
        sys.exit(status)


NO_ANSWER = object()


def main():
    commands = Commands()
    announce()
    while command := receive():
        name, *arguments = command
        result = getattr(commands, name)(*arguments)
        if result is not NO_ANSWER:
            answer(result)


if __name__ == "__main__":
    main()
