import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlhf.agents.suites.miniwob import MiniWob
from rlhf.agents.suites.reasoning_gym import ReasoningGym
from rlhf.agents.suites.textarena import TextArena
from rlhf.errors import InputError
from rlhf.images import decode_image, read_image
from tests.helpers import need

SCORED_BY_RUNNING = [
    *["binary_matrix", "n_queens", "spiral_matrix", "string_insertion"],
    *["countdown", "polynomial_multiplication", "puzzle24", "simple_integration"],
]


def test_reasoning_gym_scores_the_final_answer():
    gym = ReasoningGym("chain_sum", min_terms=2, max_terms=2, min_digits=3, max_digits=3)
    question = gym.reset(seed=5)
    left, sign, right = question.partition(": ")[2].split()[:3]
    answer = f"<answer>{int(left) + int(sign + right)}</answer>"
    assert "<answer>" in question
    assert gym.step(f"It is {answer}.") == ("", 1.0, True, False, {})
    assert gym.step("<answer>none</answer>") == ("", 0.0, True, False, {})
    assert gym.step(f"<think>{answer}</think>No idea.") == ("", 0.0, True, False, {"malformed": True})


@pytest.mark.parametrize("dataset", SCORED_BY_RUNNING)
def test_an_answer_is_never_run_as_code(dataset, tmp_path):
    gym, code = ReasoningGym(dataset), f"open('{tmp_path}/ran', 'w').close()"
    gym.reset(seed=1)
    for answer in (code, f'sin("{code}")', "9**9**9**9"):
        assert gym.step(f"<answer>{answer}</answer>")[1:] == (0.0, True, False, {"malformed": True})
    assert not (tmp_path / "ran").exists()
    assert gym.step(f"<answer>{gym._entry['answer']}</answer>")[1] == 1.0


def test_a_game_is_won_from_its_hints_and_tells_only_what_is_new():
    game = TextArena("GuessTheNumber-v0", max_number=500)
    assert "between 1 and 500" in game.reset(seed=3)
    low, high, steps = 1, 500, []
    while not steps or not steps[-1][2]:
        guess = (low + high) // 2
        steps.append(game.step(f"<think>Not [0].</think>I say [{guess}]"))
        low, high = (guess + 1, high) if "higher" in steps[-1][0] else (low, guess - 1)
    hints = [(f"The target number is {way}.", 0.0, False, False, {}) for way in ("higher", "lower")]
    assert len(steps) > 2 and all(step in hints for step in steps[:-1])
    assert steps[-1][1:] == (1.0, True, False, {})


@pytest.mark.parametrize("name", ["GuessTheNumber-v0", "Countdown-v0", "ThreeCardMonte-v0"])
def test_a_refused_move_gets_feedback_and_a_second_one_ends_the_game(name):
    game = TextArena(name)
    game.reset(seed=0)
    feedback, *rest = game.step("pardon?")
    assert "invalid move" in feedback and "[" in feedback  # which shows the form of a move
    assert rest == [0.0, False, False, {"malformed": True}]
    _, reward, *rest = game.step("pardon?")
    assert reward < 1 and rest == [True, False, {"malformed": True}]


def play_2048(seed):
    """New tiles are drawn at every move."""
    game = TextArena("2048-v0")
    return game.reset(seed=seed), *(
        game.step(move)[0] for move in ["[Up]", "[Left]", "[Down]", "[Right]"] * 5
    )


@pytest.mark.parametrize(
    "play",
    [
        play_2048,
        lambda seed: ReasoningGym("list_functions").reset(seed=seed),
        lambda seed: ReasoningGym("pool_matrix").reset(seed=seed),
    ],
)
def test_a_seed_gives_one_task_however_episodes_interleave(play):
    alone, before, interval = [play(seed) for seed in range(4)], random.getstate(), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as threads:
            together = list(threads.map(play, [0, 1, 2, 3] * 8))
    finally:
        sys.setswitchinterval(interval)
    assert len(set(alone)) == 4
    assert together == alone * 8
    assert random.getstate() == before


@pytest.mark.parametrize(
    ("suite", "options", "reason"),
    [
        (ReasoningGym, {"dataset": "chainsum"}, "Did you mean 'chain_sum'"),
        (ReasoningGym, {"dataset": "chain_sum", "terms": 2}, "'terms'"),
        (ReasoningGym, {"dataset": "chain_sum", "min_terms": 0}, "min_terms"),
        (ReasoningGym, {"dataset": "chain_sum", "seed": 1}, "Remove 'seed'"),
        (TextArena, {"game": "Sudoku"}, "Did you mean 'Sudoku-v0'"),
        (TextArena, {"game": "Sudoku-v0", "colour": 1}, "'colour'"),
        (TextArena, {"game": "Nim-v0"}, "for one player"),
        (TextArena, {"game": "TwentyQuestions-v0"}, "hosted model"),
    ],
)
def test_bad_options_are_refused_when_the_adapter_is_built(suite, options, reason):
    with pytest.raises(InputError, match=reason):
        suite(**options)


def test_a_word_game_downloads_nothing_and_says_what_to_install(monkeypatch):
    downloads = []
    monkeypatch.setattr("nltk.download", lambda *args, **_: downloads.append(args))
    monkeypatch.setattr("nltk.data.path", [])
    with pytest.raises(InputError, match=r"nltk\.downloader words"):
        TextArena("Hangman-v0")
    assert not downloads


@pytest.mark.parametrize(("suite", "extra"), [(ReasoningGym, "reasoning-gym"), (TextArena, "textarena")])
def test_a_missing_library_names_its_extra(monkeypatch, suite, extra):
    monkeypatch.setitem(sys.modules, extra.replace("-", "_"), None)
    with pytest.raises(InputError, match=rf"rlhf\[{extra}\]"):
        suite("any")


@pytest.fixture
def page():
    need(shutil.which("chromedriver"), "Chromium's driver is not installed")
    return MiniWob("click-button")


def test_a_page_follows_from_its_seed_and_pays_for_the_right_click(page):
    (other, _), (screen, _) = page.reset(seed=3), page.reset(seed=5)
    image = decode_image(read_image(screen["url"])[0])
    assert other != screen and image.size == (320, 420) and image.getpixel((318, 418)) == (255, 255, 255)
    # Seed 5 asks for "submit", beside the buttons "no" and "okay".
    for reply, reward in (("submit", 1), ('"submit".', 1), ("30, 60", 1), ("no", 0)):
        page.reset(seed=5)
        assert page.step(reply)[1:] == (reward, True, {"malformed": False})


def test_a_reply_that_names_nothing_leaves_the_page_as_it_was(page):
    screen, _ = page.reset(seed=5)
    for reply in ("", "999 999", "'); document.write('x"):
        (shown, _), *rest = page.step(reply)
        assert shown == screen and rest == [0, False, {"malformed": True}]
    assert page.step("submit")[1] == 1
    with pytest.raises(InputError, match="click-button"):
        MiniWob("click-buton")
