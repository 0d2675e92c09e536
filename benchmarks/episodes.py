"""How a step's time grows with the turns of its episodes, apart from attention.

The model has a sliding window, so that its attention grows only linearly, and it is tiny.
"""

import json
import random
import tempfile
from pathlib import Path

import torch
import transformers

import rlhf
from benchmarks.shapes import MODEL, Shape, grpo_recipe
from benchmarks.sides import print_row

TURNS, SHAPE = (24, 240), Shape(prompt_tokens=32, response_tokens=8, prompts=1, samples=4)


async def agent(task: rlhf.Task, policy: rlhf.Policy, turns: int) -> None:
    messages = task.messages
    for _ in range(turns):
        turn = await policy.chat(messages)
        messages += [
            turn.message,
            {"role": "user", "content": f"It returned {random.randrange(1000, 9999)}."},
        ]


def save_model(folder: Path) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "sliding_window": 128}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model("mistral", vocab_size=len(tokenizer), **sizes, **heads)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def seconds(folder: Path, model: str, turns: int, append_only: bool) -> list[float]:
    """Of the whole of a second step, of its generating and of its learning."""
    recipe = grpo_recipe(folder, model, SHAPE, steps=2)
    recipe["data"]["chat_template"] = "auto"
    recipe["agent"] = {"function": f"{__file__}:agent", "options": {"turns": turns}, "max_turns": turns}
    recipe["agent"]["append_only"] = append_only
    recipe |= {"output_dir": f"{turns}-{append_only}", "tracking": {"wandb": "disabled"}}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    with (rlhf.train(folder / "recipe.yaml", local=True).parent / "metrics.jsonl").open() as lines:
        last = json.loads(list(lines)[-1])
    if last["rollout/turns"] != turns:
        raise SystemExit(f"The episodes had {last['rollout/turns']} turns, and not {turns}.")
    return [last[f"time/{phase}"] for phase in ("step", "rollout", "update")]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        model = save_model(Path(name, "model"))
        found = {way: [seconds(Path(name), model, n, way) for n in TURNS] for way in (False, True)}
    print_row("`append_only`", "Step", "Generating", "Learning", is_header=True)
    for way, (short, long) in found.items():
        print_row(
            way, *(f"{a:.2f} s to {b:.2f} s ({b / a:.1f} times)" for a, b in zip(short, long, strict=True))
        )


if __name__ == "__main__":
    main()
