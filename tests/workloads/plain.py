"""Work for any CPython from 3.9 on. It needs no package."""

import gc
import mmap
import os
import random
import threading
import time

# systrace attaches only to a job that has CUDA or libtorch.
CUDA = "libcuda.so.1"


def load_cuda():
    import ctypes

    ctypes.CDLL(CUDA)


def burn(rounds):
    total = 0
    for number in range(rounds):
        total += number * number
    return total


def about(rounds):
    """Varies, so that the loop keeps in step with no sampler."""
    return random.randrange(2 * rounds)


class Shape:
    def __init__(self):
        burn(about(20_000))

    def heavy(self):
        return burn(about(60_000))


def generate():
    yield burn(about(20_000))


def calls():
    """Three stacks, with 20%, 60% and 20% of the time."""
    while True:
        shape = Shape()
        shape.heavy()
        list(generate())
        yield {}


def layers():
    from nn.module import Module

    blocks = {str(index): Module({"inner": Module({})}) for index in range(300)}
    model = Module({"head": None, "blocks": Module(blocks)})
    while True:
        model._wrapped_call_impl("blocks", "1", "inner")
        yield {}


def collections():
    gc.disable()
    while True:
        gc.collect()
        yield {}


def contention():
    """The other thread keeps the GIL for all of one long call."""
    while True:
        holder = threading.Thread(target=sum, args=[range(2_000_000)])
        holder.start()
        holder.join()
        yield {}


def scheduled():
    """What the kernel itself has counted for this thread."""
    with open("/proc/thread-self/schedstat") as file:
        return int(file.read().split()[0])


def work_and_sleep():
    while True:
        before = scheduled()
        burn(300_000)
        time.sleep(0.02)
        yield {"running_ns": scheduled() - before}


def children():
    """A grandchild does the work, and reports its pid and its CPU time."""
    while True:
        reader, writer = os.pipe()
        if os.fork() == 0:
            if os.fork() == 0:
                burn(1_000_000)
                os.write(writer, f"{os.getpid()} {time.thread_time_ns()}".encode())
            else:
                os.wait()
            os._exit(0)
        os.wait()
        pid, running_ns = map(int, os.read(reader, 100).split())
        os.close(reader)
        os.close(writer)
        yield {"pid": pid, "running_ns": running_ns}


def scribble(seed):
    """Writes junk all over the memory that the sidecar shares with the collector."""
    import mmap
    import random

    chance = random.Random(seed)
    paths = (f"/proc/self/fd/{it}" for it in os.listdir("/proc/self/fd"))
    [path] = [it for it in paths if os.path.exists(it) and "memfd:systrace" in os.readlink(it)]
    with mmap.mmap(int(os.path.basename(path)), 0) as shared:
        # The header and each ring's start, which is where the collector looks next.
        for start in chance.choices([4096 + 24, 8192, len(shared) - (32 << 20) - 4096], k=20_000):
            at = start + 8 * chance.randrange(1 << chance.randrange(1, 14))
            word = chance.choice([chance.getrandbits(64), chance.getrandbits(4), time.time_ns()])
            shared[at : at + 8] = word.to_bytes(8, "little")
            time.sleep(0.00002)


MAPPINGS = []


def map_a_file_whose_name_is_no_text(folder):
    with open(os.fsencode(folder) + b"/caf\xe9", "w+b") as file:
        file.truncate(1)
        MAPPINGS.append(mmap.mmap(file.fileno(), 1))
