"""Steps that use the GPU otherwise than eager PyTorch does. Each function builds one."""

import ctypes
import itertools
import os
import subprocess
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

Step = Callable[[], float]


def _mlp(device: str) -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).to(device)


def _training(model: nn.Module, loss_of: Callable[[], torch.Tensor]) -> Step:
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> float:
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def plain(device: str) -> Step:
    model, inputs = _mlp(device), torch.randn(8, 64, device=device)
    return _training(model, lambda: model(inputs).square().mean())


def graph(device: str) -> Step:
    """The forward and backward passes are graphs, instantiated before any tracer comes."""
    model, inputs = _mlp(device), torch.randn(8, 64, device=device)
    torch.cuda.make_graphed_callables(model, (inputs,))
    return _training(model, lambda: model(inputs).square().mean())


def large_matmul(device: str) -> Step:
    """Eight products of 8192 by 8192, which leave the device no pause."""
    factor = torch.randn(8192, 8192, device=device, dtype=torch.bfloat16)
    weight = nn.Parameter(torch.zeros(1, device=device))

    def loss() -> torch.Tensor:
        for _ in range(8):
            torch.mm(factor, factor)
        return weight.sum()

    return _training(nn.ParameterList([weight]), loss)


def outgrowing(device: str) -> Step:
    """It asks for a petabyte in its hundredth step."""
    model, inputs, steps = _mlp(device), torch.randn(8, 64, device=device), itertools.count(1)

    def loss() -> torch.Tensor:
        if next(steps) == 100:
            torch.zeros(1 << 48, device=device)
        return model(inputs).square().mean()  # type: ignore[no-any-return]

    return _training(model, loss)


def triton(device: str) -> Step:
    model, inputs = _mlp(device), torch.randn(8, 64, device=device)
    compiled = torch.compile(model, options={"compile_threads": 1})
    return _training(model, lambda: compiled(inputs).square().mean())


def cudnn(device: str) -> Step:
    # The simulated GPU has none.
    torch.backends.cudnn.enabled = "simulat" not in torch.cuda.get_device_name().lower()
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 3)).to(device)
    inputs = torch.randn(8, 3, 32, 32, device=device)
    return _training(model, lambda: model(inputs).square().mean())


def nccl(device: str) -> Step:
    """An average is the one reduction for which a lone rank launches a kernel."""
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    model, inputs = _mlp(device), torch.randn(8, 64, device=device)

    def loss_of() -> torch.Tensor:
        dist.all_reduce(inputs, dist.ReduceOp.AVG)
        loss: torch.Tensor = model(inputs).square().mean()
        return loss

    return _training(model, loss_of)


def first_uses(device: str) -> Step:
    """Its 35th step, which is after warming up, loads a kernel and captures and replays a graph."""
    data, numbers = torch.zeros(64, device=device), itertools.count(1)

    def step() -> float:
        data.neg_()
        if next(numbers) == 35:
            data.atan_()
            captured = torch.cuda.CUDAGraph()
            with torch.cuda.graph(captured):
                data.sin_().sin_().sin_()
            captured.replay()
        return data[0].item()

    return step


def stuck(device: str) -> Step:
    """Its 35th step waits, behind a collective, for a kernel that spins for several seconds."""
    step, numbers = nccl(device), itertools.count(1)

    def stalling() -> float:
        if next(numbers) == 35:
            torch.cuda._sleep(16 * 10**9)
        return step()

    return stalling


def family(device: str) -> Step:
    """It has NVTX ranges, a forked child that runs its exit handlers, and children with CUDA."""
    model, inputs = _mlp(device), torch.randn(8, 64, device=device)
    train = _training(model, lambda: model(inputs).square().mean())
    train()
    if (child := os.fork()) == 0:
        # glibc's own, since Python's would unwind into the worker.
        ctypes.CDLL(None).exit(0)
    if status := os.waitpid(child, 0)[1]:
        raise RuntimeError(f"a forked child ended with {status}")
    use_cuda = "import ctypes; raise SystemExit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    for close_fds in (True, False):
        subprocess.run([sys.executable, "-c", use_cuda], close_fds=close_fds, check=True)
    ranged: Step = torch.cuda.nvtx.range("family")(train)
    return ranged
