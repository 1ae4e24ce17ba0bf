"""The training steps that are timed. Each function builds a model and returns its step."""

from collections.abc import Callable

import torch
from torch import nn


def transformer(device: str) -> Callable[[], float]:
    """So small that dispatch is all of its time, which is the worst case for a tracer."""
    vocabulary, width = 1000, 128
    model = nn.Sequential(
        nn.Embedding(vocabulary, width),
        *(nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(2)),
        nn.Linear(width, vocabulary),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    inputs = torch.randint(vocabulary, (8, 32))
    targets = torch.randint(vocabulary, (inputs.numel(),))

    def step() -> float:
        logits = model(inputs.to(device))
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
