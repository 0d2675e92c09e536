"""What the presets share: a store, advice that fits in its room, and their files."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import ClassVar

from rlhf.agents.guidance import text_of, with_advice
from rlhf.episode import TURNS, Episode, Message
from rlhf.experience.embedder import Embedder
from rlhf.experience.store import ExperienceStore, Record
from rlhf.recipe.experience import ExperienceSettings

Write = Callable[[list[str]], Awaitable[list[str | None]]]
Shown = dict[Episode, list[Record]]  # the records in each episode's advice, less those pruned since
_TEXT_LENGTH = 800  # in characters


@dataclass(eq=False)
class Experience:
    """A store with one preset's rules. It gives advice in training, and at inference."""

    _settings: ExperienceSettings
    _count_tokens: Callable[[str], int]
    _as_text: Callable[[str], str] = str  # at inference, it breaks up the chat template's special tokens
    has_turns: bool = False  # whether any episode that it learnt from had several turns
    advises_every_turn: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.store = ExperienceStore(Embedder(self._settings.embedder), self._settings.retriever == "random")

    def advice(self, task: str, observation: str | None = None) -> str:
        """The text to put before the task, or before a later observation. An empty store gives none."""
        if observation is not None and not self.advises_every_turn:
            return ""
        text, _ = self.look_up(task, task if observation is None else observation, is_training=False)
        return self._as_text(text)

    def advised(self, messages: list[Message]) -> list[Message]:
        """The conversation with the advice that training would have added.

        The task is its last question, or its first if the store was made by episodes of several turns.
        """
        asking = [n for n, each in enumerate(messages) if each["role"] in ("user", "tool")]
        places = [n for n in asking if n + 1 not in asking][0 if self.has_turns else -1 :]
        shown = list(messages)
        for place in places:
            observation = None if place == places[0] else text_of(messages[place])
            shown[place] = with_advice(
                messages[place], self.advice(text_of(messages[places[0]]), observation)
            )
        return shown

    def look_up(self, task: str, observation: str, is_training: bool) -> tuple[str, list[Record]]:
        """The advice, and the records in it. The least similar are left out until the rest fit."""
        found = self._retrieve(task, observation, is_training)
        while found and self._count_tokens(text := self._format_advice(found)) > self._settings.max_tokens:
            found.pop()
        return (text, found) if found else ("", [])

    def _retrieve(self, task: str, observation: str, is_training: bool) -> list[Record]:
        return self.store.retrieve((task,), self._settings.count)

    def _format_advice(self, records: list[Record]) -> str:
        raise NotImplementedError

    async def learn(self, shown: Shown, step: int, write: Write) -> None:
        """Writes, updates and prunes, for the scored episodes of one step."""
        raise NotImplementedError

    def files(self) -> dict[str, bytes]:
        """The files that hold it in a checkpoint or a saved model, by name."""
        return self.store.files()

    def restore(self, files: dict[str, bytes]) -> None:
        """Takes back what `files` gave."""
        self.store.restore(files)

    def _is_success(self, episode: Episode) -> bool:
        return episode.reward is not None and episode.reward > self._settings.success_above


def task_of(episode: Episode) -> str:
    """The task of a guided episode, which is the text that its first turn answered."""
    return str(episode.notes[TURNS][0]["observation"])


def brief(text: str, length: int = _TEXT_LENGTH) -> str:
    """Cuts the middle out of a long text, so that one record cannot take all the room."""
    if len(text) > length:
        text = f"{text[: length // 2]} ... {text[-length // 2 :]}"
    return text.strip()
