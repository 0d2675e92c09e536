"""A GRPO step as one would write it with stock transformers and peft."""

import time
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.shapes import LEARNING_RATE, LORA_ALPHA, LORA_RANK
from benchmarks.workload import Workload

_WARM_UP_TOKENS = 8


def plain_step(path: str, prompts: list[str], workload: Workload, dtype: torch.dtype) -> tuple[float, float]:
    """The seconds of a step, and the mean length of its replies. A micro-batch is one group, trimmed."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    lora = LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear")
    model: Any = get_peft_model(AutoModelForCausalLM.from_pretrained(path, dtype=dtype).to(device), lora)
    trained = [each for each in model.parameters() if each.requires_grad]
    adam = torch.optim.AdamW(trained, LEARNING_RATE, fused=True)
    tokenizer = AutoTokenizer.from_pretrained(path, padding_side="left")
    stops = torch.tensor(model.generation_config.eos_token_id, device=device)
    for new in (_WARM_UP_TOKENS, workload.max_new_tokens):
        start, sampled = time.perf_counter(), 0
        batch = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
        width, sampling = batch.input_ids.shape[1], {"do_sample": True, "top_k": 0, "max_new_tokens": new}
        rows = model.generate(**batch, num_return_sequences=workload.samples, **sampling)
        for group, prompt in zip(rows.split(workload.samples), batch.attention_mask, strict=True):
            ends = torch.isin(group[:, width:], stops)
            is_sampled = ends.cumsum(1) - ends.long() == 0
            longest = int(is_sampled.sum(1).max())
            tokens, mask = group[:, width - int(prompt.sum()) : width + longest], is_sampled[:, :longest]
            logits = model(input_ids=tokens[:, :-1], logits_to_keep=longest, use_cache=False).logits.float()
            logprobs = logits.log_softmax(-1).gather(-1, tokens[:, -longest:, None])[..., 0]
            rewards = torch.rand(workload.samples, 1, device=device)
            losses = -(rewards - rewards.mean()) / rewards.std() * logprobs * mask
            (losses.sum(1) / mask.sum(1)).mean().div(len(prompts)).backward()
            sampled += int(mask.sum())
        adam.step()
        adam.zero_grad()
        float(trained[0].detach().sum())  # waits for the device
    return time.perf_counter() - start, sampled / len(rows)
