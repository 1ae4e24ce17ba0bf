"""The job's own process: `python -m bench.worker MODEL DEVICE`.

It is driven by lines of JSON (see job.py). A request starts a run, and an empty one stops it and
fetches the times. During a run it trains either freely or for as many steps as it is asked.
Otherwise it sleeps, so that other jobs have the machine, and it exits when its input closes.
"""

import gc
import json
import os
import select
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from bench import models

WARM_UP_STEPS = 30


class Worker:
    def __init__(self, step: Callable[[], float], device: str) -> None:
        self.step = step
        self.device = device
        # Whatever a library prints must not be taken for a reply.
        self.replies = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        # Unbuffered, so that a line is never waiting where select cannot see it.
        self.requests = os.fdopen(0, "rb", buffering=0)

    def serve(self) -> None:
        name = torch.cuda.get_device_name() if self.device == "cuda" else "CPU"
        self.reply({"device": name, "torch": torch.__version__, "cuda": torch.version.cuda})
        while line := self.requests.readline():
            request = json.loads(line)
            if request["profiler"] is None:
                self.reply({"steps": self.train(request["freely"])})
            else:
                self.reply(self.train_profiled(request))

    def train(self, freely: bool) -> list[tuple[int, int]]:
        self.reply({})
        steps = []
        while freely and not select.select([self.requests], [], [], 0)[0]:
            steps.append(self.timed_step())
        while turn := json.loads(self.requests.readline()):
            steps += [self.timed_step() for _ in range(turn["steps"])]
            self.reply({"steps": steps[-turn["steps"] :]})
        return steps

    def timed_step(self) -> tuple[int, int]:
        """The step's start, on the trace's clock, and its duration."""
        start, counter = time.time_ns(), time.perf_counter_ns()
        self.step()
        return start, time.perf_counter_ns() - counter

    def train_profiled(self, request: dict[str, Any]) -> dict[str, Any]:
        activities = [ProfilerActivity.CPU]
        if self.device == "cuda":
            activities.append(ProfilerActivity.CUDA)
        with profile(activities=activities, **request["profiler"]) as profiler:
            steps = self.train(request["freely"])
        if request["export"]:
            profiler.export_chrome_trace(request["export"])
        return {"steps": steps, **count_events(profiler)}

    def reply(self, message: dict[str, Any]) -> None:
        print(json.dumps(message), file=self.replies, flush=True)


def count_events(profiler: Any) -> dict[str, int]:
    """Reads the raw events, as `profiler.events()` takes many times longer than the run."""
    ops = kernels = 0
    for event in profiler.profiler.kineto_results.events():
        if event.device_type().name != "CUDA":
            ops += event.name().startswith("aten::")
        # The device also shows copies and annotations, which PyTorch 2.4 tells apart only by name.
        elif not event.name().startswith(("Memcpy", "Memset", "Optimizer.")):
            kernels += 1
    return {"ops": ops, "kernels": kernels}


def main(model: str, device: str) -> None:
    torch.manual_seed(0)
    step = getattr(models, model)(device)
    for _ in range(WARM_UP_STEPS):
        step()
    # A full collection over PyTorch's own objects would spoil whichever window it fell in.
    gc.freeze()
    Worker(step, device).serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
