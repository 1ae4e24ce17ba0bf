"""Jobs that decode through CUDA graphs. Each function builds a step."""

import ctypes
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

Step = Callable[[], float]

WIDTH, HEADS, CONTEXT, VOCABULARY = 1024, 8, 512, 32_000
# A step that comes after warming up.
LATE = 35


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.query = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.gate = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)
        self.cache = torch.randn(1, HEADS, CONTEXT, WIDTH // HEADS)
        self.side = torch.cuda.Stream()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query = self.query(self.norm(x)).view(1, HEADS, 1, -1)
        x = x + F.scaled_dot_product_attention(query, self.cache, self.cache).view(1, WIDTH)
        # Two branches with the same kernel, which only the node's id tells apart.
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            gate = self.gate(x)
        up = self.up(x)
        torch.cuda.current_stream().wait_stream(self.side)
        down: torch.Tensor = self.down(F.silu(gate) * up)
        return x + down


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, token: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.blocks(self.embed(token)))
        return logits


def _captured(work: Callable[[], object], keep: bool = False) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph(keep_graph=True) if keep else torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


def decode(device: str) -> Step:
    """It replays a graph. In one late step it runs the model eagerly, and captures it anew."""
    with torch.device(device):
        model, token = Decoder().requires_grad_(False), torch.zeros(1, dtype=torch.int64)
    logits, numbers = model(token), itertools.count(1)

    def forward() -> None:
        logits.copy_(model(token))

    graph = _captured(forward)

    def step() -> float:
        nonlocal graph
        if next(numbers) == LATE:
            forward()
            graph = _captured(forward)
        graph.replay()
        token.copy_(logits.argmax(-1))
        return token.item()

    return step


def updated(device: str) -> Step:
    """In one late step it captures a sine, and then gives that graph the work of a cosine."""
    data, numbers = torch.zeros(64, device=device).sin_().cos_(), itertools.count(1)
    runtime = ctypes.CDLL(f"libcudart.so.{str(torch.version.cuda).split('.')[0]}")

    def step() -> float:
        if next(numbers) == LATE:
            sine, cosine = _captured(data.sin_), _captured(data.cos_, keep=True)
            handles = map(ctypes.c_void_p, (sine.raw_cuda_graph_exec(), cosine.raw_cuda_graph()))
            if error := runtime.cudaGraphExecUpdate(*handles, ctypes.create_string_buffer(64)):
                raise RuntimeError(f"cudaGraphExecUpdate gave {error}")
            sine.replay()
        return data.neg_()[0].item()

    return step
