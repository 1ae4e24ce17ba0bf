"""Two ranks of DDP on gloo, started in the way that the first argument names. Rank 1 is late.

Each step has a range with the job's own number for it. They train while the file that is the
second argument exists.
"""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

# The delay is far longer than a busy machine keeps a rank waiting for a core.
RANKS, DELAY_S = 2, 0.1


def batches(rank, alive):
    for step in itertools.count():
        if not alive.exists():
            os._exit(0)
        if step == 2:
            os.write(1, f"training: {rank} {os.getpid()}\n".encode())
        with torch.profiler.record_function(f"true step {step}"):
            time.sleep(DELAY_S if rank == 1 else 0.005)
        yield torch.randn(8, 64)


def train(model, rank, alive):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in batches(rank, alive):
        model(batch).sum().backward()
        optimizer.step()


def join_and_train(rank, alive):
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=RANKS)
    train(nn.parallel.DistributedDataParallel(nn.Linear(64, 64)), rank, alive)


def join_in_reverse(index, alive):
    """So that no rank can be told from the order of the processes."""
    join_and_train(RANKS - 1 - index, alive)


def spawn(alive):
    mp.spawn(join_in_reverse, [alive], RANKS)


def fork(alive):
    mp.start_processes(join_in_reverse, [alive], RANKS, start_method="fork")


def train_alone(rank, alive):
    train(nn.Linear(64, 64), rank, alive)


def hogwild(alive):
    mp.spawn(train_alone, [alive], RANKS)


def by_hand(alive):
    """One rank, which does some work before it learns its number from its command line."""
    while sys.argv[3] != "0" and not alive.with_name("join").exists():
        torch.ones(1).sin()
        time.sleep(0.1)
    join_and_train(int(sys.argv[3]), alive)


def swap(rank, alive):
    """Waits in one group until told to train in another, with the ranks exchanged."""
    dist.init_process_group("gloo", "tcp://127.0.0.1:29501", rank=rank, world_size=RANKS)
    is_told = torch.zeros(1)
    while not is_told:
        time.sleep(0.05)
        is_told += alive.with_name("swap").exists()
        dist.all_reduce(is_told)
    dist.destroy_process_group()
    join_in_reverse(rank, alive)


def regroup(alive):
    mp.start_processes(swap, [alive], RANKS, start_method="fork")


def accelerate(alive):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    train(accelerator.prepare(nn.Linear(64, 64)), accelerator.process_index, alive)


def lightning(alive):
    from lightning.pytorch import LightningModule, Trainer

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(64, 64)

        def on_train_start(self):
            self.batches = batches(self.global_rank, alive)

        def training_step(self, _):
            return self.layer(next(self.batches)).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", devices=RANKS, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(Model(), itertools.count())


def ray(alive):
    import ray
    from ray.train import RunConfig, ScalingConfig, get_context
    from ray.train.torch import TorchTrainer, prepare_model

    def work():
        train(prepare_model(nn.Linear(64, 64)), get_context().get_world_rank(), alive)

    ray.init(num_cpus=RANKS, include_dashboard=False, object_store_memory=100 << 20)
    place = RunConfig(storage_path=str(alive.parent))
    TorchTrainer(work, scaling_config=ScalingConfig(num_workers=RANKS), run_config=place).fit()


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
