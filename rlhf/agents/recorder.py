"""Turns an agent's messages into the exact tokens that the policy sees, and records each turn.

    turn 1    text   <user>hi<assistant>                 ids  [a b c]  +  sampled [X Y]
    turn 2    text   <user>hi<assistant>ok<user>more...  ids  [a b c X Y d e f]

Only the text after "ok" is encoded, so X Y stay as they were sampled. If the new text extends no earlier
turn's, because the agent or the template rewrote the history, it is encoded whole and starts a new sequence.
"""

import asyncio
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rlhf.agents.messages import identity, observed, read_turn
from rlhf.agents.turn import Question, Schema, Turn
from rlhf.data.chat import Renderer
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode, Finish, Identities, Message, Reply, Tokens
from rlhf.generation.interface import Replica, Request, Sampling
from rlhf.recipe.agent import AgentSettings


@dataclass(frozen=True)
class _Earlier:
    text: str  # the context and the reply, without its stop id
    tokens: Identities  # the same, with it
    stopped: bool


@dataclass
class Recorder:
    """Renders an episode's messages to tokens, samples each turn, and records it exactly."""

    episode: Episode
    renderer: Renderer
    replica_for: Callable[[int], Replica]  # takes the group
    sampling: Sampling
    seed: tuple[int, ...]
    max_tokens: int  # of a context with its reply

    def __post_init__(self) -> None:
        self.raw_response = ""
        self._earlier: list[_Earlier] = []
        self._as_sampled: dict[str, str] = {}  # by the identity of the message that the agent was given
        self._requests: list[asyncio.Future[Reply]] = []
        self._opening: list[Message] = []

    async def answer_once(self, prompt: Prompt, opening: Tokens | None = None) -> None:
        """For a task without an agent. An `opening` begins the reply, and is context."""
        context = prompt.token_ids if opening is None else np.concatenate([prompt.token_ids, opening])
        self.episode.inherited = inherited = len(context) - len(prompt.token_ids)
        sampling = self.sampling
        if inherited:
            sampling = dataclasses.replace(sampling, max_new_tokens=sampling.max_new_tokens - inherited)
        request = self._request(context, prompt.task.messages, sampling)
        reply = await self.replica_for(self.episode.group).generate(request)
        spoken, content = self._record(request, reply), reply.text
        if inherited:
            whole = np.concatenate([request.context[-inherited:], reply.token_ids])
            self.raw_response = self.renderer.decode(whole, keep_special=True)
            spoken, content = whole[: inherited + len(spoken)], None
        content = self.renderer.decode(spoken) if content is None else content
        self.episode.messages = [*prompt.task.messages, {"role": "assistant", "content": content}]

    async def ask(self, question: Question, limits: AgentSettings) -> Turn | Finish:
        """Samples and records the agent's next turn, or names the limit that ends the episode."""
        if len(self._requests) >= limits.max_turns:
            return "turns"
        specials = self.renderer.special_texts
        messages = observed(question.messages, self._opening, limits.max_observation_chars, specials)
        self._opening = self._opening or messages
        text = self._render(messages, question.tools)
        context = self._encode(text)
        if len(context) >= self.max_tokens:
            return "length"
        sampling = dataclasses.replace(
            self.sampling,
            max_new_tokens=min(self.sampling.max_new_tokens, max(question.max_tokens or self.max_tokens, 1)),
            stop_strings=(*self.sampling.stop_strings, *filter(None, question.stop)),
        )
        has_own_stops = {*sampling.stop_strings} != {*self.sampling.stop_strings}
        if has_own_stops or sampling.max_new_tokens < self.sampling.max_new_tokens:
            self.episode.notes["has_own_limits"] = True
        replica = self.replica_for(self.episode.group)
        request = self._request(context, messages, sampling)
        self._requests.append(running := asyncio.ensure_future(replica.generate(request)))
        await asyncio.wait([running])  # an agent that stops waiting does not cancel it
        if running.exception() is not None:
            return "time"  # ends the agent; `settle` then ends the run
        reply = running.result()
        spoken = self._record(request, reply)
        raw = self.renderer.decode(spoken, keep_special=True)
        turn = read_turn(raw, question, specials, len(self.episode.turn_ends) - 1)
        stopped = len(spoken) < len(reply.token_ids)
        self._earlier.append(_Earlier(text + raw, np.concatenate([context, reply.token_ids]), stopped))
        self._as_sampled[identity(len(messages), turn.message)] = raw
        self.episode.messages = [*messages, turn.message]
        return dataclasses.replace(
            turn, finish=reply.finish, prompt_tokens=len(context), reply_tokens=len(reply.token_ids)
        )

    async def settle(self) -> None:
        """Raises the generator's failure, which is not the agent's."""
        await asyncio.gather(*self._requests)

    def abandon(self) -> None:
        """Cancels the requests that are still running."""
        for request in self._requests:
            request.cancel()

    def _request(self, context: Identities, messages: list[Message], sampling: Sampling) -> Request:
        key = [*self.seed, self.episode.group, self.episode.sample, len(self._requests)]
        seed = int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0])
        if (length := self.max_tokens - len(context)) < sampling.max_new_tokens:
            sampling = dataclasses.replace(sampling, max_new_tokens=length)
        token_ids, media = self.renderer.with_media(context, messages)
        return Request(token_ids, sampling, seed, media=media)

    def _record(self, request: Request, reply: Reply) -> Tokens:
        """Returns the reply without its stop id, which is an action to train on but no part of the text."""
        self.episode.add_turn(request.context, reply, request.media)
        self.raw_response = reply.raw_text or self.renderer.decode(reply.token_ids, keep_special=True)
        return reply.token_ids[:-1] if reply.token_ids[-1] in self.sampling.stop_ids else reply.token_ids

    def _render(self, messages: list[Message], tools: list[Schema]) -> str:
        try:
            text = self.renderer.render_chat(self._with_sampled_turns(messages), tools)
        except ValueError:  # Mistral's templates must see which turns were calls
            text = self.renderer.render_chat(messages, tools)
        return text.encode(errors="replace").decode()  # a tokenizer takes no lone surrogate

    def _with_sampled_turns(self, messages: list[Message]) -> list[Message]:
        """A template would write a parsed tool call in its own way, and not as the policy did."""
        found = [self._as_sampled.get(identity(index, each)) for index, each in enumerate(messages)]
        return [
            each if raw is None else {"role": "assistant", "content": raw}
            for each, raw in zip(messages, found, strict=True)
        ]

    def _encode(self, text: str) -> Identities:
        extended = [each for each in self._earlier if text.startswith(each.text)]
        if not extended:
            return self.renderer.encode([text])[0]
        earlier = max(reversed(extended), key=lambda each: len(each.text))
        (rest,) = self.renderer.encode([text[len(earlier.text) :]], opening=False)
        # The template ends the turn too, usually with the very id that the policy ended it with.
        repeats = earlier.stopped and len(rest) > 0 and rest[0] == earlier.tokens[-1]
        return np.concatenate([earlier.tokens, rest[int(repeats) :]])
