"""The processes of `sglang --dp 2 --tp 2`, with their titles and groups, around a tiny model.

The front ends run operators and are never asleep, as under load.
"""

import os
import sys
import time
from pathlib import Path

import torch


def set_title(title):
    """Overwrites the arguments, as setproctitle does."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        memory.seek(start)
        memory.write(title.encode().ljust(end - start, b"\0"))


def start(title, function, *arguments):
    if os.fork() == 0:
        set_title(title)
        function(*arguments)


def work():
    x = torch.ones(8, 8)
    while True:
        for _ in range(20):
            x @ x
        time.sleep(0.01)


def scheduler(replica, rank):
    store = f"file://{sys.argv[1]}/replica-{replica}"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    os.write(1, f"ready: {2 * replica + rank} {os.getpid()}\n".encode())
    work()


def controller():
    for replica, rank in [(1, 1), (1, 0), (0, 1), (0, 0)]:
        start(f"sglang::scheduler_DP{replica}_TP{rank}", scheduler, replica, rank)
    work()


start("sglang::data_parallel_controller", controller)
start("sglang::detokenizer", work)
set_title("python\0-m\0sglang.launch_server")
work()
