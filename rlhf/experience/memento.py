"""Memento (arXiv 2508.16153): every episode is a case, and the policy is shown similar ones."""

from rlhf.episode import TURNS
from rlhf.experience.base import Experience, Shown, Write, brief, task_of
from rlhf.experience.retriever import LearnedRetriever
from rlhf.experience.store import Record

_CANDIDATES = 4  # times as many as are shown, for a learned retriever to rank


class Memento(Experience):
    """A record is a task, the policy's replies to it, and a value of 1 for a success. None ever changes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        is_learned = self._settings.retriever == "learned"
        self._learned = LearnedRetriever(self.store.embedder) if is_learned else None

    def _retrieve(self, task: str, observation: str, is_training: bool) -> list[Record]:
        """Among equally similar cases the successes come first, or early failures would hide them."""
        count = self._settings.count
        if self._learned is None or not self._learned.is_trained:
            return self.store.retrieve((task,), count, by_value=True)
        candidates = self.store.retrieve((task,), _CANDIDATES * count, by_value=True)
        chances = self._learned.chances(list(map(_case, candidates)), task)
        return [candidates[each] for each in (-chances).argsort(kind="stable")[:count]]

    def _format_advice(self, records: list[Record]) -> str:
        """Only successes are laid out as examples, nearest last, since a small model imitates those."""
        cases = dict.fromkeys((brief(each.key[0]), brief(each.text), each.value) for each in records)
        failures = "; ".join(f'"{reply}" to "{task}"' for task, reply, value in cases if not value)
        successes = [f"{task}\nThe correct reply was: {reply}" for task, reply, value in cases if value]
        return "\n\n".join([f"Failed replies: {failures}"] * bool(failures) + successes[::-1])

    async def learn(self, shown: Shown, step: int, write: Write) -> None:
        for episode, cases in shown.items():
            plan = "\n".join(each["action"] for each in episode.notes[TURNS])
            is_success = self._is_success(episode)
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
