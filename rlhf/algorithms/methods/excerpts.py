"""Takes an episode apart into lines and turns, with their tokens, text and rewards."""

from collections.abc import Callable

import numpy as np

from rlhf.episode import TURNS, Context, Episode, Reply, Tokens


def line_ends(tokens: Tokens, text_of: Callable[[int], str]) -> list[int]:
    """For each line that is not blank, the number of tokens up to its end. The last may lack its break."""
    ends, has_text = [], False
    for count, token in enumerate(tokens.tolist(), 1):
        *finished, rest = text_of(token).split("\n")
        for piece in finished:
            ends += [count] * (has_text or bool(piece.strip()))
            has_text = False
        has_text |= bool(rest.strip())
    return ends + [len(tokens)] * has_text


def excerpt(episode: Episode, start: int, stop: int) -> tuple[Context, Reply]:
    """Those actions, which lie in one turn, and the context that they were sampled on."""
    for sequence in episode.sequences:
        places = np.flatnonzero(sequence.action_mask)
        if start < len(places):
            own = places[start:stop]
            reply = Reply(sequence.token_ids[own], sequence.logprobs[own], sequence.versions[own], "stop")
            reply.arrays.update({name: values[own] for name, values in sequence.arrays.items()})
            return sequence.before(own[0]), reply
        start, stop = start - len(places), stop - len(places)
    raise IndexError("the episode has fewer actions")


def as_episode(origin: Episode, *turns: tuple[Context, Reply]) -> Episode:
    """Makes a new episode of these turns, in the task and group of `origin`."""
    episode = Episode(origin.task, origin.group, origin.sample)
    for context, reply in turns:
        episode.add_turn(context.token_ids, reply, context.media)
    return episode


def turn_reward(episode: Episode, turn: int) -> float:
    """One turn's reward. The last turn also gets whatever the episode earned beyond its turns."""
    assert episode.reward is not None
    rest = episode.reward - sum(episode.turn_rewards.values())
    return episode.turn_rewards.get(turn, 0.0) + (rest if turn == len(episode.turn_ends) - 1 else 0)


def dialogue_text(episode: Episode) -> str:
    """The turns of a guided episode as plain text, for a request to the writer."""
    return "\n".join(
        f"User: {turn['observation']}\nAssistant: {turn['action']}" for turn in episode.notes[TURNS]
    )
