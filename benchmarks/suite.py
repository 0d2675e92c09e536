"""The recipes of recipes/suite/ on real models, each beside its baseline. A row is a mean over seeds."""

import json
import re
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import StringIO
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import rlhf
from benchmarks.sides import parse_runs, print_row

RECIPES = Path(__file__).parents[1] / "recipes/suite"
SCRIPTED = "scripted"  # in place of an override: lessons come from `scripted_lesson`
AT_RANDOM = "experience.retriever=random"
# A recipe's name may be followed by overrides.
RUNS = (
    *("loop", "arpo", "arpo algorithm.replay=null", "spear"),
    *("ppo", "archer"),
    *("grpo", "text_mix", "gere", "recap"),
    *("memento", f"memento {AT_RANDOM}", "rememberer", f"rememberer {AT_RANDOM}"),
    *("reme", f"reme {SCRIPTED}", f"reme {SCRIPTED} {AT_RANDOM}"),
    *("inspo", "inspo_frozen"),
)
FORGETTING = ("grpo", "text_mix", "gere", "recap")


def scripted_lesson(request: str) -> str:
    """It knows no color. It restates what the request's own first attempt shows, and grades all as good."""
    if request.startswith("When:"):
        return "10"
    thing = re.search(r"[Mm]y (\w+)", request)
    color = re.search(r"succeeded:.*?assistant:.*?(red|blue|green|black)", request.lower(), re.DOTALL)
    return f"When: {thing[1]}\nLesson: The {thing[1]} is {color[1]}." if thing and color else "No lesson."


class ScriptedWriter(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        message = {"content": scripted_lesson(body["messages"][0]["content"])}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def scripted_writer() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedWriter) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"writer={{url: 'http://127.0.0.1:{server.server_port}/v1', model: scripted}}"
        server.shutdown()


def story_loss(model: str | Path) -> float:
    stories = str(RECIPES / "data/stories-test.jsonl")
    recipe = {"model": str(model), "algorithm": "sft", "data": stories, "eval": {"sets": {"test": stories}}}
    return rlhf.evaluate(recipe, local=True)["test"]["sft/loss"]


def run(line: str, seed: int) -> tuple[list[float], dict[str, float]]:
    """The held-out reward at each evaluation, and what else the run is judged by."""
    name, *overrides = line.split()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()), scripted_writer() as writer:
        overrides = [writer if each == SCRIPTED else each for each in overrides]
        overrides += [f"seed={seed}", f"output_dir={folder}/run"]
        final = rlhf.train(RECIPES / f"{name}.yaml", overrides, local=True)
        lines = list(map(json.loads, final.with_name("metrics.jsonl").read_text().splitlines()))
        others = {key: each for key, each in lines[-1].items() if re.match("inspo/|experience/rec", key)}
        if name in FORGETTING:
            start = rlhf.read_run(final).recipe["model"]["path"]
            others["rise in the loss on stories"] = story_loss(final) - story_loss(start)
        return [each["eval/test/reward"] for each in lines if "eval/test/reward" in each], others


def main() -> None:
    arguments = parse_runs(__doc__, RUNS)
    print_row("Recipe", "Each evaluation", "At the end, by seed", "Others", is_header=True)
    with ProcessPoolExecutor(arguments.processes, get_context("spawn")) as pool:
        pending = {
            line: [pool.submit(run, line, seed) for seed in arguments.seeds] for line in arguments.runs
        }
        for line, futures in pending.items():
            curves, others = zip(*(each.result() for each in futures), strict=True)
            print_row(
                line,
                ", ".join(f"{fmean(each):.2f}" for each in zip(*curves, strict=True)),
                ", ".join(f"{each[-1]:.2f}" for each in curves),
                ", ".join(f"{key} {fmean(each.get(key, 0) for each in others):.3g}" for key in others[0]),
            )


if __name__ == "__main__":
    main()
