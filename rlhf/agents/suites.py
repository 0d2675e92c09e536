"""Gym-style adapters for reasoning-gym and TextArena. Each library is imported when its adapter is built."""

import ast
import copy
import importlib
import math
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np

from rlhf.errors import InputError, Unavailable, describe, suggest

Step = tuple[str, float, bool, bool, dict[str, Any]]

_GLOBAL_RANDOM = threading.Lock()
_WAITING_SECONDS = 300
_TRIED: set[str] = set()

_ASK_FOR_ANSWER = "Give your final answer between <answer> and </answer>."
_FUNCTIONS = {"sin", "cos", "tan", "cot", "sec", "csc", "asin", "acos", "atan", "log", "ln", "sqrt", "Abs"}
_MOST_BITS = 100_000
_HOSTED_GAMES = ("GuessWho", "TwentyQuestions")


class ReasoningGym:
    """One question and one answer, which the library scores."""

    def __init__(self, dataset: str, **config: Any) -> None:
        self._library, self._name, self._config = _library("reasoning_gym"), dataset, config
        if dataset not in (known := self._library.factory.DATASETS):
            raise InputError(f"reasoning-gym has no data set '{dataset}'. {suggest(dataset, known)}")
        if config.keys() & {"seed", "size"}:
            raise InputError("The rows of data give the seeds. Remove 'seed' and 'size' from agent.options.")
        _try_once(self.reset, f"reasoning-gym's '{dataset}'", config)

    def reset(self, seed: int) -> str:
        with _OwnRandom(seed).in_use():
            config = copy.deepcopy(self._config)
            self._dataset = self._library.create_dataset(self._name, seed=seed, size=1, **config)
            self._entry = self._dataset[0]
        return f"{self._entry['question'].strip()}\n\n{_ASK_FOR_ANSWER}"

    def step(self, action: str) -> Step:
        answer = self._library.utils.extract_answer(_after_reasoning(action))
        score = self._dataset.score_answer
        with suppress(Exception):  # the scorers raise on answers that they cannot read
            if answer is not None and _is_inert(answer, score):
                return "", float(score(answer, self._entry)), True, False, {}
        return "", 0.0, True, False, {"malformed": True}


class TextArena:
    """A game for one player. Its reward comes with the last move."""

    def __init__(self, game: str, **config: Any) -> None:
        self._library, self._name, self._config = _library("textarena"), game, config
        if game not in (known := self._library.envs.registration.ENV_REGISTRY):
            plain = [name for name in known if name.endswith("-v0")]
            raise InputError(f"TextArena has no game '{game}'. {suggest(game, plain)}")
        if game.startswith(_HOSTED_GAMES):
            raise InputError(f"TextArena's '{game}' calls a hosted model at every move. Choose another game.")
        _try_once(self.reset, f"TextArena's '{game}' for one player", config)

    def reset(self, seed: int) -> str:
        self._random = _OwnRandom(seed)
        # Word games ask for a download whenever they are built, even of data that is installed.
        with self._random.in_use(), patch("nltk.download"):
            try:
                self._game = self._library.make(self._name, **copy.deepcopy(self._config))
                self._game.reset(num_players=1, seed=seed)
            except LookupError as error:
                if "nltk" not in str(error).lower():
                    raise
                raise InputError(
                    f"TextArena's '{self._name}' needs word lists. On every machine, run: "
                    "python -m nltk.downloader words averaged_perceptron_tagger_eng"
                ) from None
            if not isinstance(self._game.state, self._library.SinglePlayerState):
                raise InputError(f"TextArena's '{self._name}' is for several players. Choose a game for one.")
            _accept_either_order(self._game.state)
            return self._news()

    def step(self, action: str) -> Step:
        with self._random.in_use():
            done, _ = self._game.step(_after_reasoning(action))
            news, state = self._news(), self._game.state
        refused = state.error_count > 0 or state.game_info[0]["invalid_move"]
        reward = float(state.rewards[0]) if done else 0.0
        return news, reward, bool(done), False, {"malformed": True} if refused else {}

    def _news(self) -> str:
        """From beneath the wrappers, which repeat the whole history, and without the player's own words."""
        game = self._game
        while isinstance(game, self._library.Wrapper):
            game = game.env
        echo = self._library.ObservationType.PLAYER_ACTION
        texts = [text for _, text, kind in game.get_observation()[1] if kind != echo]
        return "\n".join(text for text in texts if isinstance(text, str)).strip("\n")  # some echo a number


def _accept_either_order(state: Any) -> None:
    """Countdown and a few other games give the reward of a refused move as its reason, and the reverse."""
    refuse = state.set_invalid_move

    def set_invalid_move(reason: Any, reward: Any = -1.0) -> None:
        refuse(*((reward, reason) if isinstance(reward, str) else (reason, reward)))

    state.set_invalid_move = set_invalid_move


class _OwnRandom:
    """Both libraries draw from the global generators, so episodes take turns, each with its own state."""

    def __init__(self, seed: int) -> None:
        self._python = random.Random(seed).getstate()
        self._numpy = np.random.RandomState(seed % 2**32).get_state()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if not _GLOBAL_RANDOM.acquire(timeout=_WAITING_SECONDS):
            raise Unavailable(f"other episodes kept the suite busy for {_WAITING_SECONDS} seconds")
        self._swap()
        try:
            yield
        finally:
            self._swap()
            _GLOBAL_RANDOM.release()

    def _swap(self) -> None:
        python, numpy = random.getstate(), np.random.get_state()
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        self._python, self._numpy = python, numpy


def _library(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        extra = module.replace("_", "-")
        raise InputError(f"This environment needs an extra: pip install 'rlhf[{extra}]' ({error})") from None


def _try_once(reset: Callable[[int], str], what: str, config: dict[str, Any]) -> None:
    """The libraries notice bad options only when they make a task."""
    if (key := f"{what} {config}") in _TRIED:
        return
    try:
        reset(0)
    except (InputError, Unavailable):
        raise
    except Exception as error:
        raise InputError(
            f"Cannot start {what} ({describe(error)}). Correct agent.options, or choose another."
        ) from None
    _TRIED.add(key)


def _after_reasoning(reply: str) -> str:
    """A game takes the first move that it finds, even one that the model only considered."""
    return reply.rpartition("</think>")[2].strip()


def _is_inert(answer: str, score: Callable[..., float]) -> bool:
    """Some scorers run the answer as Python, outside any sandbox. Those get only data or a formula."""
    names = set(score.__code__.co_names)
    as_formula = bool(names & {"parse_expr", "sympify"})
    if not as_formula and "eval" not in names:
        return True
    try:
        tree = ast.parse(answer, mode="eval").body
    except SyntaxError:
        return not as_formula  # eval fails on it too, but sympy reads more than Python
    if as_formula:
        return _bits(tree) <= _MOST_BITS
    data = (ast.Constant, ast.List, ast.Tuple, ast.Name, ast.Load, ast.UnaryOp, ast.USub)
    return all(isinstance(node, data) for node in ast.walk(tree))


def _bits(node: ast.expr) -> float:
    """Bounds the numbers in a formula, since 9**9**9 would hang the process. Infinite for other code."""
    match node:
        case ast.Constant(value=int() | float() as value):
            return math.log2(max(value, 2))
        case ast.Name():
            return 1
        case ast.UnaryOp(op=ast.UAdd() | ast.USub()):
            return _bits(node.operand)
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div()):
            return _bits(node.left) + _bits(node.right)
        case ast.BinOp(op=ast.Pow()):
            return _bits(node.left) * 2 ** min(_bits(node.right), 64)
        case ast.Call(func=ast.Name(id="exp"), args=[argument], keywords=[]):
            return 2 ** min(_bits(argument), 64)
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in _FUNCTIONS:
            return _bits(argument)
    return math.inf
