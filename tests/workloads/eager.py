"""Eager jobs on the CPU."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.profiler import record_function


def mlp():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs = torch.randn(8, 16)
    while True:
        optimizer.zero_grad()
        with record_function("forward"):
            loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        yield {"loss": loss.item(), "tid": threading.get_native_id()}


@torch.library.custom_op("workload::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x * x * x


cube.register_autograd(
    lambda ctx, grad: 3 * grad * ctx.saved_tensors[0].square(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class TextAndImages(nn.Module):
    def __init__(self):
        super().__init__()
        self.text = nn.Sequential(
            nn.Embedding(50, 16),
            nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True),
        )
        self.images = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(64, 16),
        )
        self.head = nn.Linear(32, 5)

    def forward(self, tokens, images):
        # In torch 2.16 only the outer call enters the C++ dispatcher, where profilers see it.
        text = torch.ops.workload.cube(cube(self.text(tokens).mean(1)))
        images = torch.ops.aten.tanh.default(torch.ops.aten.mul(self.images(images), 0.5))
        return self.head(torch.cat([text, images], dim=1))


def accuracy(logits, labels):
    ranked = logits.topk(2).indices
    return (ranked == labels[:, None]).any(1).float().mean(), threading.get_native_id()


def broad_mix():
    """Takes every way into the dispatcher: unboxed, boxed, custom, c10d, and on a second thread."""
    torch.manual_seed(0)
    if not dist.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = TextAndImages()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    second_thread = ThreadPoolExecutor(1)
    while True:
        labels = torch.randint(5, (4,))
        optimizer.zero_grad()
        with record_function("forward"):
            logits = model(torch.randint(50, (4, 6)), torch.randn(4, 3, 8, 8))
            loss = F.cross_entropy(logits, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        # torch.profiler sees only the thread that started it, so under it this work stays here.
        if torch.autograd._profiler_enabled():
            score, second_tid = accuracy(logits.detach(), labels)
        else:
            score, second_tid = second_thread.submit(accuracy, logits.detach(), labels).result()
        dist.all_reduce(score)
        optimizer.step()
        yield {"loss": loss.item(), "tid": threading.get_native_id(), "second_tid": second_tid}


def compiled():
    """The backend that needs no compiler still runs its graphs as a compiled region."""
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    forward = torch.compile(model, backend="aot_eager")
    while True:
        model.zero_grad()
        forward(torch.randn(8, 16)).sum().backward()
        yield {}


def scheduled_steps(settings, count):
    """Those of the first `count` steps that torch.profiler would record."""
    schedule = torch.profiler.schedule(**settings)
    return [step for step in range(count) if schedule(step).name.startswith("RECORD")]


def forking_loader():
    """Each iteration forks two DataLoader workers, which run an op that the job never does."""
    rows = [torch.full((4,), float(value)) for value in range(4)]
    loader = torch.utils.data.DataLoader(
        rows,
        batch_size=2,
        num_workers=2,
        collate_fn=lambda batch: torch.stack(batch).cumsum(1),
        multiprocessing_context="fork",
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    while True:
        total = 0
        for batch in loader:
            total += batch.sum().item()
            batch.to(device).neg()
        yield {"total": total}


def annotate(names):
    """Opens one range for each name. Names come as hex, since they need not be UTF-8."""
    for name in names:
        with record_function(bytes.fromhex(name)):
            torch.ones(1)
