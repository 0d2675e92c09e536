"""Whole runs with images: every stage, agents, rewards, and what the run leaves to look at."""

import json
import re
from collections import Counter

import numpy as np
import pytest

from rlhf.cli import main
from rlhf.models.vision import tower
from rlhf.tracking.report import write_report
from tests.browser import CHROMIUM, open_browser
from tests.helpers import episodes_of, need, train, write_lines
from tests.tiny_vision import picture

CODE = '''
import base64, io, json, pathlib
import openai
from PIL import Image

HERE = pathlib.Path(__file__).parent

def by_width(response, images):
    return images[0].width + sum(map(str.isdigit, response)) / 100

class Screens:
    def reset(self, seed):
        self.turn = 0
        return [Image.open(HERE / f"{seed % 4}.png"), "go"]

    def step(self, action):
        self.turn += 1
        part = {"type": "image", "path": str(HERE / f"{4 + self.turn}.png")}
        return [{"role": "user", "content": [part]}], sum(map(str.isdigit, action)), self.turn == 3

def look():
    """Shows the screen."""
    return ["here", Image.open(HERE / "5.png")]

async def looker(task, policy):
    first = await policy.chat(task.messages)
    result = {"role": "tool", "content": look()}
    second = await policy.chat([*task.messages, first.message, result])
    return sum(map(str.isdigit, second.content))

async def client(task, policy):
    url = "data:image/png;base64," + base64.b64encode((HERE / "6.png").read_bytes()).decode()
    asked = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    async with policy.endpoint() as (address, key):
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=address, api_key=key, http_client=direct) as client:
            for refused in (address + "/a.png", str(HERE / "6.png")):
                sent = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": refused}}]}]
                try:
                    await client.chat.completions.create(model="m", messages=sent)
                    raise SystemError("an address or a path was read")
                except openai.BadRequestError:
                    pass
            reply = await client.chat.completions.create(model="m", messages=asked)
    return sum(map(str.isdigit, reply.choices[0].message.content))
'''


@pytest.fixture
def seeing(recipe, model_folder, monkeypatch):
    """`recipe` with a vision model, and one question about seven images of different widths."""
    monkeypatch.chdir(recipe.parent)
    for n in range(8):
        recipe.with_name(f"{n}.png").write_bytes(picture(n, (16 + 8 * n, 16)))
    write_lines(
        recipe.with_name("train.jsonl"), *({"prompt": "what?", "image": f"{n}.png"} for n in range(7))
    )
    write_lines(recipe.with_name("test.jsonl"), {"prompt": "what?", "image": "7.png"})
    recipe.with_name("seeing.py").write_text(CODE)
    settings = json.loads(recipe.read_text())
    settings["model"]["path"], settings["train"]["steps"] = str(model_folder("qwen3_5_vl")), 2
    recipe.write_text(json.dumps(settings))
    return recipe


@pytest.fixture
def tower_passes(monkeypatch):
    passes, compute = Counter(), tower.Tower._compute

    def counted(self, media, **options):
        passes[media.hash] += 1
        return compute(self, media, **options)

    monkeypatch.setattr(tower, "_SHARED", tower._Cache())
    monkeypatch.setattr(tower.Tower, "_compute", counted)
    return passes


def assert_learns(lines):
    assert all(e["policy/logprob_gap"] < 1e-4 and e["policy/grad_norm"] > 0 for e in lines if e["step"])


def test_a_reward_sees_the_image_and_so_do_the_report_and_wandb(seeing, tmp_path, tower_passes):
    settings = "rewards=[{function: 'seeing.py:by_width'}]", "tracking.wandb=offline", "algorithm=ppo"
    assert_learns(train(seeing, *settings))
    assert list(tower_passes.values()) == [1] * 7  # for the sampler, the policy, the reference and the critic
    for episode in episodes_of(seeing, 1):
        (name,) = episode["messages"][0]["images"]
        n = int(episode["reward"] - 16) // 8
        assert (tmp_path / "run/episodes" / name).read_bytes() == (tmp_path / f"{n}.png").read_bytes()
    table = json.loads(next(tmp_path.glob("run/wandb/offline-run-*/files/media/table/**/*.json")).read_text())
    assert "images" in table["columns"]

    need(CHROMIUM, "Chromium is not installed")
    write_report([str(tmp_path / "run")], tmp_path / "report.html")
    with open_browser(tmp_path / "profile") as browser:
        browser.open(tmp_path / "report.html")
        widths = browser.all("img", "node.naturalWidth")
        assert widths and set(widths) <= set(range(16, 72, 8)) and browser.problems == []


@pytest.mark.parametrize(
    ("agent", "images"),
    [
        ("environment: 'seeing.py:Screens'", 3),
        ("function: 'seeing.py:looker'", 2),
        ("function: 'seeing.py:client'", 1),
    ],
)
def test_an_agents_images_pass_the_tower_once_for_all_samples_and_turns(seeing, tower_passes, agent, images):
    assert_learns(
        train(seeing, f"agent={{{agent}}}", "rewards=[]", "algorithm=arpo", "algorithm.select_tasks=0")
    )
    assert set(tower_passes.values()) == {1}
    for episode in episodes_of(seeing, 2):
        assert episode["error"] is None and len(episode["sequences"][-1]["media"]) == images


def test_replayed_episodes_keep_their_images_through_a_checkpoint(seeing, tmp_path):
    settings = "algorithm=spear", "agent={environment: 'seeing.py:Screens'}", "rewards=[]", "train.steps=4"
    unbroken = train(seeing, *settings, f"output_dir={tmp_path / 'unbroken'}")
    train(seeing, *settings, "train.steps=2")
    resumed = train(seeing, *settings)
    assert resumed[-1]["policy/grad_norm"] == pytest.approx(unbroken[-1]["policy/grad_norm"], rel=1e-3)


@pytest.mark.parametrize("stage", ["sft", "dpo", "reward_model"])
def test_an_offline_stage_learns_what_only_the_image_tells(seeing, tmp_path, stage):
    rows = [
        {"prompt": "what?", "image": f"{n}.png", "chosen": "ab"[n % 2], "rejected": "ba"[n % 2]}
        for n in range(4)
    ]
    for name in ("train", "test"):
        write_lines(tmp_path / f"{name}.jsonl", *rows)
    settings = json.loads(seeing.read_text()) | {
        "algorithm": stage,
        "rewards": [],
        "rollout": {"prompts_per_step": 4},
    }
    settings["eval"] = {"every": 0, "sets": {"test": "test.jsonl"}}
    (offline := tmp_path / "offline.yaml").write_text(json.dumps(settings))
    last = train(offline, "train.steps=30", "train.checkpoint_every=30", f"output_dir={tmp_path / stage}")[-1]
    # Without the images, the best is a coin's toss: ln 2 on one of the two tokens, or half the pairs.
    assert (
        last["eval/test/sft/loss"] < 0.8 * np.log(2) / 2
        if stage == "sft"
        else last[f"eval/test/{'dpo' if stage == 'dpo' else 'ranking'}/accuracy"] == 1
    )
    if stage == "reward_model":
        assert_learns(train(seeing, f"rewards=[{{model: {tmp_path / stage / 'final'}}}]"))


def test_samples_are_data_again_with_their_images(seeing, tmp_path):
    (tmp_path / "out").mkdir()
    assert main(["sample", str(seeing), "--local", "--limit", "2", "-o", str(tmp_path / "out/s.jsonl")]) == 0
    settings = f"data.train={tmp_path / 'out/s.jsonl'}", "algorithm=sft", "rollout.samples_per_prompt=1"
    train(seeing, *settings)
    assert all(each["sequences"][0]["media"] for each in episodes_of(seeing, 1))


def test_check_says_which_way_the_model_takes(seeing, model_folder, capsys):
    write_lines(seeing.with_name("text.jsonl"), {"prompt": "what?"})
    for name, expected in {
        "qwen3_5_vl": "a token tree; its recurrent layers share prefixes too; it takes images",
        "lfm2": "a token tree; its recurrent layers compute a prefix once for each sample",
        "bloom": "plain rows with no prefix sharing, because its attention cannot be replaced",
    }.items():
        data = f"data.train={seeing.with_name('text.jsonl')}", "eval=null"
        assert main(["check", str(seeing), f"model.path={model_folder(name)}", *data]) == 0
        assert re.search("runs as +(.*)", capsys.readouterr().out)[1] == expected
