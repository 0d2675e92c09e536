"""Judges a run of circles.yaml with stock transformers and peft alone.

The figure is the share of right replies among 8 samples for each held-out picture.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import torch
from circles import QUESTION, counted
from peft import AutoPeftModel
from PIL import Image
from transformers import AutoProcessor

SAMPLES = 8


@torch.inference_mode()
def replies_to(model: Any, processor: Any, file: Path) -> dict[str, list[str]]:
    """Those of the starting model and of the trained one."""
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=[text], images=[[Image.open(file)]], return_tensors="pt")
    # The tower is frozen, so both take the same features.
    image = model.get_image_features(inputs.pop("pixel_values"), inputs.pop("pixel_attention_mask"))

    def sample() -> list[str]:
        settings = {"do_sample": True, "top_k": 0, "max_new_tokens": 10, "num_return_sequences": SAMPLES}
        tokens = model.generate(**inputs, mm_encoder_outputs={"image": type(image)(**image)}, **settings)
        return processor.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    with model.disable_adapter():
        before = sample()
    return {"before": before, "after": sample()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("final", help="the run's final/")
    final, data = parser.parse_args().final, Path(__file__).with_name("data")
    model = AutoPeftModel.from_pretrained(final, dtype=torch.float32).eval()
    processor = AutoProcessor.from_pretrained(final, do_image_splitting=False)
    rows = [json.loads(line) for line in (data / "test.jsonl").read_text().splitlines()]
    torch.manual_seed(0)
    replies = [replies_to(model, processor, data / row["image"]) for row in rows]
    # All rows ask the same, so giving a row another's image is giving it that image's replies.
    shuffles = [random.Random(seed).sample(replies, len(replies)) for seed in range(20)]
    for name, when, orders in (
        ("before", "before", [replies]),
        ("after", "after", [replies]),
        ("after, with the images shuffled", "after", shuffles),
    ):
        pairs = [pair for order in orders for pair in zip(rows, order, strict=True)]
        marks = [counted(reply, row["answer"]) for row, own in pairs for reply in own[when]]
        print(f"{name}: {sum(marks) / len(marks):.2f}")


if __name__ == "__main__":
    main()
