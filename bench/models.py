"""The training steps that are timed. Each function builds a model and returns its step."""

from collections.abc import Callable

import torch
from torch import nn


def transformer(
    device: str, width: int = 128, vocabulary: int = 1000, tokens: tuple[int, int] = (8, 32)
) -> Callable[[], float]:
    """So small that dispatch is all of its time, which is the worst case for a tracer."""
    model = nn.Sequential(
        nn.Embedding(vocabulary, width),
        *(nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(2)),
        nn.Linear(width, vocabulary),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    inputs = torch.randint(vocabulary, tokens)
    targets = torch.randint(vocabulary, (inputs.numel(),))

    def step() -> float:
        logits = model(inputs.to(device))
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def narrow_transformer(device: str) -> Callable[[], float]:
    """The same layers, shrunk until dispatch is most of the time on a CPU too."""
    return transformer(device, width=16, vocabulary=50, tokens=(2, 8))


def distilgpt2(device: str) -> Callable[[], float]:
    """Fine-tunes every weight of the published model. What the tokens say changes no timing."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    def step() -> float:
        tokens = torch.randint(model.config.vocab_size, (1, 16)).to(device)
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return step
