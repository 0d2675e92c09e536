"""A weight sync of a 1 GiB model from a learner to a native generator, on Ray, beside a bare broadcast.

The model is a Llama with random weights in fp32. The routes take turns, and the median of each is reported.
"""

import argparse
import asyncio
import re
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.shapes import MODEL
from rlhf.cluster.colocation import ColocationScheduler
from rlhf.cluster.group import ResourceSpec, Runtime
from rlhf.cluster.supervisor import WorkerSupervisor
from rlhf.cluster.weight_links import WeightLinks
from rlhf.cluster.weight_sync import WeightSync
from rlhf.generation.generator import load_generator
from rlhf.generation.interface import EngineSpec
from rlhf.learning.learner import Learner
from rlhf.models.role import RoleSpec
from rlhf.recipe.cluster import ClusterSettings
from rlhf.recipe.models import ModelSettings
from rlhf.recipe.rollout import RolloutSettings
from rlhf.recipe.train import TrainSettings
from rlhf.training.launch import open_runtime

SIZES: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 13,
    "num_attention_heads": 16,
}


class Bare:
    def __init__(self, size: int) -> None:
        self._bytes = torch.ones(size, dtype=torch.uint8)

    def broadcast(self) -> None:
        distributed.broadcast(self._bytes, 0)


def memory(_: object, field: str) -> int:
    """Reads a figure of the worker's process, and resets its peak."""
    (kib,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    Path("/proc/self/clear_refs").write_text("5")
    return int(kib) * 1024


def touch(role: Learner) -> None:
    """Weights that are mapped from a file count as memory only once they have been read."""
    sum(float(each.detach().sum()) for each in role.roles["policy"].body.values())


def save_model(folder: str) -> int:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **SIZES))
    model.save_pretrained(folder)
    return sum(each.nbytes for each in model.parameters())


async def measure(runtime: Runtime, folder: str, size: int, bucket: int, repeats: int) -> None:
    spec = RoleSpec("policy", ModelSettings(path=folder, lora=None), ("logprobs",), TrainSettings())
    engine, alone = EngineSpec("native", spec, RolloutSettings(), 64), ResourceSpec(overlaps=True)
    learner, generator, bare = await asyncio.gather(
        runtime.start("policy", alone, Learner, [spec], TrainSettings(), 1.0, 0),
        runtime.start("generator", alone, load_generator, engine),
        runtime.start("bare", ResourceSpec(workers=2, collective=True), Bare, size),
    )
    sync = partial(
        WeightSync, learner, "policy", ColocationScheduler(), [WorkerSupervisor(generator)], bucket
    )
    direct = sync("as_held", links := WeightLinks(learner, 1, False, 600, print))
    routes: dict[str, Callable[[], Awaitable[None]]] = {
        "Bare gloo broadcast": partial(bare.call, Bare.broadcast),
        "Direct": partial(direct.send, 0),
        "Object store": partial(sync("as_held").send, 0),
    }
    await learner.call(touch)
    await links.connect(0, generator)
    await routes["Object store"]()  # the generator's weights are mapped from a file until they are written
    before = [await each.call(memory, "VmRSS") for each in (learner, generator)]
    for _ in range(2):
        await direct.send(0)
    peaks = [await each.call(memory, "VmHWM") for each in (learner, generator)]
    seconds: dict[str, list[float]] = {name: [] for name in routes}
    for _ in range(repeats):
        for name, route in routes.items():
            start = time.perf_counter()
            await route()
            seconds[name].append(time.perf_counter() - start)
    assert links.work
    print(f"{size / 2**30:.2f} GiB in buckets of {bucket >> 20} MiB.")
    print("| Route | Seconds | Over direct |\n| --- | --- | --- |")
    for name, times in seconds.items():
        median = statistics.median(times)
        print(f"| {name} | {median:.2f} | {median / statistics.median(seconds['Direct']):.2f} |")
    extra = [(peak - held) / bucket for peak, held in zip(peaks, before, strict=True)]
    print(f"Direct, in extra buckets: {extra[0]:.2f} on the learner, {extra[1]:.2f} on the generator.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bucket-mib", type=int, default=int(ClusterSettings().bucket_mib))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        size = save_model(folder)
        with open_runtime(ClusterSettings(), [ResourceSpec()], 600, print) as runtime:
            asyncio.run(measure(runtime, folder, size, arguments.bucket_mib << 20, arguments.repeats))


if __name__ == "__main__":
    from benchmarks import sync  # so that the workers find this module's functions by name

    sync.main()
