"""Runs one function for each line of input, and answers with a line."""

import os
import sys
import threading

import torch
from torch.profiler import profile, record_function
from torch.utils.checkpoint import checkpoint

torch.set_num_threads(1)
layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
convolution = torch.nn.Conv2d(1, 2, 3)
optimizer = torch.optim.AdamW(layer.parameters(), foreach=True)
held = []


def step():
    with record_function("step"):
        optimizer.zero_grad()
        convolution.zero_grad()
        x = torch.ones(2, 3, 8, requires_grad=True)
        y = checkpoint(layer, x, use_reentrant=True)
        z = convolution(torch.cat([y, y]).unsqueeze(1))
        loss = z.view(1, 2, 2, 2, 1, 2, 3).to(torch.bfloat16)[0, torch.tensor([0])].sum()
        loss.backward()
        optimizer.step()
        loss.item()


def profiled():
    with profile(record_shapes=True) as profiler:
        step()
    events = profiler.profiler.kineto_results.events()
    rows, ends = [], []
    for event in sorted(events, key=lambda event: event.correlation_id()):
        if event.correlation_id() == 0 or not (rows or event.name() == "step"):
            continue
        ends = [end for end in ends if end > event.start_ns()]
        shapes, dtypes = event.shapes(), event.dtypes()
        if event.name() == "CheckpointFunction":
            # PyTorch passes a Python function's other arguments only to its own profiler.
            tensors = [index for index, dtype in enumerate(dtypes) if dtype == "float"]
            shapes, dtypes = [shapes[i] for i in tensors], [dtypes[i] for i in tensors]
        rows.append(f"{len(ends)} {event.name()} {shapes} {dtypes}")
        ends.append(event.start_ns() + event.duration_ns())
    return ";".join(rows).replace("'", '"')


def throw():
    try:
        torch.mm(torch.ones(2, 3), torch.ones(2, 3))
    except RuntimeError:
        pass


def fork():
    pid = os.fork()
    if pid == 0:
        torch.ones(3).cos()
        os._exit(0)
    return os.waitpid(pid, 0)[1]


def threads():
    def work():
        x = torch.ones(2)
        for _ in range(500):
            x.sin()

    workers = [threading.Thread(target=work) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def requests():
    x = torch.ones(2)
    for _ in range(20_000):
        worker = threading.Thread(target=x.sin_)
        worker.start()
        worker.join()


def keep_working():
    def work():
        while not held:
            threads()

    threading.Thread(target=work).start()


def hold():
    held.append(record_function("held").__enter__())


def release():
    held.pop().__exit__(None, None, None)


def flood():
    for _ in range(40_000):
        with record_function("x" * 1000):
            pass


def ranges():
    torch.cuda.nvtx.range_push("outer")
    with torch.cuda.nvtx.range("inner"):
        torch.ones(1)
    torch.cuda.nvtx.range_pop()


def allocate():
    return torch.empty(1234).data_ptr()


def allocate_on_device():
    return torch.ones(1024, device="cuda").data_ptr()


def preload():
    return os.popen('echo "[$LD_PRELOAD]"').read().strip()


def replace():
    os.execv(sys.executable, [sys.executable, *sys.argv])


step()
print("ready", flush=True)
for line in sys.stdin:
    print(globals()[line.strip()](), flush=True)
held.append(None)
