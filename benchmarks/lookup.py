"""What a step's lookups among 100,000 records cost, beside a step of the quickstart."""

import io
import json
import statistics
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

import rlhf
from benchmarks.sides import print_row
from rlhf.experience.method import PRESETS
from rlhf.experience.store import ExperienceStore
from rlhf.recipe.experience import ExperienceSettings
from rlhf.recipe.loading import load_recipe

QUICKSTART = Path(__file__).parents[1] / "recipes/quickstart.yaml"
RECORDS, STEPS = 100_000, 5


def step_seconds() -> float:
    """With no advice in its prompts, so the step is as short as it gets. The first only warms up."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        overrides = [
            f"train.steps={STEPS + 1}",
            "eval=null",
            "tracking.wandb=disabled",
            f"output_dir={folder}",
        ]
        run = rlhf.read_run(rlhf.train(QUICKSTART, overrides, local=True))
        return statistics.median(list(run.curve("time/step").values())[1:])


def fill(store: ExperienceStore, parts: int) -> None:
    """The stored vectors are random, which a search through all of them does not notice."""
    vectors = np.random.default_rng(0).standard_normal((RECORDS, parts * store.embedder.width), np.float32)
    np.save(array := io.BytesIO(), vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
    records = [{"id": n, "key": [f"Task {n}"] * parts, "text": "A reply", "value": 1} for n in range(RECORDS)]
    contents = {"embedder": store.embedder.path, "written": RECORDS, "records": records}
    store.restore({"records.json": json.dumps(contents).encode(), "vectors.npy": array.getvalue()})


def main() -> None:
    step, tasks = step_seconds(), load_recipe(QUICKSTART).rollout.prompts_per_step
    print_row("Preset", "One lookup", f"Share of a step of {step:.1f} s and {tasks} tasks", is_header=True)
    for name, preset in PRESETS.items():
        experience, seconds = preset(ExperienceSettings.model_validate({"name": name}), len), []
        fill(experience.store, 1 + experience.advises_every_turn)
        for number in range(STEPS * tasks):  # no text repeats, so each is embedded too
            start = time.perf_counter()
            assert experience.advice(f"What is {number} + 3?")
            seconds.append(time.perf_counter() - start)
        print_row(name, f"{1000 * (each := statistics.median(seconds)):.0f} ms", f"{each * tasks / step:.1%}")


if __name__ == "__main__":
    main()
