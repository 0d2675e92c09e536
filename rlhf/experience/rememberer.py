"""REMEMBERER (arXiv 2306.07929): the value of each action in each state, learnt as in Q-learning."""

from collections import defaultdict

import numpy as np

from rlhf.algorithms.methods.excerpts import turn_reward
from rlhf.episode import TURNS, Episode
from rlhf.experience.base import Experience, Shown, Write, brief, task_of
from rlhf.experience.store import Key, Record


class Rememberer(Experience):
    """A record is one action in one state, which is a task and an observation."""

    advises_every_turn = True

    def _retrieve(self, task: str, observation: str, is_training: bool) -> list[Record]:
        """Of each of the nearest states, its best action and those that were worth nothing."""
        settings = self._settings
        nearest = self.store.retrieve((task, observation), settings.count * settings.max_actions)
        wanted = list(dict.fromkeys(each.key for each in nearest))[: settings.count]
        states = defaultdict[Key, list[Record]](list)
        for record in (each for each in self.store.records if each.key in wanted):
            states[record.key].append(record)
        best = [max(states[key], key=lambda each: each.value) for key in wanted]
        worthless = [each for key in wanted for each in states[key] if each.value <= 0]
        return [each for each in best if each.value > 0] + worthless

    def _format_advice(self, records: list[Record]) -> str:
        """The nearest state comes last, next to the observation."""
        paragraphs = []
        for key in reversed(dict.fromkeys(each.key for each in records)):
            own = [each for each in records if each.key == key]
            lines = list(map(brief, dict.fromkeys(key)))  # the task, and the observation if it differs
            lines += [
                f"The best reply was: {brief(e.text)}\nIts value: {e.value:.2g}" for e in own if e.value > 0
            ]
            if avoided := "; ".join(f'"{brief(e.text)}" (value {e.value:.2g})' for e in own if e.value <= 0):
                lines.append(f"Do not reply: {avoided}")
            paragraphs.append("\n".join(lines))
        return "\n\n".join(paragraphs)

    async def learn(self, shown: Shown, step: int, write: Write) -> None:
        for episode in shown:
            keys = [(task_of(episode), each["observation"]) for each in episode.notes[TURNS]]
            for turn in reversed(range(len(keys))):
                target = self._target(episode, keys, turn)
                if record := self._record(keys[turn], episode.notes[TURNS][turn]["action"]):
                    record.update(target)
                    error = turn_reward(episode, turn) - record.fields["reward"]
                    record.fields["reward"] += error / record.count  # the mean immediate reward
                    self._drop_worst_action(record.key)

    def _target(self, episode: Episode, keys: list[tuple[str, str]], turn: int) -> float:
        """The n-step return from that turn, bootstrapped from the best stored value."""
        gamma = self._settings.gamma
        end = min(turn + (self._settings.lookahead or len(keys)), len(keys))
        target = sum(gamma ** (later - turn) * turn_reward(episode, later) for later in range(turn, end))
        if end < len(keys) and self.store.records:  # an unknown state has the values of the nearest
            known = self._actions(keys[end]) or self._actions(
                self.store.best(self.store.similarities(keys[end]), 1)[0].key
            )
            target += gamma ** (end - turn) * max(each.value for each in known)
        return float(target)

    def _actions(self, key: Key) -> list[Record]:
        return [each for each in self.store.records if each.key == key]

    def _record(self, key: Key, action: str) -> Record | None:
        """Finds or adds that action's record. Returns None for a new state that a full store rejects."""
        if not (actions := self._actions(key)) and not self._make_room(key):
            return None
        known = next((each for each in actions if each.text == action), None)
        return known or self.store.write(key, action, reward=0.0)

    def _drop_worst_action(self, key: Key) -> None:
        if len(actions := self._actions(key)) > self._settings.max_actions:
            worst = min(reversed(actions), key=lambda each: each.fields["reward"])
            self.store.prune(lambda each: each is worst)

    def _make_room(self, newcomer: Key) -> bool:
        """A full store evicts one of its two closest states, unless the new one is as redundant."""
        places = {each.key: place for place, each in enumerate(self.store.records)}
        if len(places) < self._settings.max_states:
            return True
        keys = list(places)
        vectors = self.store.vectors[list(places.values())]
        pairs = np.triu(vectors @ vectors.T + 2, 1) - 2  # each pair once, and no state with itself
        if self.store.similarities(newcomer).max() >= pairs.max():
            return False
        closest = [keys[each] for each in np.unravel_index(pairs.argmax(), pairs.shape)]
        evicted = min(reversed(closest), key=lambda key: sum(each.count for each in self._actions(key)))
        self.store.prune(lambda each: each.key == evicted)
        return True
