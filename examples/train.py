"""Trains a small transformer to reverse sequences. Nothing here knows about systrace."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

VOCABULARY = 64
LENGTH = 16
WIDTH = 64


class Reverser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.encoder(self.tokens(tokens) + self.positions))
        return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10_000)
    epochs = parser.parse_args().epochs

    device = "cuda" if torch.cuda.is_available() else "cpu"
    sequences = torch.randint(VOCABULARY, (512, LENGTH))
    batches = DataLoader(TensorDataset(sequences, sequences.flip(1)), batch_size=16, shuffle=True)
    model = Reverser().to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    for epoch in range(epochs):
        total = 0.0
        for inputs, targets in batches:
            logits = model(inputs.to(device))
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.to(device).flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch} on {device}: loss {total / len(batches):.3f}", flush=True)


if __name__ == "__main__":
    main()
