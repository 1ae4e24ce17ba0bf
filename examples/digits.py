"""The tutorial's job. It trains a classifier on made-up images, and one of its lines is slow."""

import argparse
import itertools
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

IMAGES, PIXELS, CLASSES = 4096, 784, 10


class Images(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __init__(self) -> None:
        self.pixels = torch.randint(256, (IMAGES, PIXELS), dtype=torch.uint8)
        self.labels = torch.randint(CLASSES, (IMAGES,))

    def __len__(self) -> int:
        return IMAGES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image = torch.tensor([int(pixel) / 255 for pixel in self.pixels[index]])
        return image, self.labels[index]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps

    # A model this small gains nothing from more threads.
    torch.set_num_threads(1)
    batches = DataLoader(Images(), batch_size=32, shuffle=True)
    model = nn.Sequential(nn.Linear(PIXELS, 1024), nn.ReLU(), nn.Linear(1024, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    print(f"training in process {os.getpid()}", flush=True)
    epochs = itertools.chain.from_iterable(itertools.repeat(batches))
    for images, labels in itertools.islice(epochs, steps):
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
