import json
import re
import sys

import numpy as np
import pytest

import rlhf
from rlhf import storage
from rlhf.episode import Episode
from rlhf.errors import InputError
from rlhf.tracking.episode_lines import episode_line
from rlhf.tracking.files import RunLog
from rlhf.tracking.report import page, write_report
from rlhf.tracking.token_texts import TokenTexts
from tests import tiny
from tests.browser import CHROMIUM, open_browser
from tests.helpers import episode_of, need, reply_of, run_command, write_lines

HOSTILE = "</script><script>alert(1)</script><!--<img src=x onerror=alert(2)>$data"
TOKENIZER = tiny.make_tokenizer(sorted({*tiny.CHARACTERS, *HOSTILE, "\x1b", "\u202e"}))
TEXTS = TokenTexts(TOKENIZER)


def line_of(reply, group, sample, advantage=1.0):
    prompt, reply = (TOKENIZER.encode(text, add_special_tokens=False) for text in (f"q{group}:", reply))
    episode = episode_of(prompt, reply_of(reply), group, sample, reward=advantage)
    episode.advantages = np.full(len(reply), advantage, np.float32)
    episode.old_logprobs = np.full(len(reply), -3.25, np.float32) if advantage > 0 else None
    episode.sequences[0].versions[-1] = 4
    return episode_line(episode, TEXTS)


def make_run(folder, rewards, with_episodes=True):
    storage.make_folder(folder)
    log = RunLog(folder)
    times = {"time/step": 10, "time/rollout": 5, "time/update": 3, "time/transfer": 0.5, "time/eval": 7}
    failed = Episode("task", 1, 2, [{"role": "user", "content": "\ud800"}], error=HOSTILE)
    for step, reward in enumerate(rewards, 1):
        log.write_metrics(step, {"reward/mean": reward, f"{HOSTILE}\ud800": 1, "__proto__": 2, **times})
        if with_episodes:
            first = [line_of(f"step {step}", 0, 0), line_of("no", 0, 1, advantage=-1)]
            second = [line_of(HOSTILE, 1, 0), line_of("\x1b\u202e", 1, 1), episode_line(failed, TEXTS)]
            log.write_episodes(step, first + second)
    return str(folder)


def data_of(file):
    return json.loads(re.search('type="application/json">(.*?)</script>', file.read_text())[1])


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    need(CHROMIUM, "Chromium is not installed")
    with open_browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def shown(browser, tmp_path):
    runs = [
        make_run(tmp_path / "a/run", [0.1, 0.2, float("nan"), 0.4]),
        make_run(tmp_path / "<b>\u202e/run", [0.5, 0.6], with_episodes=False),
    ]
    write_report(runs, tmp_path / "report.html")
    browser.open(tmp_path / "report.html")
    yield browser
    assert browser.problems == []
    assert len(browser.seen("Network.requestWillBeSent")) == 1


def test_curves_compare_runs_and_times_add_up(shown):
    chart = "#key-charts [data-metric='reward/mean']"
    assert shown.all(f"{chart} path", "node.getAttribute('d').replace(/[^ML]/g, '')") == ["MLM", "ML"]
    shown.point_at(f"{chart} .plot", across=0.42)
    assert shown.all("#tooltip > *") == ["step 2", "a/run0.2", r"<b>\u202e/run0.6"]
    shown.click("#runs label:last-child")
    shown.all(f"{chart} .plot", "node.focus()")
    for key in ("End", "ArrowLeft"):
        shown.press(key)
    assert shown.all("#tooltip > *") == ["step 3", "a/runnot finite"] and len(shown.all(f"{chart} path")) == 1
    shown.enter("#smoothing", 0.5)
    assert shown.all(f"{chart} path", "node.getAttribute('class')") == ["raw", "curve"]
    totals = ["rollout20 s50%", "update12 s30%", "transfer2 s5%", "other6 s15%", "eval28 sapart"]
    assert shown.all(".time tr") == totals
    shown.enter("#filter", "SCRIPT")
    assert shown.all("#sections figure:not([hidden]) figcaption") == [HOSTILE + r"\ud800"]

    (light,) = shown.all("body", "getComputedStyle(node).backgroundColor")
    shown.click("#theme")
    assert shown.all("body", "getComputedStyle(node).backgroundColor") != [light]


def test_episodes_are_browsed_and_model_text_stays_text(shown, tmp_path):
    def tints():
        return shown.all("#cards .text > :first-child", "node.style.background.match(/--[\\w-]+|$/)[0]")

    assert shown.all("#episodes .text") == ["q0:", "step 4", "no"]
    assert tints() == ["--advantage-high", "--advantage-low"]
    shown.press("c")
    assert tints() == ["--gap-low", ""]
    shown.click("#colouring label")
    assert len(shown.all("#episodes .masked")) == len("step 4no")
    shown.point_at("#cards .text > :last-child")
    assert shown.all("#tooltip b") == ["1", "-3", "-0.25", "4"]
    shown.press("[")
    assert shown.all("#cards .text") == ["step 3", "no"]
    shown.press(".")
    assert shown.all("#cards .text") == [HOSTILE, r"\x1b\u202e", r"\ud800"]
    assert shown.all(".error") == [HOSTILE] and shown.all(".reward") == ["reward 1", "reward 1", "unscored"]
    assert len(shown.all("script, img")) == 2
    assert shown.evaluate("try { document.body.innerHTML = 'x' } catch (error) { error.name }") == "TypeError"
    shown.events[:] = [each for each in shown.events if "TrustedHTML" not in str(each)]
    shown.enter("#run", r"<b>\u202e/run")
    assert shown.all("#cards > *") == [] and "no episodes" in shown.all("#episodes-note")[0]

    shown.open(tmp_path / "report.html", width=360)
    assert shown.all("html", "node.scrollWidth - node.clientWidth") == [0]


def test_a_long_run_is_sampled_and_the_page_says_so(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_EPISODE_BYTES", 50_000)
    write_lines(tmp_path / "metrics.jsonl", *({"step": n, "reward/mean": n} for n in range(1, 5001)))
    (tmp_path / "episodes").mkdir()
    lines = "".join(line_of("a" * 100, n // 2, n % 2) for n in range(8))
    for step in range(1, 102):
        (tmp_path / f"episodes/step-{step:06d}.jsonl").write_text(lines)
    write_report([str(tmp_path)], file := tmp_path / "report.html")
    (run,) = data_of(file)["runs"]
    assert run["curves"][0]["values"] == list(range(3, 5000, 5)) and file.stat().st_size < 100_000
    assert [each["step"] for each in run["episodes"]["steps"]] == [1, 13, 26, 39, 51, 63, 76, 101]
    browser.open(file)
    assert "mean of up to 5 steps" in browser.all("#curves-note")[0]
    assert "8 of the run's 101 steps, and 2 of the 8 episodes" in browser.all("#episodes-note")[0]


def test_an_offline_stage_and_a_run_without_steps_are_shown(browser, tmp_path, offline):
    (tmp_path / "metrics.jsonl").touch()
    write_report(
        [str(tmp_path), str(offline("reward_model", "train.steps=1").parent)], tmp_path / "report.html"
    )
    browser.open(tmp_path / "report.html")
    assert browser.problems == [] and "ranking/accuracy" in browser.all("#key-charts figcaption")
    assert browser.all("#cards h3 :is(.better, .worse, .reward)") == ["chosen", "rejected"]
    assert re.fullmatch(r"user: what is .*\n\nassistant: \d+", browser.all("#cards .text")[0])
    assert browser.all("#runs .note")[1].endswith("step 1 of 1")


def test_a_killed_run_at_a_url_is_read_up_to_its_last_whole_line(tmp_path):
    url = make_run(folder := storage.as_path(f"memory://{tmp_path.name}/run"), [0.1, 0.2])
    for name in ("metrics.jsonl", "episodes/step-000002.jsonl"):
        (folder / name).write_text((folder / name).read_text()[:-9])
    write_report([url, f"{url}/"], tmp_path / "new/report.html")
    (run,) = data_of(tmp_path / "new/report.html")["runs"]
    assert run["curves"][0]["values"] == [0.1]
    assert [each["written"] for each in run["episodes"]["steps"]] == [5, 4]


def test_only_runs_are_read_and_only_reports_replaced(tmp_path):
    run, file = make_run(tmp_path / "run", [0.1]), tmp_path / "report.html"
    with pytest.raises(InputError, match=rf"is not a run.*Did you mean {re.escape(run)}\?"):
        write_report([str(tmp_path)], file)
    for _ in range(2):
        write_report([run], file)
    file.write_text("<!doctype html>\nmine")
    for destination in (file, tmp_path):
        with pytest.raises(InputError, match="is not a report"):
            write_report([run], destination)
    assert file.read_text().endswith("mine")
    storage.append(tmp_path / "run/metrics.jsonl", "[]\n")
    with pytest.raises(InputError, match=r"metrics\.jsonl line 2 is not"):
        write_report([run], tmp_path / "other.html")


def test_instructions_are_shown_with_their_weights(browser, tmp_path):
    run = make_run(tmp_path / "run", [0.5], with_episodes=False)
    population = [
        {"id": 0, "text": "Be brief.", "weight": None, "chance": 0.25},
        {"id": 3, "text": HOSTILE, "weight": 0.5, "chance": 0.75},
    ]
    (checkpoint := tmp_path / "run/checkpoints/step-000001").mkdir(parents=True)
    (checkpoint / "guide.inspo.state.json").write_text(json.dumps({"population": population}))
    write_report([run], tmp_path / "report.html")
    browser.open(tmp_path / "report.html")
    assert browser.all("#population td")[:4] == [HOSTILE, "0.5", "0.75", "Be brief."]
    assert browser.problems == []


def test_the_report_needs_no_model_library():
    program = "import sys, rlhf.tracking.report; print({'torch', 'transformers', 'wandb'} & {*sys.modules})"
    assert run_command([sys.executable, "-c", program]).stdout == "set()\n"


def test_evaluations_answers_and_the_recipes_differences_are_shown(browser, settings, tmp_path):
    tests = [{"prompt": f"what is {n}?", "answer": HOSTILE if n == 0 else str(n)} for n in range(8)]
    settings |= {"data": tests[:3], "eval": {"every": 2, "sets": {"test": tests}}}
    run = rlhf.read_run(rlhf.train(settings, local=True))
    forking = [f"train.resume={run.checkpoints[2]}", "output_dir=fork", "train.learning_rate=0.02"]
    rlhf.train(settings, forking, local=True)
    write_report(["run", "fork"], tmp_path / "report.html")
    browser.open(tmp_path / "report.html")
    assert browser.all("#differences tr:nth-child(2) > *") == ["train.learning_rate", "0.01", "0.02"]
    assert browser.all("#runs .note")[1].endswith("forked from run at step 2")
    assert browser.all("#shared .facts b")[0] in [each["answer"] for each in tests]
    browser.enter("#before", "2")
    before, after = ([each["reward"] for each in run.episodes(step, evaluation="test")] for step in (2, 4))
    changes = np.subtract(after, before)
    counts = {"all": 8, "better": sum(changes > 0), "worse": sum(changes < 0), "unchanged": sum(changes == 0)}
    assert browser.all("#change option") == [f"{name} ({count})" for name, count in counts.items()]
    assert HOSTILE in browser.all("#tasks td:first-child b")
    browser.enter("#change", f"better ({counts['better']})")
    shown = list(map(float, browser.all("#tasks td:last-child")))
    assert shown and shown == pytest.approx(sorted(changes[changes > 0], reverse=True), abs=1e-3)
    assert browser.problems == []
