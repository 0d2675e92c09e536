"""Memento (arXiv 2508.16153): every episode is a case, and the policy is shown similar ones."""

from collections.abc import Callable

from rlhf.episode import TURNS
from rlhf.experience.base import Experience, Shown, Write, brief, task_of
from rlhf.experience.retriever import LearnedRetriever
from rlhf.experience.store import Record
from rlhf.recipe.experience import ExperienceSettings

_CANDIDATES = 4  # times as many as are shown, for a learned retriever to rank


class Memento(Experience):
    """A record is a task, the policy's replies to it, and a value of 1 for a success. None ever changes."""

    def __init__(self, settings: ExperienceSettings, count_tokens: Callable[[str], int]) -> None:
        super().__init__(settings, count_tokens)
        self._learned = LearnedRetriever(self.store.embedder) if settings.retriever == "learned" else None

    def _retrieve(self, task: str, observation: str, is_training: bool) -> list[Record]:
        count = self._settings.count
        if self._learned is None or not self._learned.is_trained:
            return self.store.retrieve((task,), count)
        candidates = self.store.retrieve((task,), _CANDIDATES * count)
        chances = self._learned.chances(list(map(_case, candidates)), task)
        return [candidates[each] for each in (-chances).argsort(kind="stable")[:count]]

    def _written_out(self, records: list[Record]) -> str:
        """The nearest success comes last, next to the task."""
        paragraphs = []
        for value, heading in (
            (0, "These replies to similar tasks failed:"),
            (1, "These replies to similar tasks succeeded:"),
        ):
            cases = dict.fromkeys(_case(each) for each in records if each.value == value)
            paragraphs += [heading, *reversed(cases)] if cases else []
        return "\n\n".join([*paragraphs, "Now:"])

    async def learn(self, shown: Shown, step: int, write: Write) -> None:
        for episode, cases in shown.items():
            plan, is_success = (
                "\n".join(each["action"] for each in episode.notes[TURNS]),
                self._is_success(episode),
            )
            self.store.write((task_of(episode),), plan).update(is_success)
            if self._learned is not None:
                self._learned.examples += [(_case(each), task_of(episode), is_success) for each in cases]
        if self._learned is not None and step % self._settings.retrain_every == 0:
            self._learned.train(seed=step)

    def files(self) -> dict[str, bytes]:
        return super().files() | (self._learned.files() if self._learned else {})

    def restore(self, files: dict[str, bytes]) -> None:
        super().restore(files)
        if self._learned is not None:
            self._learned.restore(files)


def _case(record: Record) -> str:
    return f"{brief(record.key[0])}\nReply: {brief(record.text)}"
