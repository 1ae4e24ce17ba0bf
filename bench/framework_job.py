"""A TensorFlow, Keras or JAX job: `python -m bench.framework_job WORKLOAD`.

The tests, the soak, the benchmark and the GPU check all steer it, by the methods of `Commands`.
Each epoch starts from the same weights, so each must end in the same bits.
"""

import gzip
import hashlib
import json
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy

from jobs import commands

BATCHES, BATCH = 20, 64
WIDTH = int(os.environ.get("WIDTH", 256))
RANDOM = numpy.random.default_rng(0)
ROWS = RANDOM.standard_normal((BATCHES * BATCH, WIDTH), numpy.float32)
WEIGHTS = [RANDOM.standard_normal((WIDTH, WIDTH), numpy.float32) / WIDTH for _ in range(3)]


class Commands:
    """A command that returns a generator has the job take a step for each item."""

    def __init__(self, uses_jax: bool) -> None:
        self.uses_jax = uses_jax
        self.starts_ns: list[int] = []
        self.digests: Counter[str] = Counter()
        self.input_seconds = 0.0
        self.batch = BATCH
        self.pause: float | None = None

    def serve(self) -> Iterator[None]:
        yield from self.steps(BATCHES + 1)
        commands.answer(None)
        while True:
            while self.pause is not None and not commands.is_waiting(self.pause):
                yield from self.steps(1)
            name, *arguments = commands.receive() or ["exit"]
            result = getattr(self, name)(*arguments)
            if isinstance(result, Generator):
                result = yield from result
            commands.answer(result)

    def steps(self, count: int) -> Any:
        """Gives their starts."""
        for _ in range(count):
            self.starts_ns.append(time.time_ns())
            yield
        return self.starts_ns[-count:]

    def results(self) -> Any:
        """How often each digest has ended an epoch, with at least one more."""
        yield from self.steps(BATCHES)
        return self.digests

    def starts(self, from_ns: int, until_ns: int) -> list[int]:
        return [it for it in self.starts_ns if from_ns <= it <= until_ns]

    def set(self, name: str, value: object) -> None:
        """With a `pause`, it trains between commands."""
        setattr(self, name, value)

    def start_profiler(self) -> None:
        self.folder = TemporaryDirectory()
        if self.uses_jax:
            import jax

            jax.profiler.start_trace(self.folder.name)
        else:
            import tensorflow

            tensorflow.profiler.experimental.start(self.folder.name)

    def stop_profiler(self) -> dict[str, list[float]]:
        """The durations of each name's events. With JAX, those on a device have a prefix."""
        durations = defaultdict(list)
        with self.folder as folder:
            for name, ns in (stop_jax if self.uses_jax else stop_tensorflow)(Path(folder)):
                durations[name].append(ns)
        return durations

    def trace_level(self, of_a_child: bool = False) -> int:
        """That of TensorFlow's TraceMe, which is -1 while it is off."""
        import ctypes

        library = ctypes.CDLL("libtensorflow_framework.so.2")
        level = ctypes.c_int.in_dll(library, "_ZN3tsl8profiler8internal13g_trace_levelE")
        if not of_a_child:
            return level.value
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) - 1
        os._exit(level.value + 1)

    def exit(self) -> None:
        sys.exit()

    def end_epoch(self, weights: Iterable[Any]) -> None:
        data = b"".join(numpy.asarray(it).tobytes() for it in weights)
        self.digests[hashlib.sha256(data).hexdigest()] += 1

    def dataset(self) -> Any:
        import tensorflow as tf

        def load(rows: Any) -> Any:
            time.sleep(self.input_seconds)
            return rows[: self.batch]

        def pair(rows: Any) -> Any:
            rows = tf.ensure_shape(tf.numpy_function(load, [rows], tf.float32), [None, WIDTH])
            return rows, rows

        return tf.data.Dataset.from_tensor_slices(ROWS).batch(BATCH).map(pair)


def stop_jax(folder: Path) -> Iterator[tuple[str, float]]:
    import jax

    jax.profiler.stop_trace()
    [path] = folder.rglob("*.trace.json.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    places = {it["pid"]: it["args"]["name"] for it in events if it.get("name") == "process_name"}
    for it in events:
        if it.get("ph") == "X":
            yield (
                "device: " * places[it["pid"]].startswith("/device:") + it["name"],
                it["dur"] * 1e3,
            )


def stop_tensorflow(folder: Path) -> Iterator[tuple[str, float]]:
    import tensorflow
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    tensorflow.profiler.experimental.stop()
    [path] = folder.rglob("*.xplane.pb")
    for plane in XSpace.FromString(path.read_bytes()).planes:
        for event in (it for line in plane.lines for it in line.events):
            yield plane.event_metadata[event.metadata_id].name, event.duration_ps / 1e3


def jax_loop(job: Commands, steps: Iterator[None]) -> None:
    """It calls several functions a step, and waits for none of them until the epoch's end."""
    import jax
    import jax.numpy as jnp

    def loss(weights: Any, rows: Any) -> Any:
        hidden = rows
        for it in weights:
            hidden = jnp.tanh(hidden @ it)
        return jnp.mean((hidden - rows) ** 2)

    def augment(key: Any, rows: Any) -> Any:
        return rows + jax.random.normal(key, rows.shape) / 10

    def update(weights: Any, rows: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(weights, rows)
        return jax.tree.map(lambda it, by: it - by / 10, weights, gradients), value

    augmented, updated, evaluated = jax.jit(augment), jax.jit(update), jax.jit(loss)
    batches = [jnp.asarray(it) for it in numpy.split(ROWS, BATCHES)]
    while True:
        weights, key, total = jax.device_put(WEIGHTS), jax.random.key(0), jnp.zeros(())
        for rows in batches:
            next(steps)
            key, own = jax.random.split(key)
            rows = rows if job.batch == BATCH else jnp.asarray(ROWS[: job.batch])
            weights, value = updated(weights, augmented(own, rows))
            total += value
        job.end_epoch([*weights, total, evaluated(weights, batches[0])])


def tensorflow_loop(job: Commands, steps: Iterator[None]) -> None:
    import tensorflow as tf

    weights = [tf.Variable(it) for it in WEIGHTS]

    def train_step(rows: Any) -> None:
        with tf.GradientTape() as tape:
            hidden = rows
            for it in weights:
                hidden = tf.tanh(hidden @ it)
            loss = tf.reduce_mean((hidden - rows) ** 2)
        for it, by in zip(weights, tape.gradient(loss, weights), strict=True):
            it.assign_sub(by / 10)

    traced, dataset = tf.function(train_step), job.dataset()
    while True:
        for variable, value in zip(weights, WEIGHTS, strict=True):
            variable.assign(value)
        for rows, _ in dataset:
            next(steps)
            traced(rows)
        job.end_epoch(weights)


def keras_fit(job: Commands, steps: Iterator[None]) -> None:
    """With a metric, callbacks and validation, on the back end that KERAS_BACKEND names."""
    import keras

    layers = [keras.layers.Dense(WIDTH, "tanh", use_bias=False) for _ in WEIGHTS]
    model = keras.Sequential([keras.Input([WIDTH]), *layers])
    model.compile("sgd", "mse", metrics=["mae"])
    callback = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_, **__: model.set_weights(WEIGHTS),
        on_train_batch_begin=lambda *_, **__: next(steps),
        on_epoch_end=lambda *_, **__: job.end_epoch(model.get_weights()),
    )
    options = {"epochs": 10**9, "shuffle": False, "verbose": 0, "callbacks": [callback]}
    options["validation_data"] = ROWS[: 2 * BATCH], ROWS[: 2 * BATCH]
    if keras.backend.backend() == "torch":
        model.fit(ROWS, ROWS, BATCH, **options)
    else:
        model.fit(job.dataset(), validation_batch_size=BATCH, **options)


WORKLOADS: dict[str, Callable[[Commands, Iterator[None]], None]] = {
    "jax": jax_loop,
    "tensorflow": tensorflow_loop,
    "keras-tensorflow": keras_fit,
    "keras-jax": keras_fit,
    "keras-torch": keras_fit,
}


def main(workload: str) -> None:
    os.environ["KERAS_BACKEND"] = workload.removeprefix("keras-")
    # A line that a library leaves unfinished would hide the next answer.
    sys.stdout = sys.stderr
    commands.announce()
    job = Commands(uses_jax=workload.endswith("jax"))
    WORKLOADS[workload](job, job.serve())


if __name__ == "__main__":
    main(sys.argv[1])
