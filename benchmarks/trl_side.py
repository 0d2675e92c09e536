"""Runs a GRPO, SFT or DPO recipe with TRL, and writes a metrics.jsonl with the keys that rlhf writes."""

import argparse
import inspect
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from rlhf.recipe.loading import load_recipe
from rlhf.recipe.schema import Recipe
from rlhf.user_code import load_named


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.perf_counter())

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.perf_counter())


def reward_of(recipe: Recipe) -> Callable[..., list[float]]:
    score = load_named(str(recipe.rewards[0].function), "reward")
    tokenizer, wanted = AutoTokenizer.from_pretrained(recipe.model.path), inspect.signature(score).parameters

    def reward(completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[float]:
        scores = []
        for ids, right in zip(completion_ids, answer, strict=True):
            finish = "stop" if ids[-1] == tokenizer.eos_token_id else "length"
            known = {
                "response": tokenizer.decode(ids, skip_special_tokens=True),
                "answer": right,
                "finish": finish,
            }
            scores.append(score(**{name: known[name] for name in wanted}))
        return scores

    return reward


def shared_settings(recipe: Recipe, microbatch: int, output: Path) -> dict[str, Any]:
    train, on_gpu = recipe.train, torch.cuda.is_available()
    return {
        "output_dir": str(output),
        "model_init_kwargs": {"dtype": "bfloat16" if on_gpu else "float32"},
        "use_cpu": not on_gpu,
        "bf16": on_gpu,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": microbatch,
        "gradient_accumulation_steps": recipe.rollout.episodes_per_step // microbatch,
        "learning_rate": train.learning_rate,
        "lr_scheduler_type": train.schedule,
        "adam_beta1": train.adam_beta1,
        "max_steps": train.steps,
        "seed": recipe.seed,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def lora_of(recipe: Recipe, frozen: str | None = None) -> LoraConfig:
    lora = recipe.model.lora
    assert lora is not None
    return LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear", exclude_modules=frozen)


def grpo_trainer(recipe: Recipe, rows: list[dict[str, Any]], settings: dict[str, Any]) -> Any:
    rollout, rows = recipe.rollout, [{"answer": ""} | row for row in rows]
    for row in rows if recipe.data.chat_template else ():
        row["prompt"] = [{"role": "user", "content": row["prompt"]}]
    processor, frozen = None, None
    if "image" in rows[0]:  # as in rlhf, the tower is frozen
        rows = [row | {"image": Image.open(row["image"])} for row in rows]
        processor = AutoProcessor.from_pretrained(
            recipe.model.path, padding_side="left", **recipe.model.processor_kwargs
        )
        frozen = ".*(vision_model|connector).*"
    config = GRPOConfig(
        **settings,
        num_generations=rollout.samples_per_prompt,
        max_completion_length=rollout.max_new_tokens,
        generation_kwargs={"min_new_tokens": rollout.max_new_tokens} if rollout.ignore_eos else None,
        beta=recipe.algorithm.kl_coef,
        loss_type="grpo",
        shuffle_dataset=recipe.data.shuffle,
    )
    return GRPOTrainer(
        model=recipe.model.path,
        reward_funcs=reward_of(recipe),
        args=config,
        train_dataset=Dataset.from_list(rows),
        peft_config=lora_of(recipe, frozen),
        processing_class=processor,
    )


def offline_trainer(recipe: Recipe, rows: list[dict[str, Any]], settings: dict[str, Any]) -> Any:
    """It takes the rows in the file's order, and cuts none."""
    trainer, config = (SFTTrainer, SFTConfig) if recipe.algorithm.name == "sft" else (DPOTrainer, DPOConfig)
    return trainer(
        model=recipe.model.path,
        args=config(**settings, max_length=None, train_sampling_strategy="sequential"),
        train_dataset=Dataset.from_list(rows),
        peft_config=lora_of(recipe),
    )


def train(recipe: Recipe, microbatch: int, output: Path) -> None:
    rows = list(map(json.loads, Path(str(recipe.data.train)).read_text().splitlines()))
    make = offline_trainer if recipe.algorithm.is_offline else grpo_trainer
    trainer, timer = make(recipe, rows, shared_settings(recipe, microbatch, output)), StepTimer()
    trainer.add_callback(timer)
    trainer.train()
    trainer.save_model(str(output / "final"))
    with (output / "metrics.jsonl").open("w") as file:
        for step, log in enumerate(trainer.state.log_history[: recipe.train.steps], start=1):
            line = {
                "step": step,
                "time/step": timer.ends[step] - timer.ends[step - 1],
                "rollout/response_tokens": log.get("completions/mean_length"),
                f"{recipe.algorithm.name}/loss": log["loss"],
                "policy/grad_norm": log["grad_norm"],
                "gpu_bytes": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0,
            }
            file.write(json.dumps(line) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("microbatches", type=int, nargs="+", help="episodes; there is a run for each size")
    arguments = parser.parse_args()
    for size in arguments.microbatches:
        train(load_recipe(arguments.recipe, []), size, arguments.recipe.with_name(str(size)))
