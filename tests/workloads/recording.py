"""Has the job record itself, as a notebook does."""

import contextlib
import os
import signal
import sys
import time
import warnings
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "python"))
import systrace  # noqa: E402

block = contextlib.ExitStack()


def enter(path, options=None):
    """Returns the error's text, if there is one."""
    os.environ["PATH"] = f"{Path(os.environ['SYSTRACE']).parent}:{os.environ['PATH']}"
    try:
        block.enter_context(systrace.record(path, **options or {}))
    except systrace.Error as error:
        return str(error)


def leave(patience=systrace._record.END_SECONDS):
    """Returns the warnings."""
    systrace._record.END_SECONDS = patience
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", systrace.TraceWarning)
        block.close()
    return [str(it.message) for it in said]


def children():
    tasks = Path("/proc/self/task").iterdir()
    return [int(pid) for it in tasks for pid in (it / "children").read_text().split()]


def belongings():
    threads = [it.read_text() for it in Path("/proc/self/task").glob("*/comm")]
    return [len(os.listdir("/proc/self/fd")), threads.count("systrace\n"), children()]


def leave_in_a_fork():
    if (child := os.fork()) == 0:
        block.close()
        os._exit(0)
    return os.waitpid(child, 0)[1]


def interrupt_in(path):
    """As a notebook does, whose signal goes to the whole group."""
    import torch

    try:
        assert enter(path) is None
        with block:
            torch.ones(4, 4) @ torch.ones(4, 4)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            os.killpg(0, signal.SIGINT)
            signal.pause()
    except KeyboardInterrupt:
        return "interrupted"


def serve_in(path, count):
    """The block ends the moment that its last request does."""
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 8))
    assert enter(path) is None
    with block, torch.no_grad():
        for _ in range(count):
            time.sleep(0.03)
            model(torch.ones(4, 64)).softmax(1)


def slow_input():
    import torch

    class Slow:
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            time.sleep(0.1)  # sleeps
            total = sum(range(3_000_000))  # computes
            return torch.full([4], float(total))

    @torch.jit.script
    def on_other_threads(batch):
        return [torch.jit.wait(it) for it in [torch.jit.fork(torch.neg, batch) for _ in range(60)]]

    torch.set_num_interop_threads(6)
    for batch in torch.utils.data.DataLoader(Slow()):
        on_other_threads(batch)
        yield {}


def jax_product():
    import jax

    product, factor = jax.jit(lambda it: it @ it), jax.numpy.ones((400, 400))
    while True:
        product(factor).block_until_ready()
        yield {}


def tensorflow_product():
    import tensorflow as tf

    product, factor = tf.function(lambda it: it @ it), tf.ones((400, 400))
    while True:
        product(factor).numpy()
        yield {}
