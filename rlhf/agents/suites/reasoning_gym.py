"""The environment for reasoning-gym."""

import copy
from contextlib import suppress
from typing import Any

from rlhf.agents.suites.inert import is_inert
from rlhf.agents.suites.shared import OwnRandom, Step, after_reasoning, import_suite, try_once
from rlhf.errors import InputError, suggest

_ASK_FOR_ANSWER = "Give your final answer between <answer> and </answer>."


class ReasoningGym:
    """One question and one answer, which the library scores."""

    def __init__(self, dataset: str, **config: Any) -> None:
        self._library, self._name, self._config = import_suite("reasoning_gym"), dataset, config
        if dataset not in (known := self._library.factory.DATASETS):
            raise InputError(f"reasoning-gym has no data set '{dataset}'. {suggest(dataset, known)}")
        if config.keys() & {"seed", "size"}:
            raise InputError("The rows of data give the seeds. Remove 'seed' and 'size' from agent.options.")
        try_once(self.reset, f"reasoning-gym's '{dataset}'", config)

    def reset(self, seed: int) -> str:
        with OwnRandom(seed).in_use():
            config = copy.deepcopy(self._config)
            self._dataset = self._library.create_dataset(self._name, seed=seed, size=1, **config)
            self._entry = self._dataset[0]
        return f"{self._entry['question'].strip()}\n\n{_ASK_FOR_ANSWER}"

    def step(self, action: str) -> Step:
        answer = self._library.utils.extract_answer(after_reasoning(action))
        score = self._dataset.score_answer
        with suppress(Exception):  # the scorers raise on answers that they cannot read
            if answer is not None and is_inert(answer, score):
                return "", float(score(answer, self._entry)), True, False, {}
        return "", 0.0, True, False, {"malformed": True}
