"""A job for the soak.

It trains the same short run over and over on the CPU, so that every run must end in the same
weights, and launches on the GPU as it goes, so that CUPTI takes part.
"""

import ctypes
import hashlib
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import NoReturn

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from jobs.commands import answer, is_waiting, receive


def train(workers: int) -> str:
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(64, 16), torch.randn(64, 4))
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
    optimizer = torch.optim.Adam(model.parameters())
    for inputs, targets in DataLoader(data, batch_size=8, num_workers=workers):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        launch()
    weights = [it.tolist() for it in model.parameters()]
    return hashlib.sha256(repr(weights).encode()).hexdigest()


def launch() -> None:
    torch.empty(128, device="cuda").neg_()


def serve_on_a_new_thread() -> None:
    thread = threading.Thread(target=launch)
    thread.start()
    thread.join()


def allocate() -> None:
    """ctypes lets go of the GIL, so these threads are often inside malloc and the loader."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.dlopen.restype = ctypes.c_void_p
    sizes = (1 << random.randrange(4, 22) for _ in range(50))
    for block in [libc.malloc(size) for size in sizes]:
        libc.free(ctypes.c_void_p(block))
    libc.dlclose(ctypes.c_void_p(libc.dlopen(b"libresolv.so.2", os.RTLD_NOW)))


def keep_doing(work: Callable[[], None], threads: int) -> None:
    """Until the main thread ends: PyTorch can abort an exit that meets a thread inside it."""

    def loop() -> None:
        while threading.main_thread().is_alive():
            work()
            time.sleep(0.002)

    for _ in range(threads):
        threading.Thread(target=loop).start()


def end(ending: str, status: int) -> NoReturn:
    if ending == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if ending == "exit":
        sys.exit(status)
    os._exit(status)


def live_and_die(seconds: float, ending: str) -> None:
    """Answers with a child's pid, then its results, and then how it ended."""
    if child := os.fork():
        return answer(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    results = Counter([train(0)])
    answer(os.getpid())
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        results[train(0)] += 1
    answer(results)
    end(ending, 0)


def main(kind: str) -> None:
    torch.set_num_threads(1)
    # What an optimizer imports takes seconds, which the children are spared.
    torch.optim.Adam([torch.zeros(1)])
    results: Counter[str] = Counter()
    workers = 2 if kind == "forking" else 0
    if kind == "busy":
        keep_doing(launch, 4)
    if kind == "churning":
        keep_doing(serve_on_a_new_thread, 2)
    if kind == "allocating":
        keep_doing(allocate, 2)
    while True:
        if kind not in ("idle", "exiting") and not is_waiting():
            results[train(workers)] += 1
            continue
        match receive():
            case ["results"]:
                results[train(workers)] += 1
                answer(results)
            case ["flood", count]:
                number = torch.zeros(1)
                for _ in range(count):
                    number.sin_()
                answer(None)
            case ["fork", seconds, ending]:
                live_and_die(seconds, ending)
            case ["end", ending, status]:
                end(ending, status)
            case _:
                os._exit(0)
