"""Jobs in which C++ exceptions pass through operators."""

import contextlib

import torch
from torch import nn
from torch.profiler import record_function
from torch.utils.checkpoint import checkpoint


def train(forward):
    torch.manual_seed(0)
    blocks = nn.ModuleList(
        nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 16))
        for _ in range(2)
    )
    optimizer = torch.optim.SGD(blocks.parameters(), lr=0.01, momentum=0.9)
    while True:
        optimizer.zero_grad()
        hidden = torch.randn(8, 16, requires_grad=True)
        for block in blocks:
            with record_function("block"):
                hidden = forward(block, hidden)
        loss = hidden.square().mean()
        loss.backward()
        optimizer.step()
        yield {"loss": loss.item()}


def caught_error():
    def forward(block, hidden):
        # One error in a plain op, one in a boxed op, and one under a composite and an annotation.
        with contextlib.suppress(RuntimeError):
            torch.dot(hidden, hidden)
        with contextlib.suppress(RuntimeError):
            torch.ops.aten.mv(hidden, hidden)
        with contextlib.suppress(RuntimeError), record_function("wrong shape"):
            block(hidden.t())
        return block(hidden)

    return train(forward)


def reentrant_checkpoint():
    return train(lambda block, hidden: checkpoint(block, hidden, use_reentrant=True))


def checkpoint_with_early_stop():
    """The recomputation ends with an exception, thrown from inside the last op that it needs."""
    return train(lambda block, hidden: checkpoint(block, hidden, use_reentrant=False))
