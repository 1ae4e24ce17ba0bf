"""GPT-2 under Hugging Face's Trainer, with a slow forward pass and a slow backward pass planted.

Usage: trainer.py DEVICE [MODEL]. Without a model's name it has distilgpt2's layers, but narrow.
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers

sys.path.append(str(Path(__file__).parents[2]))
from jobs.commands import announce  # noqa: E402

WARM_STEP = 3


def burn(x, rounds):
    for _ in range(rounds):
        torch.mm(x, x)  # burns


class Drag(torch.autograd.Function):
    @staticmethod
    def forward(context, x, ballast, rounds):
        context.ballast, context.rounds = ballast, rounds
        return x

    @staticmethod
    def backward(context, gradient):
        burn(context.ballast, context.rounds)
        return gradient, None, None


class Announce(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == WARM_STEP:
            announce()


def main(device, name=None):
    if name:
        # By default it would download native kernels on a GPU, and run them.
        model = transformers.AutoModelForCausalLM.from_pretrained(name, use_kernels=False)
    else:
        config = transformers.GPT2Config(n_layer=6, n_embd=32, n_head=2, vocab_size=64)
        model = transformers.GPT2LMHeadModel(config)
    ballast = torch.ones(512 if name else 192, 512 if name else 192, device=device)
    rounds = 40

    def drag(module, inputs, output):
        return Drag.apply(output, ballast, rounds)  # drags

    blocks = model.transformer.h
    blocks[2].mlp.register_forward_hook(lambda *_: burn(ballast, rounds))
    blocks[4].attn.c_proj.register_forward_hook(drag)
    tokens = torch.arange(32)
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(),
        max_steps=10**6,
        per_device_train_batch_size=2,
        use_cpu=device == "cpu",
        dataloader_pin_memory=False,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    data = [{"input_ids": tokens, "labels": tokens}] * 64
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Announce]).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
