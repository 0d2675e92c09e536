"""The work that both sides are given: one GRPO step with fixed lengths and random rewards."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES = 4, 8
LORA_RANK, LORA_ALPHA = 16, 32
LEARNING_RATE = 1e-5


@dataclass(frozen=True)
class Shape:
    prompt_tokens: int
    response_tokens: int

    @property
    def distinct_tokens(self) -> int:
        return PROMPTS * (self.prompt_tokens + SAMPLES * self.response_tokens)


SHAPES = {"balanced": Shape(128, 48), "long-prompt": Shape(512, 32), "long-response": Shape(32, 128)}


def write_prompts(file: Path, model: str, shape: Shape, steps: int) -> None:
    """Random words of one token each, so that lengths are exact and prompts share nothing."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = (str(tokenizer.decode([token])) for token in range(len(tokenizer)))
    words = [
        text for text in texts if text[:1] == " " and text[1:].isalpha() and len(tokenizer.encode(text)) == 1
    ]
    choose = random.Random(0).choices
    prompts = ["".join(choose(words, k=shape.prompt_tokens)) for _ in range(steps * PROMPTS)]
    if any(len(tokenizer.encode(prompt)) != shape.prompt_tokens for prompt in prompts):
        raise SystemExit(f"The tokenizer of {model} merges words, so the prompts' lengths are not exact.")
    file.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def random_reward() -> float:
    """Never ties, so that no episode can be skipped."""
    return random.random()
