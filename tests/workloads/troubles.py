"""A small model, and things that go wrong around it. Comments mark the lines to be blamed."""

import gc
import itertools
import os
import resource
import tempfile
import threading
import time

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

STALL_S = 0.4
# Set by a test, for the next step.
stalls = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, x):
        x = self.linear(x)  # projects
        return x.tanh()  # bends


class Net(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.shared = self.blocks[0].linear
        self.checkpoints = checkpoints

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return self.shared(x)


def train(device="cpu", after=lambda model, output: None, model=None, width=8):
    model = (model or Net()).to(device)
    optimizer, data = torch.optim.SGD(model.parameters()), torch.ones(width, 32, device=device)
    while True:
        output = model(data)  # calls
        output.sum().backward()
        after(model, output)
        optimizer.step()  # updates
        optimizer.zero_grad()
        yield {}


def on_gpu():
    return train("cuda")


def checkpointed():
    """Each iteration begins with the backward pass, so a capture meets the layers there first."""
    model = Net(checkpoints=True).cuda()
    optimizer, data = torch.optim.SGD(model.parameters()), torch.ones(8, 32, device="cuda")
    while True:
        loss = model(data).sum()
        yield {}
        loss.backward()
        optimizer.step()


def sleeping():
    model = Net()
    model.blocks[1].register_forward_hook(lambda *_: time.sleep(0.03))  # naps
    model.blocks[3].linear.register_full_backward_hook(lambda *_: time.sleep(0.01))
    return train(model=model)


class SlowFile:
    """Each write takes its time, as on a network's disk."""

    def write(self, data):
        time.sleep(STALL_S / 20)
        return len(data)

    def flush(self):
        pass


def stalling():
    """Steady, until `stall` names a cause."""
    gc.disable()
    garbage = [[] for _ in range(2_000_000)]
    model, lock = Net(), threading.Lock()
    compiled = torch.compile(lambda x: x.sin() + 1, backend="aot_eager", dynamic=False)
    compiled(torch.ones(1))
    sizes = itertools.count(2)
    with tempfile.TemporaryFile() as file:
        file.write(bytes(64 << 20))
        file.flush()

        def read():
            end = time.monotonic() + STALL_S
            while time.monotonic() < end:
                os.preadv(file.fileno(), [buffer], 0)  # reads

        def wait():
            lock.acquire()
            threading.Timer(STALL_S, lock.release).start()
            with lock:  # locks
                pass

        def recompile():
            for _ in range(6):
                compiled(torch.ones(next(sizes)))  # recompiles

        def evaluate():
            with torch.no_grad():
                for _ in range(1000):
                    model(torch.ones(8, 32))

        buffer = bytearray(64 << 20)
        causes = {
            "collection": lambda: [gc.collect() for _ in range(3)],  # collects
            "read": read,
            "lock": wait,
            "checkpoint": lambda: torch.save(model.state_dict(), SlowFile()),
            "recompilation": recompile,
            "evaluation": evaluate,
        }
        yield from train(model=model, after=lambda *_: stalls and causes[stalls.pop()]())
    del garbage


def stall(cause):
    stalls.append(cause)


def broken_graph(x):
    x = x.sin()
    print(end="")  # breaks
    return x @ x.T


def compiled():
    function, sizes = (
        torch.compile(broken_graph, dynamic=False, backend="eager"),
        itertools.count(2),
    )
    torch._dynamo.config.recompile_limit = 64
    return train(after=lambda *_: function(torch.ones(next(sizes), 4)))


class Blur(nn.Module):
    def __init__(self, sleeps):
        super().__init__()
        self.sleeps = sleeps

    def forward(self, x):
        time.sleep(0.02) if self.sleeps else sum(range(500_000))  # blurs
        return x


class Pictures(Dataset):
    def __init__(self, sleeps):
        self.transform = Blur(sleeps)

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return self.transform(torch.ones(32))


def loading(sleeps=False, **options):
    batches = iter(DataLoader(Pictures(sleeps), batch_size=2, **options))
    return train(after=lambda *_: next(batches))


def forked_workers():
    return loading(num_workers=1)


def sleeping_workers():
    return loading(sleeps=True, num_workers=1)


def spawned_workers():
    return loading(num_workers=1, multiprocessing_context="spawn")


def leaking(device="cpu"):
    kept, model = [], Net()

    def keep(module, inputs, output):
        kept.append(output.detach().repeat(1024, 1))  # keeps

    model.blocks[2].register_forward_hook(keep)
    return train(device, model=model)


def leaking_on_gpu():
    return leaking("cuda")


def greedy(device="cpu"):
    def overreach(module, inputs, output):
        if stalls:
            output.repeat(1 << 30, 1)  # overreaches

    model = Net()
    model.blocks[1].register_forward_hook(overreach)
    resource.setrlimit(resource.RLIMIT_AS, (256 << 30, 256 << 30) if device == "cpu" else (-1, -1))
    return train(device, model=model)


def greedy_on_gpu():
    return greedy("cuda")
