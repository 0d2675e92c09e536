"""GRPO, ARPO and SPEAR on one sparse task, with the same fresh episodes, rate and seeds.

A tiny random model must open 8 locks. Each has its own code of 3 presses among 4 buttons, and says nothing
until the last press, so 1 attempt in 64 succeeds at first. Codes are unrelated, so none is held out.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

import rlhf

LOCKS, PRESSES, BUTTONS = 8, 3, "abcd"
STEPS, EVERY = 60, 20
METHODS: dict[str, dict[str, object]] = {
    "GRPO": {"name": "grpo", "kl_coef": 0.0},
    # Selection would spend episodes that the others do not get.
    "ARPO": {"name": "arpo", "select_tasks": 0},
    # The paper's ramp and buffer, scaled to this run.
    "SPEAR": {"name": "spear", "ramp_steps": STEPS // 3, "replay_episodes": 4},
}


class Lock:
    def reset(self, seed: int) -> str:
        self.name, self.pressed = str(seed), ""
        self.code = "".join(random.Random(seed).choices(BUTTONS, k=PRESSES))
        return self.name

    def step(self, action: str) -> tuple[str, float, bool]:
        self.pressed += action or "-"
        return self.name, float(self.pressed == self.code), len(self.pressed) == PRESSES


def save_model(folder: Path, seed: int) -> None:
    """It can say only the buttons: its other tokens have a logit far below theirs."""
    import torch
    import transformers
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    words = [*BUTTONS, *map(str, range(LOCKS))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="0"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template).save_pretrained(
        folder
    )
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        "phi", vocab_size=len(words), bos_token_id=None, eos_token_id=None, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.lm_head.bias.data[len(BUTTONS) :] = -30
    model.save_pretrained(folder)


def success_curve(folder: Path, algorithm: dict[str, object], seed: int) -> list[float]:
    seeds = f"seeds:0..{LOCKS - 1}"
    recipe = {
        "model": {"path": str(folder / "model"), "lora": None},
        "data": seeds,
        "eval": {"every": EVERY, "sets": {"locks": {"path": seeds, "samples_per_prompt": 32}}},
        "agent": {"environment": f"{__file__}:Lock", "max_turns": PRESSES},
        "algorithm": algorithm,
        "rollout": {
            "prompts_per_step": LOCKS,
            "samples_per_prompt": 8,
            "max_new_tokens": 1,
            "one_copy": True,
        },
        "train": {"steps": STEPS, "learning_rate": 1e-3, "checkpoint_every": 0},
        "tracking": {"wandb": "disabled", "episodes_per_step": 0},
        "output_dir": f"{algorithm['name']}-{seed}",
        "seed": seed,
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    metrics = rlhf.train(folder / "recipe.yaml", local=True).with_name("metrics.jsonl")
    lines = map(json.loads, metrics.read_text().splitlines())
    return [line["eval/locks/reward"] for line in lines if "eval/locks/reward" in line]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    curves: dict[str, list[list[float]]] = {name: [] for name in METHODS}
    with tempfile.TemporaryDirectory() as scratch:
        for seed in parser.parse_args().seeds:
            save_model(Path(scratch, "model"), seed)
            for name, algorithm in METHODS.items():
                curves[name].append(success_curve(Path(scratch), algorithm, seed))
    steps = [f"Step {step}" for step in range(0, STEPS + 1, EVERY)]
    print(f"| Method | {' | '.join(steps)} | At the end, by seed |\n" + "| --- " * (len(steps) + 2) + "|")
    for name, runs in curves.items():
        means = [f"{statistics.mean(each):.2f}" for each in zip(*runs, strict=True)]
        print(f"| {name} | {' | '.join(means)} | {', '.join(f'{run[-1]:.2f}' for run in runs)} |")


if __name__ == "__main__":
    main()
