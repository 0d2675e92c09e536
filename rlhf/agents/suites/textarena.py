"""The environment for TextArena."""

import copy
from typing import Any
from unittest.mock import patch

from rlhf.agents.suites.shared import OwnRandom, Step, after_reasoning, try_once
from rlhf.errors import InputError, suggest
from rlhf.user_code import import_extra

_HOSTED_GAMES = ("GuessWho", "TwentyQuestions")


class TextArena:
    """A game for one player. Its reward comes with the last move."""

    def __init__(self, game: str, **config: Any) -> None:
        self._library, self._name, self._config = import_extra("textarena"), game, config
        if game not in (known := self._library.envs.registration.ENV_REGISTRY):
            plain = [name for name in known if name.endswith("-v0")]
            raise InputError(f"TextArena has no game '{game}'. {suggest(game, plain)}")
        if game.startswith(_HOSTED_GAMES):
            raise InputError(f"TextArena's '{game}' calls a hosted model at every move. Choose another game.")
        try_once(self.reset, f"TextArena's '{game}' for one player", config)

    def reset(self, seed: int) -> str:
        """Starts the seed's game."""
        self._random = OwnRandom(seed)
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
            return self._observation()

    def step(self, action: str) -> Step:
        """Makes the policy's move."""
        with self._random.in_use():
            done, _ = self._game.step(after_reasoning(action))
            observation, state = self._observation(), self._game.state
        refused = state.error_count > 0 or state.game_info[0]["invalid_move"]
        reward = float(state.rewards[0]) if done else 0.0
        return observation, reward, bool(done), False, {"malformed": True} if refused else {}

    def _observation(self) -> str:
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
