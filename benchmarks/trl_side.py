"""Trains with TRL's GRPOTrainer, and writes a metrics.jsonl with the keys that rlhf writes."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import shapes


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.perf_counter())

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.perf_counter())


def reward(completions: list[str], **_: Any) -> list[float]:
    return [shapes.random_reward() for _ in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("output", type=Path)
    for count in ("response_tokens", "steps", "microbatch"):
        parser.add_argument(count, type=int)
    arguments = parser.parse_args()
    config = GRPOConfig(
        output_dir=str(arguments.output),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=arguments.microbatch,
        gradient_accumulation_steps=shapes.PROMPTS * shapes.SAMPLES // arguments.microbatch,
        num_generations=shapes.SAMPLES,
        max_completion_length=arguments.response_tokens,
        generation_kwargs={"min_new_tokens": arguments.response_tokens},
        beta=0.0,
        loss_type="grpo",
        learning_rate=shapes.LEARNING_RATE,
        max_steps=arguments.steps,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    timer = StepTimer()
    trainer = GRPOTrainer(
        model=arguments.model,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list(
            [json.loads(line) for line in arguments.prompts.read_text().splitlines()]
        ),
        peft_config=LoraConfig(r=shapes.LORA_RANK, lora_alpha=shapes.LORA_ALPHA, target_modules="all-linear"),
        callbacks=[timer],
    )
    trainer.train()
    with (arguments.output / "metrics.jsonl").open("w") as file:
        for step, log in enumerate(trainer.state.log_history[: arguments.steps], start=1):
            line = {
                "step": step,
                "time/step": timer.ends[step] - timer.ends[step - 1],
                "rollout/response_tokens": log["completions/mean_length"],
                "policy/grad_norm": log["grad_norm"],
            }
            file.write(json.dumps(line) + "\n")


if __name__ == "__main__":
    main()
