"""Writes data/: a tiny random model, text to pretrain it on, and chains to train and test on.

A quarter of the worked lines in that text are wrong, which leaves RL something to mend. The rest of it
is stories from a Markov chain, which RL has no use for and may forget.
"""

import itertools
import json
import random
from collections.abc import Iterable
from functools import reduce
from pathlib import Path

import torch
import transformers
from chains import LENGTH, NUMBERS, OPERATIONS, apply, steps_of
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

FOLDER = Path(__file__).with_name("data")
WRONG_SHARE = 0.25
STORY_WORDS = [first + second for first in "bdfgklmnprst" for second in ("a", "e", "o", "u")]
TEMPLATE = (
    "<s>{% for message in messages %}"
    "{{ message.content }} {{ 'gives' if message.role == 'user' else '</s>' }} {% endfor %}"
)
dice = random.Random(0)
FOLLOWERS = {word: dice.sample(STORY_WORDS, 4) for word in STORY_WORDS}


def worked(prompt: str, in_turns: bool) -> str:
    (start, steps), lines = steps_of(prompt), []
    number = start
    for step in steps:
        right = apply(number, step)
        result = dice.choice([n for n in NUMBERS if n != right]) if dice.random() < WRONG_SHARE else right
        lines.append(f"{step} gives {result}" if in_turns else f"{number} {step} is {result}")
        number = result
    return f"{start} {' </s> '.join(lines)}" if in_turns else f"{prompt} gives " + " \n ".join(lines)


def story() -> str:
    words = [dice.choice(STORY_WORDS)]
    while len(words) < 16:
        words += dice.choices(FOLLOWERS[words[-1]], weights=(8, 4, 2, 1))
    return " ".join(words)


def save_model(folder: Path) -> None:
    words = ["<s>", "</s>", "<unk>", "\n", "is", "gives", "story", *NUMBERS, *OPERATIONS, *STORY_WORDS]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(" +"), "removed")
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    specials = {"bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=TEMPLATE, **specials
    ).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=len(words), bos_token_id=0, eos_token_id=1, initializer_range=0.05, **sizes
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def write(name: str, rows: Iterable[dict[str, str]]) -> None:
    (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    steps = [f"{operation} {number}" for operation in OPERATIONS for number in NUMBERS]
    chains = [" ".join(parts) for parts in itertools.product(NUMBERS, *[steps] * LENGTH)]
    dice.shuffle(chains)
    test, train, seen = chains[:512], chains[512:4608], chains[4608:]
    save_model(FOLDER / "model")
    for name, prompts in (("test", test), ("train", train)):
        write(name, ({"prompt": p, "answer": reduce(apply, steps_of(p)[1], p.split()[0])} for p in prompts))
    texts = [worked(prompt, in_turns=index % 3 == 0) for index, prompt in enumerate(seen * 3)]
    write("pretraining", ({"text": text} for text in texts + [f"story gives {story()}" for _ in range(6000)]))
    write("stories-train", ({"prompt": "story", "completion": story()} for _ in range(1000)))
    # pretrain.yaml reads these, and it uses no template.
    write("stories-test", ({"prompt": "story gives ", "completion": story()} for _ in range(256)))


if __name__ == "__main__":
    main()
