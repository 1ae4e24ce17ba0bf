"""A DDP job on gloo, for torchrun. Its faults are set by a JSON file, which it reads each step.

{"rank": R, "delay": SECONDS} holds that rank up, and {"exit": PID} ends that process.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


def die_with(parent):
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def main(faults):
    threading.Thread(target=die_with, args=[os.getppid()], daemon=True).start()
    # gloo would take the addresses of an earlier attempt from the launcher's store.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    model = nn.parallel.DistributedDataParallel(nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(10**9):
        fault = json.loads(faults.read_text())
        if fault.get("exit") == os.getpid():
            os._exit(1)
        if fault.get("rank") == rank:
            with torch.profiler.record_function("planted"):
                time.sleep(fault["delay"])
        optimizer.zero_grad()
        model(torch.randn(8, 64)).sum().backward()
        optimizer.step()
        time.sleep(0.01)
        if step == 2:
            os.write(1, f"training: {rank} {os.getpid()}\n".encode())


main(Path(sys.argv[1]))
