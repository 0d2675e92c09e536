"""The work that both sides are given: one GRPO step with fixed lengths and random rewards."""

import json
import random
import sys
from collections.abc import Mapping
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


def random_texts(model: str, tokens: int, count: int, seed: int = 0) -> list[str]:
    """Random words of one token each, so that lengths are exact and texts share nothing."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = (str(tokenizer.decode([token])) for token in range(len(tokenizer)))
    words = [
        text for text in texts if text[:1] == " " and text[1:].isalpha() and len(tokenizer.encode(text)) == 1
    ]
    choose = random.Random(seed).choices
    found = ["".join(choose(words, k=tokens)) for _ in range(count)]
    if any(len(tokenizer.encode(text)) != tokens for text in found):
        raise SystemExit(f"The tokenizer of {model} merges words, so the texts' lengths are not exact.")
    return found


def write_rows(file: Path, rows: list[dict[str, str]]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def rlhf_train(folder: Path, recipe: Mapping[str, object]) -> list[str]:
    """The command that runs this recipe, which it saves in that folder."""
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return [sys.executable, "-m", "rlhf", "train", str(folder / "recipe.yaml")]


def random_reward() -> float:
    """Never ties, so that no episode can be skipped."""
    return random.random()
