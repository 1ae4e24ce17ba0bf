"""Jobs for the simulated GPU. Its kernels compute nothing, so no shape here depends on data."""

import itertools
import os
import threading

import driver
import torch
import torch.distributed as dist
import torch.nn.functional as F
from eager import TextAndImages, cube
from torch import nn

# cuDNN is not simulated.
torch.backends.cudnn.enabled = False


def counted(step):
    """Repeats `step`, and reports the kernels that the simulator ran for each."""
    while True:
        before = driver.count("kernels")
        step()
        torch.cuda.synchronize()
        yield {"kernels": driver.count("kernels") - before, "tid": threading.get_native_id()}


def training_step(model, *inputs):
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        model(*inputs).square().mean().backward()
        optimizer.step()

    return step


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).cuda()


def train():
    model = TextAndImages().cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randint(50, (4, 6)), torch.randn(4, 3, 8, 8), torch.randint(5, (4,))

    def step():
        tokens, images, labels = (tensor.cuda() for tensor in batch)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens, images), labels)
        loss.backward()
        optimizer.step()
        loss.item()

    return counted(step)


def train_with_odd_steps():
    """Every 20th step has more kernels, and no two of those have as many."""
    extra = torch.ones(8, device="cuda")
    for number, entry in zip(itertools.count(), train()):
        for _ in range(number // 20 if number % 20 == 0 else 0):
            extra.neg()
        yield entry


def nvtx_ranges():
    matrix = torch.randn(64, 64, device="cuda")

    def step():
        with torch.cuda.nvtx.range("outer"):
            with torch.cuda.nvtx.range("inner"):
                torch.mm(matrix, matrix)
            matrix.neg()

    return counted(step)


def transfers():
    pageable, pinned = torch.ones(1000), torch.ones(300).pin_memory()
    large = torch.empty(1 << 22, device="cuda")

    def step():
        on_device = pageable.cuda()
        pinned.to("cuda", non_blocking=True)
        on_device[:500].clone()
        # A reduction over many blocks clears a semaphore first.
        large.sum()
        on_device[:10].cpu()

    return counted(step)


def two_streams():
    """Each waits for the other once."""
    matrix, side = torch.randn(64, 64, device="cuda"), torch.cuda.Stream()

    def step():
        with torch.profiler.record_function("fork"):
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.mm(matrix, matrix)
        torch.cuda.current_stream().wait_stream(side)
        matrix.neg()

    return counted(step)


def compiled():
    return counted(training_step(torch.compile(mlp()), torch.randn(8, 64, device="cuda")))


def custom_op():
    data = torch.randn(8, 64, device="cuda", requires_grad=True)
    return counted(lambda: cube(data).sum().backward())


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    # The simulated NCCL never waits for the other rank.
    rank = int(os.environ.get("RANK", 0))
    store = STORE if rank else dist.HashStore()
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
    model = mlp()
    for module in (model[0], model[2], model):
        fully_shard(module)
    return counted(training_step(model, torch.randn(8, 64, device="cuda")))


def graph_replay():
    model, data = mlp().requires_grad_(False), torch.randn(8, 64, device="cuda")
    model(data)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(data)
    # A graph does not keep its weights alive.
    graph.model = model
    return counted(graph.replay)


def small():
    """One launch through the runtime and one through the driver."""
    matrix = torch.randn(64, 64, device="cuda")
    return counted(lambda: torch.mm(matrix, matrix).neg())


class AbsentPeers(dist.Store):
    """Gives the id of a communicator that rank 0 would have made."""

    def get(self, key):
        return bytes(128)

    def set(self, key, value):
        pass

    def wait(self, keys, timeout=None):
        pass

    def check(self, keys):
        return False


STORE = AbsentPeers()


def join_as_rank_1_of_4():
    """The simulated NCCL never waits for the others."""
    dist.init_process_group("nccl", store=STORE, rank=1, world_size=4)


def collectives():
    join_as_rank_1_of_4()
    one, four = torch.ones(10, device="cuda"), torch.ones(40, device="cuda")
    halves = torch.ones(6, dtype=torch.bfloat16, device="cuda")

    def step():
        dist.all_reduce(halves)
        dist.all_gather_into_tensor(four, one)
        dist.reduce_scatter_tensor(one, four)
        dist.reduce(four, 0)
        dist.broadcast(one, 0)
        exchange = [dist.P2POp(dist.isend, one, 2), dist.P2POp(dist.irecv, four, 0)]
        for work in dist.batch_isend_irecv(exchange):
            work.wait()

    return counted(step)


def one_collective():
    """It never waits for the device."""
    join_as_rank_1_of_4()
    data = torch.empty(10, device="cuda")
    while True:
        dist.all_reduce(data)
        yield {}


def collectives_without_kernels():
    """One goes into a graph that is never replayed, and one is only estimated."""
    join_as_rank_1_of_4()
    data = torch.empty(10, device="cuda")
    dist.all_reduce(data)
    while True:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            dist.all_reduce(data)
        with dist._time_estimator(device=data.device):
            dist.broadcast(data, 0)
        yield {}


def hang():
    """After the iterations that load it, on a simulator whose kernels never end."""
    join_as_rank_1_of_4()
    data = torch.empty(10, device="cuda")
    yield from [{}] * 3
    dist.reduce(data, 0)
    dist.all_reduce(data)
    print("hangs", flush=True)
    torch.cuda.synchronize()


def flood(count):
    data = torch.empty(8, device="cuda")
    for _ in range(count):
        data.sin_()
    torch.cuda.synchronize()


def with_workers():
    """Each iteration forks two."""
    model = mlp()

    def step():
        for batch in torch.utils.data.DataLoader(torch.ones(4, 64), 2, num_workers=2):
            model(batch.cuda())

    return counted(step)
