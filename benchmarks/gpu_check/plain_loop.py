"""A GRPO step as one would write it with stock transformers and peft."""

import time
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.shapes import LEARNING_RATE, LORA_ALPHA, LORA_RANK, Shape


def plain_step_seconds(path: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> float:
    """Of the second step. A micro-batch is one group."""
    lora = LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear")
    model: Any = get_peft_model(
        AutoModelForCausalLM.from_pretrained(path, dtype=dtype, device_map=device), lora
    )
    adam = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], LEARNING_RATE, fused=True
    )
    new = shape.response_tokens
    for _ in range(2):
        start = time.perf_counter()
        prompts = torch.randint(
            1, model.config.vocab_size, (shape.prompts, shape.prompt_tokens), device=device
        )
        rows = prompts.repeat_interleave(shape.samples, 0)
        sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": new, "max_new_tokens": new}
        for group in model.generate(rows, attention_mask=torch.ones_like(rows), **sampling).split(
            shape.samples
        ):
            logits = model(input_ids=group[:, :-1], logits_to_keep=new, use_cache=False).logits.float()
            logprobs = logits.log_softmax(-1).gather(-1, group[:, -new:, None])[..., 0]
            rewards = torch.rand(shape.samples, 1, device=device)
            (-(rewards - rewards.mean()) / rewards.std() * logprobs).mean().div(shape.prompts).backward()
        adam.step()
        float(next(iter(adam.state)).detach().sum())  # waits for the device
        adam.zero_grad()
    return time.perf_counter() - start
