"""Joins an experience store to a run through the hooks of a method, and opens one that was saved."""

import json
import os
from functools import partial
from pathlib import Path

from numpy.random import Generator
from transformers import AutoTokenizer

from rlhf.agents.guidance import without_markup
from rlhf.algorithms.methods.base import Guide, Method, MethodContext, Step
from rlhf.data.chat import Renderer
from rlhf.episode import TURNS, Episode, Task
from rlhf.errors import InputError, reporting_damage
from rlhf.experience.base import Experience, task_of
from rlhf.experience.memento import Memento
from rlhf.experience.reme import Reme
from rlhf.experience.rememberer import Rememberer
from rlhf.recipe.data import TemplateSettings
from rlhf.recipe.experience import ExperienceSettings

PRESETS: dict[str, type[Experience]] = {"rememberer": Rememberer, "memento": Memento, "reme": Reme}
_PREFIX = "guide.experience."
_SETTINGS = "settings.json"


class ExperienceMethod(Method):
    """Advises each group from the store, and updates the store once a step. Evaluation only reads it."""

    name = "experience"
    is_part_of_model = True

    def __init__(self, context: MethodContext, settings: ExperienceSettings) -> None:
        super().__init__(context)
        self._settings = settings
        self._experience = PRESETS[settings.name](settings, context.count_tokens)

    def guide(self, task: Task, is_evaluation: bool, random: Generator) -> Guide:
        given: dict[tuple[str, str], str] = {}  # the advice, by task and observation
        first_ids: dict[str, list[int]] = {}  # of the records in each task's first advice

        def advice(task: str, observation: str, turn: int) -> str:
            """Looks up advice once for the whole group, so that its episodes share those tokens."""
            if turn and not self._experience.advises_every_turn:
                return ""
            if (task, observation) not in given:
                text, records = self._experience.look_up(task, observation, is_training=not is_evaluation)
                given[task, observation] = text
                first_ids.setdefault(task, [each.id for each in records])
            return given[task, observation]

        return Guide(advice=advice, notes={self.name: first_ids})

    async def learn_from(self, episodes: list[Episode], step: Step) -> None:
        store = self._experience.store
        ids = {
            each: each.notes[self.name].get(task_of(each), []) for each in episodes if each.notes.get(TURNS)
        }
        found = store.with_ids({number for each in ids.values() for number in each})
        shown = {
            episode: [found[number] for number in own if number in found] for episode, own in ids.items()
        }
        await self._experience.learn(shown, step.number, lambda texts: self.context.write(texts, step.random))
        if any(len(each.turn_ends) > 1 for each in episodes):
            self.state["has_turns"] = True
        step.metrics["experience/records"] = len(store.records)
        step.metrics["experience/advised_share"] = sum(map(bool, ids.values())) / max(len(ids), 1)

    def files(self) -> dict[str, bytes]:
        return self._experience.files() | {_SETTINGS: self._settings.model_dump_json().encode()}

    def restore(self, files: dict[str, bytes]) -> None:
        if (name := json.loads(files[_SETTINGS])["name"]) != self._settings.name:
            raise InputError(
                f"The saved experience is that of {name}, which {self._settings.name} cannot use. "
                "Keep experience.name, or start from a model that has no guide.experience.* files."
            )
        self._experience.restore(files)


def has_experience(model: str | os.PathLike[str]) -> bool:
    """Whether a store was saved with that model."""
    return Path(model, _PREFIX + _SETTINGS).exists()


def open_experience(
    model: str | os.PathLike[str], renderer: Renderer | None = None, embedder: str | None = None
) -> Experience:
    """The store that was saved with a model. Without a renderer, the folder must have the tokenizer."""
    if not has_experience(model) or not (renderer or Path(model, "tokenizer_config.json").exists()):
        raise InputError(
            f"{model} holds no model with experience. Name the final/ or an export of such a run."
        )
    renderer = renderer or Renderer(AutoTokenizer.from_pretrained(model), TemplateSettings())
    files = {file.name.removeprefix(_PREFIX): file.read_bytes() for file in Path(model).glob(f"{_PREFIX}*")}
    as_text = partial(without_markup, markup=renderer.markup)
    with reporting_damage(ExperienceMethod.name, Path(model)):
        settings = ExperienceSettings.model_validate_json(files[_SETTINGS])
        settings = settings.model_copy(update={"embedder": embedder or settings.embedder})
        has_turns = json.loads(files["state.json"]).get("has_turns", False)
        experience = PRESETS[settings.name](settings, renderer.count_tokens, as_text, has_turns)
        experience.restore(files)
    return experience
