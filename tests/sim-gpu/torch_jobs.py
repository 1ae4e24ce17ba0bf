"""PyTorch jobs that run on the simulated GPU. Each builder returns a function that runs a step."""

import ctypes
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

Step = Callable[[], object]


def count(what: str) -> int:
    """One of the simulator's own counters."""
    function = ctypes.CDLL("libcuda.so.1").simgpu_count
    function.restype = ctypes.c_uint64
    return int(function(what.encode()))


def _mlp() -> nn.Sequential:
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).cuda()


def _training(model: Callable[[torch.Tensor], torch.Tensor], module: nn.Module) -> Step:
    optimizer = torch.optim.AdamW(module.parameters())
    inputs = torch.randn(8, 64, device="cuda")

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()

    return step


def _join_world() -> None:
    """Plays rank 0 of 2; the simulated NCCL never waits for the other."""
    if not dist.is_initialized():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=2)


def eager() -> Step:
    """A transformer with AdamW, autocast, GradScaler and pinned copies. Returns the loss scale."""
    layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(1000, 128), *layers, nn.Linear(128, 1000)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler()
    tokens = torch.randint(1000, (8, 32)).pin_memory()

    def step() -> float:
        torch.cuda.nvtx.range_push("step")
        batch = tokens.to("cuda", non_blocking=True)
        with torch.autocast("cuda", torch.float16):
            loss = nn.functional.cross_entropy(model(batch).flatten(0, 1), batch.flatten())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        loss.item()
        torch.cuda.nvtx.range_pop()
        return scaler.get_scale()

    return step


def graph() -> Step:
    """The replay of a captured forward pass, backward pass and copy."""
    model = _mlp()
    inputs = torch.randn(8, 64, device="cuda")
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        model(inputs.clone()).sum().backward()

    def step() -> nn.Module:
        captured.replay()
        return model  # The graph uses the model's memory without owning it.

    return step


def compiled() -> Step:
    """A model under Inductor, whose Triton kernels are really compiled."""
    model = _mlp()
    return _training(torch.compile(model), model)


def custom_op() -> Step:
    """An operator defined through torch.library."""

    @torch.library.custom_op("simulated::double_sine", mutates_args=())
    def double_sine(values: torch.Tensor) -> torch.Tensor:
        return values.sin() * 2

    inputs = torch.randn(64, device="cuda")
    return lambda: double_sine(inputs)


def fsdp() -> Step:
    """FSDP2, with all-gathers and reduce-scatters."""
    from torch.distributed.fsdp import fully_shard

    _join_world()
    model = _mlp()
    for module in (model[0], model[2], model):
        fully_shard(module)
    return _training(model, model)


def ddp() -> Step:
    """DistributedDataParallel, with all-reduces."""
    _join_world()
    # The start-up check of torch 2.16 reads values that the simulator does not produce.
    model = nn.parallel.DistributedDataParallel(_mlp(), init_sync=torch.__version__ < "2.16")
    return _training(model, model)
