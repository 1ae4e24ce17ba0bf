"""Loops of every shape that step inference must get right.

Each iteration is one step. It reports `inside_ns`, the last moment that is sure to belong to it.
"""

import itertools
import time

import torch
from torch import nn


class Model(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
        self.inside_ns = None

    def loss(self):
        return self(torch.randn(8, 16)).square().mean()

    def mark(self, *_):
        self.inside_ns = time.time_ns()

    def optimizer(self, kind=torch.optim.SGD, parameters=None):
        optimizer = kind(parameters or self.parameters(), lr=0.01)
        # The hook runs inside the optimizer's range, after its work.
        optimizer.register_step_post_hook(self.mark)
        return optimizer


def train(model, optimizers, microbatches=1):
    while True:
        for optimizer in optimizers:
            optimizer.zero_grad()
        for _ in range(microbatches):
            model.loss().backward()
        for optimizer in optimizers:
            optimizer.step()
        yield {"inside_ns": model.inside_ns, "source": "optimizer", "microbatches": microbatches}


def accumulation():
    model = Model()
    return train(model, [model.optimizer()], microbatches=3)


def several_optimizers():
    model = Model()
    first = model.optimizer(torch.optim.Adam, model[0].parameters())
    return train(model, [first, model.optimizer(torch.optim.SGD, model[2].parameters())])


class DecayingSGD(torch.optim.SGD):
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.999)


def optimizer_subclass():
    model = Model()
    # PyTorch gives a class's `step` its range when it first makes an instance of that class.
    model.optimizer()
    return train(model, [model.optimizer(DecayingSGD)])


def scaler_overflows():
    """Overflows come alone and in pairs. The scaler then skips the optimizer."""
    model = Model()
    optimizer = model.optimizer()
    # The scale grows as often as it shrinks, or it would reach zero.
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    for overflows in itertools.cycle([False, False, True, False, True, True]):
        optimizer.zero_grad()
        scaler.scale(model.loss() * (float("inf") if overflows else 1.0)).backward()
        model.mark()
        scaler.step(optimizer)
        scaler.update()
        source = "scaler" if overflows else "optimizer"
        yield {"inside_ns": model.inside_ns, "source": source, "microbatches": 1}


def no_optimizer():
    model = Model()
    model[0].weight.register_hook(model.mark)
    while True:
        model.zero_grad()
        model.loss().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
        yield {"inside_ns": model.inside_ns, "source": "backward", "microbatches": 1}


def dataloader_inference():
    model = Model().requires_grad_(False)
    rows = torch.randn(8, 16)
    batches = iter(torch.utils.data.DataLoader(rows, batch_size=4, sampler=itertools.repeat(0)))
    batch = next(batches)
    while True:
        model(batch)
        model.mark()
        batch = next(batches)
        yield {"inside_ns": model.inside_ns, "source": "dataloader"}


def no_steps():
    matrix = torch.randn(16, 16)
    while True:
        torch.mm(matrix, matrix)
        yield {}


def serving():
    """Nothing here ends a step. Only the range, or the one `cumsum`, tells requests apart."""
    model = Model().requires_grad_(False)
    rows = torch.randn(8, 16)
    while True:
        with torch.profiler.record_function("request"):
            scores = rows.cumsum(0)
            model.mark()
            model(scores)
        yield {"inside_ns": model.inside_ns}


def flood(count):
    x = torch.zeros(1)
    for _ in range(count):
        x.sin_()


def in_one_range():
    """Nothing in it ever proves a step, and its range never ends."""
    model, data = torch.nn.Linear(8, 8), torch.ones(8)
    with torch.profiler.record_function("warm-up"):
        yield from [{}] * 3
    with torch.profiler.record_function("epoch"):
        model(data).sum().backward()
        while True:
            data.sin()
            yield {}


def long_steps():
    """Each step has 10,000 ops."""
    optimizer = torch.optim.SGD([weight := torch.ones(1, requires_grad=True)])
    while True:
        flood(10_000)
        weight.sum().backward()
        optimizer.step()
        yield {}
