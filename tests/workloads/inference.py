"""Inference that marks no steps."""

import os
import queue
import threading
import time

import torch
from torch import nn


def language_model():
    """distilgpt2's layers, but narrow, unless SYSTRACE_TEST_MODEL names a model."""
    import transformers

    if name := os.environ.get("SYSTRACE_TEST_MODEL"):
        return transformers.AutoModelForCausalLM.from_pretrained(name)
    config = transformers.GPT2Config(n_layer=6, n_embd=48, vocab_size=500, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def generating(**options):
    """Prompts and answers differ in length. A hook notes each pass of the model."""
    model, passes = language_model(), []

    def note(_, __, inputs):
        passes.append({"time_ns": time.time_ns(), "tokens": inputs["input_ids"].shape[1]})

    model.register_forward_pre_hook(note, with_kwargs=True)
    while True:
        for prompt, answer in [(9, 5), (30, 1), (4, 3)]:
            passes.clear()
            lengths = {"min_new_tokens": answer, "max_new_tokens": answer}
            model.generate(torch.arange(1, prompt + 1)[None], pad_token_id=0, **lengths, **options)
            yield {"passes": list(passes)}


def beam_search():
    return generating(num_beams=2)


class Server:
    def __init__(self):
        layers = [layer for _ in range(6) for layer in (nn.Linear(256, 256), nn.ReLU())]
        self.model = nn.Sequential(*layers).requires_grad_(False)
        self.answers = queue.Queue()

    def handle(self, rows):
        start_ns = time.time_ns()
        self.model(torch.ones(rows, 256)).softmax(1)
        times = {"start_ns": start_ns, "end_ns": time.time_ns()}
        self.answers.put({"tid": threading.get_native_id(), **times})

    def serve(self, submit):
        """Two requests of different sizes come together, and then none for a while."""
        while True:
            time.sleep(0.02)
            submit(400)
            submit(100)
            yield {"requests": [self.answers.get(), self.answers.get()]}


def thread_pool():
    server, waiting = Server(), queue.Queue()

    def work():
        while True:
            server.handle(waiting.get())

    for _ in range(3):
        threading.Thread(target=work, daemon=True).start()
    return server.serve(waiting.put)


def thread_each():
    server = Server()
    return server.serve(lambda rows: threading.Thread(target=server.handle, args=[rows]).start())


def plain_loop():
    """Twelve equal layers, on batches of changing size, with nothing between the steps."""
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = nn.Sequential(nn.Embedding(50, 32), nn.TransformerEncoder(layer, 12))
    model.requires_grad_(False)
    while True:
        for length in (3, 17, 8):
            model(torch.zeros(2, length, dtype=torch.long))
            yield {}
