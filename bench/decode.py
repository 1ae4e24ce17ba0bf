"""A language model's decode loop, which has nothing to mark its steps."""

import torch
from transformers import AutoModelForCausalLM

from bench.models import Step
from bench.trainer import MODEL

BATCH, CONTEXT = 4, 64


def distilgpt2(device: str) -> Step:
    """A step gives each sequence a token. The cache is cut back, so that every step is alike."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, use_kernels=False).to(device).eval()
    prompts = torch.randint(model.config.vocab_size, (BATCH, CONTEXT)).to(device)
    with torch.inference_mode():
        cache = model(prompts, use_cache=True).past_key_values
    tokens = prompts[:, -1:]

    @torch.inference_mode()
    def step() -> float:
        nonlocal tokens
        logits = model(tokens, past_key_values=cache).logits
        cache.crop(-1)
        tokens = logits[:, -1].argmax(-1, keepdim=True)
        return float(tokens.tolist()[0][0])

    return step
