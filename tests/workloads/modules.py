"""A model whose every line has an op of its own."""

import torch
from torch import nn


class Inner(nn.Module):
    def forward(self, x):
        return x.sin()


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()
        self.weight = nn.Parameter(torch.ones(64))

    def forward(self, x):
        x = self.inner(x)
        x = x.erf()
        return x @ self.weight


def train():
    model, data = Outer().cuda(), torch.ones(64, device="cuda")
    optimizer = torch.optim.SGD(model.parameters())
    while True:
        model(data).backward()
        optimizer.step()
        yield {}
