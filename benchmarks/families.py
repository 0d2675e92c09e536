"""Times a GRPO step beside TRL's GRPOTrainer on a vision model and on a hybrid one, on the CPU."""

import argparse
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.shapes import MODEL, Shape, grpo_recipe, random_texts, write_rows
from benchmarks.sides import fastest_microbatch, print_row, run_rlhf, run_trl

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MakeRecipe = Callable[[Shape, int], dict[str, Any]]  # for so many steps


def save_hybrid(folder: Path) -> str:
    """A Qwen3.5 of 142M random weights, with three gated delta layers to each of attention."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 768, "intermediate_size": 2560, "num_hidden_layers": 12}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 128}
    linear = {"linear_num_key_heads": 6, "linear_num_value_heads": 6}
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model("qwen3_5_text", **sizes, **heads, **linear, **ids)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def vision_recipe(folder: Path, shape: Shape, steps: int) -> dict[str, Any]:
    """Every prompt has an image of its own, so no step gains from an earlier one's."""
    recipe, random = grpo_recipe(folder, MODEL, shape, steps), np.random.default_rng(0)
    texts = random_texts(MODEL, shape.prompt_tokens, steps * shape.prompts)
    rows = [{"prompt": text, "image": str(folder / f"{n}.png")} for n, text in enumerate(texts)]
    for row in rows:
        Image.fromarray(random.integers(256, size=(256, 256, 3), dtype=np.uint8)).save(row["image"])
    write_rows(Path(recipe["data"]["train"]), rows)
    recipe["model"] |= {"path": VISION_MODEL, "processor_kwargs": {"do_image_splitting": False}}
    recipe["data"]["chat_template"] = True
    return recipe


def compare(scratch: Path, make: MakeRecipe, shape: Shape, sizes: list[int]) -> list[object]:
    tokens = shape.response_tokens
    size, tried = fastest_microbatch(scratch, make(replace(shape, prompts=1), 1), sizes)
    trl = run_trl(scratch, make(shape, 1), [size])[0].having_sampled(tokens)
    ours = [
        run_rlhf(scratch, make(shape, 3), "--local", *more).having_sampled(tokens)
        for more in ([], ["rollout.one_copy=true"])
    ]
    ratios = [
        f"{e} ({trl.seconds / e.seconds:.1f} times as fast, {e.peak_bytes / trl.peak_bytes:.2f})"
        for e in ours
    ]
    return [f"{trl} at {size}", *ratios, tried]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("vision", "hybrid"))
    only = parser.parse_args().only
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print_row("Model", "TRL", "`--local`", "One copy", "TRL's micro-batches, on one prompt", is_header=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if only != "hybrid":
            print_row("SmolVLM", *compare(scratch, partial(vision_recipe, scratch), Shape(16, 16), [2, 4, 8]))
        if only != "vision":
            make = partial(grpo_recipe, scratch, save_hybrid(scratch / "hybrid"))
            print_row("Qwen3.5", *compare(scratch, make, Shape(512, 32), [1, 2, 4]))


if __name__ == "__main__":
    main()
