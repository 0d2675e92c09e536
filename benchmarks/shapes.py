"""The work that both sides are given: one GRPO step with fixed lengths and random rewards."""

import json
import random
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_RANK, LORA_ALPHA = 16, 32
LEARNING_RATE = 1e-5


@dataclass(frozen=True)
class Shape:
    prompt_tokens: int
    response_tokens: int
    prompts: int = 4
    samples: int = 8

    @property
    def sampled_tokens(self) -> int:
        return self.prompts * self.samples * self.response_tokens

    @property
    def distinct_tokens(self) -> int:
        return self.prompts * self.prompt_tokens + self.sampled_tokens


SHAPES = {"balanced": Shape(128, 48), "long-prompt": Shape(512, 32), "long-response": Shape(32, 128)}


@cache
def _one_token_words(model: str) -> tuple[Any, list[str]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = (str(tokenizer.decode([token])) for token in range(len(tokenizer)))
    return tokenizer, [
        text for text in texts if text[:1] == " " and text[1:].isalpha() and len(tokenizer.encode(text)) == 1
    ]


def random_texts(model: str, tokens: int, count: int, seed: int = 0) -> list[str]:
    """Random words of one token each, so that lengths are exact and texts share nothing."""
    tokenizer, words = _one_token_words(model)
    choose = random.Random(seed).choices
    found = ["".join(choose(words, k=tokens)) for _ in range(count)]
    if any(len(tokenizer.encode(text)) != tokens for text in found):
        raise SystemExit(f"The tokenizer of {model} merges words, so the texts' lengths are not exact.")
    return found


def write_rows(file: Path, rows: list[dict[str, Any]]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def grpo_recipe(folder: Path, model: str, shape: Shape, steps: int) -> dict[str, Any]:
    """Writes its prompts to that folder."""
    prompts = folder / f"prompts-{shape.prompt_tokens}-{steps * shape.prompts}.jsonl"
    write_rows(
        prompts,
        [{"prompt": each} for each in random_texts(model, shape.prompt_tokens, steps * shape.prompts)],
    )
    return {
        "model": {"path": model, "lora": {"rank": LORA_RANK, "alpha": LORA_ALPHA}},
        "data": {"train": str(prompts), "chat_template": False},
        "rewards": [{"function": f"{__file__}:random_reward"}],
        "algorithm": {"name": "grpo", "kl_coef": 0},
        "rollout": {
            "prompts_per_step": shape.prompts,
            "samples_per_prompt": shape.samples,
            "max_new_tokens": shape.response_tokens,
            "ignore_eos": True,
        },
        "train": {"steps": steps, "learning_rate": LEARNING_RATE},
    }


def rlhf_train(folder: Path, recipe: Mapping[str, object]) -> list[str]:
    """The command that runs this recipe, which it saves in that folder."""
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return [sys.executable, "-m", "rlhf", "train", str(folder / "recipe.yaml")]


def random_reward() -> float:
    """Never ties, so that no episode can be skipped."""
    return random.random()
