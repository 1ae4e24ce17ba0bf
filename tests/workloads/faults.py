"""A GPU-bound job, and the same job with one fault planted in it.

It never syncs, so with kernels that are long enough, all of the device's idle time is the fault's.
"""

import contextlib
import gc
import itertools
import os
import subprocess
import sys
import tempfile
import threading
import time

import driver
import torch
from device import mlp, training_step


def train(fault=lambda: None):
    step = training_step(mlp(), torch.randn(8, 64, device="cuda"))
    while True:
        before = driver.count("kernels")
        step()
        fault()
        yield {"kernels": driver.count("kernels") - before}


def drain():
    torch.cuda.synchronize()


def count_to(number):
    return sum(range(number))


class SlowRows(torch.utils.data.IterableDataset):
    def __iter__(self):
        for _ in itertools.count():
            time.sleep(0.04)
            yield torch.zeros(4)


def slow_dataloader():
    batches = iter(torch.utils.data.DataLoader(SlowRows(), num_workers=1))
    return train(lambda: next(batches))


def item():
    value = torch.ones((), device="cuda")

    def log_metrics():
        for _ in range(900):
            value.neg().item()

    return train(log_metrics)


def tiny_kernels():
    value = torch.ones(8, device="cuda")
    return train(lambda: [value.neg_() for _ in range(6000)])


def pure_python():
    return train(lambda: count_to(2_000_000))


def collections():
    return train(gc.collect)


def short_collections():
    """For a test that needs hundreds of steps. PyTorch's own objects would take 0.1 s each time."""
    gc.freeze()
    ballast = [[] for _ in range(400_000)]
    try:
        yield from collections()
    finally:
        ballast.clear()
        gc.unfreeze()


def gil_hog():
    done = threading.Event()

    def hog():
        while not done.is_set():
            count_to(1000)

    threading.Thread(target=hog, daemon=True).start()
    try:
        # The hog is at times slow to take the GIL, and the host then gets ahead.
        yield from train(drain)
    finally:
        done.set()


def pin(cores):
    for tid in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(tid), cores)


def cpu_hog():
    cores = os.sched_getaffinity(0)
    pin({min(cores)})
    spin = f"import os\nos.nice(-15)\nwhile os.getppid() == {os.getpid()}: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as hog:
        try:
            yield from train()
        finally:
            hog.kill()
            pin(cores)


def checkpoint():
    state = {"weights": torch.ones(8 << 20)}

    def save():
        with tempfile.NamedTemporaryFile() as file:
            torch.save(state, file.name)
            os.fsync(file.fileno())

    return train(save)


def on_the_cpu():
    """No device. Reports how long each of its parts took."""
    matrix = torch.randn(384, 384)
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight])
    parts = {
        "host_ops": lambda: [torch.mm(matrix, matrix) for _ in range(20)],
        "python": lambda: count_to(1_000_000),
        "gc": gc.collect,
        "unknown": lambda: time.sleep(0.02),
    }
    while True:
        took = {}
        for cause, part in parts.items():
            clock = time.monotonic_ns if cause == "unknown" else time.thread_time_ns
            start_ns = clock()
            part()
            took[cause] = clock() - start_ns
        weight.sum().backward()
        optimizer.step()
        yield {"took": took}
