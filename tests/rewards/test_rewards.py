import asyncio
import os
import re
import signal
import time

import psutil
import pytest

from rlhf.errors import InputError
from rlhf.rewards import failures
from rlhf.rewards.scorer import Scorer, check_rewards
from tests.scoring import TASK, episodes_of, reward, score, score_with

both_callers = pytest.mark.parametrize("inline", [True, False], ids=["inline", "process"])


@both_callers
def test_arguments_come_by_name(tmp_path, inline):
    source = """
        def score(response, raw_response, prompt, answer, finish, row, episode, level, absent=5, **others):
            print("printing is harmless")
            assert (response, raw_response, finish) == ("hi", "hi<end>", "stop")
            assert (prompt, answer) == ("the prompt", "42")
            assert (row.pop("response"), episode.action_count, absent) == ("a column", 1, 5)
            return level
    """
    episodes = score([reward(tmp_path, source)], ["hi", "hi"], inline)
    assert [(episode.error, episode.reward) for episode in episodes] == [(None, 3), (None, 3)]


@both_callers
def test_components_are_weighted_and_may_not_apply(tmp_path, inline):
    (tmp_path / "beside_the_reward.py").write_text("YES = True")
    rewards = [
        reward(tmp_path, "from beside_the_reward import YES\ndef first(): return YES", "first", weight=0.5),
        reward(tmp_path, "async def second(response): return 2 if response else None", "second", id="bonus"),
        reward(tmp_path, "def third(): return 100", "third", sources=["elsewhere"]),
    ]
    both, one = score(rewards, ["x", ""], inline)
    assert (both.reward, both.components, one.reward) == (2.5, {"first": 1, "bonus": 2}, 0.5)


@both_callers
def test_a_failure_is_never_a_reward(tmp_path, inline):
    source = """
        import sys, time
        def score(response):
            try:
                time.sleep(60 * (response == "hang"))
            except Exception:
                return 0
            if response == "exit":
                sys.exit(3)
            return {"nan": float("nan"), "text": "1", "none": None, "list": [1], "fine": 1}[response]
    """
    causes = {
        "hang": "longer than 0.3 s",
        "raise": "KeyError: 'raise' (score.py, line 10)",
        "exit": "SystemExit: 3",
        "nan": "returned nan",
        "text": "not a number",
        "list": "not a number",
        "none": "returned None",
    }
    before = set(psutil.Process().children())
    *failed, fine = score([reward(tmp_path, source, timeout_seconds=0.3)], [*causes, "fine"], inline)
    for episode, cause in zip(failed, causes.values(), strict=True):
        assert episode.reward is None and cause in episode.error
    assert fine.reward == 1
    assert set(psutil.Process().children()) <= before


def test_waiting_for_a_worker_is_not_on_the_clock(tmp_path):
    source = "import os, time\ndef score(): time.sleep(0.1); return os.getpid()"
    episodes = score([reward(tmp_path, source, timeout_seconds=0.6, workers=2)], [""] * 16, inline=False)
    assert len({episode.reward for episode in episodes} - {None}) == 2
    assert not any(episode.error for episode in episodes)


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("import no_such_module", {}, "does not import: ModuleNotFoundError"),
        ("def score(:", {}, "does not import: SyntaxError"),
        ("raise SystemExit", {}, "does not import"),
        ("def scores(): ...", {}, "Did you mean 'scores'?"),
        ("def score(respons): ...", {}, "Did you mean 'response'?"),
        ("def score(): ...", {"sources": ["sum"]}, "Did you mean 'sums'?"),
        ("def score(completions, levels, **kwargs): ...", {}, "Did you mean 'level'?"),
        ("def score(a, b, c): ...", {}, "set 'written_for'"),
        ("def score(ground_truth, text): ...", {"written_for": "verl"}, "'ground_truth' would get the"),
        ("def score(response, /): ...", {}, "remove the '/'"),
        ("def score(response, strict): ...", {"options": {"strikt": 1}}, "Did you mean 'strict'?"),
    ],
)
def test_rewards_that_cannot_work_are_refused(tmp_path, source, settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        check_rewards([reward(tmp_path, source, **settings)], [[TASK]])


def test_a_call_that_loses_its_process_is_done_again_once(tmp_path):
    source = """
        import os, pathlib, sys, time
        def score(response):
            calls = pathlib.Path(__file__).with_name(response)
            with calls.open("a") as file:
                file.write("x")
            fate = response.split("-")[len(calls.read_text()) - 1]
            time.sleep(60 * (fate == "hang"))
            return os._exit(7) if fate == "die" else 1 + ("torch" in sys.modules)
    """
    once, twice = score([reward(tmp_path, source, timeout_seconds=0.3)], ["hang-fine", "die-die"], False)
    assert (once.reward, twice.reward) == (1, None)
    assert twice.error == "the reward 'score' ended its process with status 7, twice"
    assert [(tmp_path / name).read_text() for name in ("hang-fine", "die-die")] == ["xx", "xx"]


def test_a_process_outlives_a_cancelled_call_and_is_replaced_if_killed_idle_or_starting(tmp_path):
    source = """
        import os, pathlib, time
        def exists(name):
            return pathlib.Path(__file__).with_name(name).exists()
        if exists("doomed"):
            pathlib.Path(__file__).with_name("doomed").unlink()
            os.kill(os.getpid(), 9)
        def score(completions):
            pathlib.Path(__file__).with_name(str(completions[0])).touch()
            while exists("held"):
                time.sleep(0.01)
            return [os.getpid()]
    """

    async def run():
        scorer = Scorer([reward(tmp_path, source)], False, {})

        async def process_id(response="any"):
            return int((await score_with(scorer, episodes_of([response])))[0].reward)

        first, waiting = await process_id(), [asyncio.create_task(process_id("held")) for _ in range(3)]
        while not (tmp_path / "held").exists():
            await asyncio.sleep(0.01)
        for each in waiting:
            each.cancel()
        await asyncio.wait(waiting)
        (tmp_path / "held").unlink()
        assert await process_id() == first
        assert psutil.Process(first).cmdline()[-2:] == ["-m", "rlhf.rewards.worker"]

        (tmp_path / "doomed").touch()
        os.kill(first, signal.SIGKILL)
        second = await process_id()
        assert second != first and not (tmp_path / "doomed").exists()

        unfinished = asyncio.create_task(process_id("held"))
        while not (tmp_path / "held").exists():
            await asyncio.sleep(0.01)
        unfinished.cancel()
        await scorer.close()
        assert not psutil.pid_exists(second)

    asyncio.run(asyncio.wait_for(run(), 120))


def test_a_busy_controller_does_not_use_up_a_deadline():
    async def run():
        async with failures.deadline(0.1):
            time.sleep(0.15)
            for _ in range(5):
                await asyncio.sleep(0)

    asyncio.run(run())


@pytest.mark.parametrize(
    ("statement", "calls"),
    [
        ("raise ValueError from ConnectionRefusedError()", 5),
        ("raise rlhf.Unavailable", 5),
        ("raise urllib.error.HTTPError('', 503, '', {}, None)", 5),
        ("raise urllib.error.HTTPError('', 404, '', {}, None)", 1),
        ("raise ValueError", 1),
    ],
)
def test_a_function_is_called_again_only_after_a_passing_error(tmp_path, monkeypatch, statement, calls):
    monkeypatch.setattr(failures, "FIRST_PAUSE_SECONDS", 0.001)
    source = f"""
        import rlhf, urllib.error
        calls = []
        def score(response):
            calls.append(response)
            if response == "count":
                return len(calls) - 1
            {statement}
    """
    rewards = [reward(tmp_path, source)]
    assert score(rewards, ["fail"])[0].reward is None
    assert score(rewards, ["count"])[0].reward == calls


@both_callers
def test_rewards_may_use_event_loops(tmp_path, inline):
    own = "import asyncio\ndef own(): return asyncio.run(asyncio.sleep(0, 1))"
    waits = "import asyncio\nasync def waits(response): return await asyncio.sleep(float(response), 2)"
    rewards = [reward(tmp_path, own, "own"), reward(tmp_path, waits, "waits", timeout_seconds=0.3)]
    late, fine = score(rewards, ["60", "0.01"], inline)
    assert "longer than 0.3 s" in late.error and fine.reward == 3


@both_callers
def test_a_cancellation_inside_a_function_is_its_failure(tmp_path, inline):
    one = reward(tmp_path, "import asyncio\nasync def score(): raise asyncio.CancelledError")
    assert "raised CancelledError" in score([one], [""], inline)[0].error
