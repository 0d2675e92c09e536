"""ReMe (arXiv 2512.10696): a model draws lessons from episodes, and those that do not help are dropped."""

import json
import re

from rlhf.algorithms.methods.excerpts import dialogue_text
from rlhf.episode import Episode, by_group
from rlhf.experience.base import Experience, Shown, Write, brief, task_of
from rlhf.experience.store import Record

_MIN_GRADE = 0.5  # the writer's, on a scale from 0 to 1
_MAX_SIMILARITY = 0.5  # of a new lesson's key to any stored one
_MIN_USES = 5  # of a lesson, before it can be pruned
_MIN_VALUE = 0.5
_ATTEMPT_LENGTH = 2400  # in characters
_MAX_RETRIES = 1024
_RETRIES_FILE = "retries.json"
_LESSON = re.compile(r"When\W*:[ *]*(.+?)\s+\W*Lesson\W*:[ *]*(.+)", re.DOTALL | re.IGNORECASE)
_DRAWING = """{attempts}

Draw one lesson from this for similar tasks. Answer in two lines:
When: the kind of task that it applies to
Lesson: what to do"""
_GRADING = """When: {when}
Lesson: {lesson}

How useful and specific is this lesson? Answer with a number from 0 to 10."""


class Reme(Experience):
    """A record is a lesson, keyed by when it applies. Its value is the share of successes after it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._retries: dict[str, tuple[str, str]] = {}  # by task: a failure's lesson, for its next try alone

    def _retrieve(self, task: str, observation: str, is_training: bool) -> list[Record]:
        stored = super()._retrieve(task, observation, is_training)
        if not is_training or task not in self._retries:
            return stored
        when, lesson = self._retries[task]
        return [Record(0, (when,), lesson), *stored]  # no stored record has the id 0

    def _format_advice(self, records: list[Record]) -> str:
        """The nearest comes last, next to the task."""
        lessons = [f"When: {brief(each.key[0])}\nLesson: {brief(each.text)}" for each in reversed(records)]
        return "\n\n".join(["Lessons from earlier tasks:", *lessons, "Now:"])

    async def learn(self, shown: Shown, step: int, write: Write) -> None:
        for episode, lessons in shown.items():
            for record in lessons:
                record.update(self._is_success(episode))
        self.store.prune(lambda each: each.count >= _MIN_USES and each.value < _MIN_VALUE)
        groups = by_group(list(shown))
        answers = await write([_DRAWING.format(attempts=self._attempts(group)) for group in groups])
        drawn = [
            (group, parts[1].strip(), parts[2].strip())
            for group, answer in zip(groups, answers, strict=True)
            if (parts := _LESSON.search(answer or ""))
        ]
        grades = await write([_GRADING.format(when=when, lesson=lesson) for _, when, lesson in drawn])
        for group in groups:
            self._retries.pop(task_of(group[0]), None)
        for (group, when, lesson), grade in zip(drawn, grades, strict=True):
            if not (number := re.search(r"\d+(\.\d+)?", grade or "")) or float(number[0]) / 10 < _MIN_GRADE:
                continue
            if not any(map(self._is_success, group)):
                self._retries[task_of(group[0])] = when, lesson
            elif self.store.similarities((when,)).max(initial=-1) <= _MAX_SIMILARITY:
                self.store.write((when,), lesson)
        self._retries = dict(list(self._retries.items())[-_MAX_RETRIES:])

    def _attempts(self, group: list[Episode]) -> str:
        """Describes the group's best episode. If that succeeded and its worst failed, describes both."""
        best, worst = (pick(group, key=lambda each: each.reward or 0.0) for pick in (max, min))
        texts = []
        for episode in [best, worst] if self._is_success(best) and not self._is_success(worst) else [best]:
            outcome = "succeeded" if self._is_success(episode) else "failed"
            texts.append(f"This attempt {outcome}:\n{brief(dialogue_text(episode), _ATTEMPT_LENGTH)}")
        return "\n\n".join(texts)

    def files(self) -> dict[str, bytes]:
        return super().files() | {_RETRIES_FILE: json.dumps(self._retries).encode()}

    def restore(self, files: dict[str, bytes]) -> None:
        super().restore(files)
        self._retries = {task: tuple(each) for task, each in json.loads(files[_RETRIES_FILE]).items()}
