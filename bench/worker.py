"""The job's own process: `python -m bench.worker MODEL DEVICE`.

The command `train` starts a run, and `stop` ends it and fetches the times. During a run it trains
either freely or for as many steps as each `turn` asks.
Otherwise it sleeps, so that other jobs have the machine, and it exits when its input closes.

MODEL builds either a step or a `Loop`. As a loop cannot be called for one step, the worker is a
generator that yields whenever it wants a step to be run.
"""

import ctypes
import gc
import os
import pkgutil
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any, Protocol, runtime_checkable

import torch
from torch._C._profiler import _ExperimentalConfig
from torch.profiler import ProfilerActivity, profile

from bench import plain_cupti
from jobs import commands

# However busy the machine is, a stretch of training holds whole steps.
LEAST_STEPS = 4
# Warming up ends with whichever comes first.
WARM_UP_STEPS, WARM_UP_CPU_SECONDS = 30, 2


Training = Generator[None, None, dict[str, Any]]


@runtime_checkable
class Loop(Protocol):
    def run(self, steps: Iterator[None]) -> None:
        """Takes a step for each item."""


class Worker:
    def __init__(self, device: str) -> None:
        self.device = device
        # Linux's CPU clock of each thread that is here before any tool adds its own.
        self.clocks = [~int(tid) << 3 | 6 for tid in os.listdir("/proc/self/task")]

    def serve(self) -> Iterator[None]:
        name = torch.cuda.get_device_name() if self.device == "cuda" else "CPU"
        commands.answer({"device": name, "torch": torch.__version__, "cuda": torch.version.cuda})
        while command := commands.receive():
            _, request = command
            if request["profiler"] is not None:
                run = yield from self.train_profiled(request)
                yield from self.free_profile()
            elif request["cupti"]:
                with plain_cupti.recording() as counts:
                    run = yield from self.train(request["freely"])
                run.update(counts)
            else:
                run = yield from self.train(request["freely"])
            commands.answer(run)

    def train(self, freely: bool) -> Training:
        commands.answer(None)
        steps: list[tuple[int, int]] = []
        cpu_ns: list[int] = []
        while freely and (len(steps) < LEAST_STEPS or not commands.is_waiting()):
            before = self.cpu_ns()
            steps.append((yield from self.timed_step()))
            cpu_ns.append(self.cpu_ns() - before)
        while (command := commands.receive()) != ["stop"]:
            _, count = command
            for _ in range(count):
                steps.append((yield from self.timed_step()))
            commands.answer(steps[-count:])
        return {"steps": steps, "cpu_ns": cpu_ns}

    def cpu_ns(self) -> int:
        total = 0
        for clock in self.clocks:
            # A library's thread may have ended.
            with suppress(OSError):
                total += time.clock_gettime_ns(clock)
        return total

    def timed_step(self) -> Generator[None, None, tuple[int, int]]:
        """The step's start, on the trace's clock, and its duration."""
        start, counter = time.time_ns(), time.perf_counter_ns()
        yield
        return start, time.perf_counter_ns() - counter

    def train_profiled(self, request: dict[str, Any]) -> Training:
        activities = [ProfilerActivity.CPU]
        if self.device == "cuda":
            activities.append(ProfilerActivity.CUDA)
        options = request["profiler"]
        # Otherwise it sees only the thread that started it, and autograd's.
        if options.pop("all_threads", False):
            options["experimental_config"] = _ExperimentalConfig(profile_all_threads=True)
        with profile(activities=activities, **options) as profiler:
            run = yield from self.train(request["freely"])
        if request["export"]:
            profiler.export_chrome_trace(request["export"])
        return {**run, **count_events(profiler)}

    def free_profile(self) -> Iterator[None]:
        """A profile lies in a reference cycle, and would be freed inside some later timed step."""
        gc.collect()
        # glibc puts off merging small freed blocks, too.
        ctypes.CDLL(None).malloc_trim(0)
        yield


def count_events(profiler: Any) -> dict[str, int]:
    """Reads the raw events, as `profiler.events()` takes many times longer than the run."""
    threads, kernels = set(), 0
    for event in profiler.profiler.kineto_results.events():
        if event.device_type().name != "CUDA":
            if event.name().startswith("aten::"):
                threads.add(event.start_thread_id())
        # The device also shows copies and annotations, which PyTorch 2.4 tells apart only by name.
        elif not event.name().startswith(("Memcpy", "Memset", "Optimizer.")):
            kernels += 1
    return {"threads": len(threads), "kernels": kernels}


def warm_up_and_serve(device: str) -> Iterator[None]:
    # The first step also loads code and makes the optimizer's state.
    yield
    enough = time.process_time() + WARM_UP_CPU_SECONDS
    for _ in range(WARM_UP_STEPS):
        yield
        if time.process_time() > enough:
            break
    # A full collection over PyTorch's own objects would spoil whichever window it fell in.
    gc.freeze()
    yield from Worker(device).serve()


def main(model: str, device: str) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    # A line that a library leaves unfinished would hide the next answer.
    sys.stdout = sys.stderr
    commands.announce()
    built, steps = pkgutil.resolve_name(model)(device), warm_up_and_serve(device)
    if isinstance(built, Loop):
        built.run(steps)
    else:
        for _ in steps:
            built()


if __name__ == "__main__":
    main(*sys.argv[1:])
