"""Samples an episode's turns, and records the exact tokens that the policy saw and wrote."""

import asyncio
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rlhf.agents.forcing import fitted, forced_opening, with_schema_stated
from rlhf.agents.guidance import Guidance
from rlhf.agents.history import Exchange, History
from rlhf.agents.messages import Observations, as_turn, before_stops
from rlhf.agents.turn import Question, Turn
from rlhf.algorithms.methods.base import Guide
from rlhf.chat import probes
from rlhf.data.chat import Renderer
from rlhf.data.messages import with_system
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode, Finish, Identities, Message, Reply, Tokens
from rlhf.errors import InputError
from rlhf.generation.interface import Replica, Request, Sampling
from rlhf.recipe.agent import AgentSettings


@dataclass
class Recorder:
    """Renders an episode's messages to tokens, samples each turn, and records it exactly."""

    episode: Episode
    renderer: Renderer
    replica_for: Callable[[int], Replica]  # takes the group
    sampling: Sampling
    seed: tuple[int, ...]
    max_tokens: int  # of a context with its reply
    system: str | None = None  # for conversations that have no system message
    guides: Sequence[Guide] = ()

    def __post_init__(self) -> None:
        self.raw_response = ""
        self._guidance = Guidance(self.guides, self.episode, self.renderer.markup) if self.guides else None
        self._requests: list[asyncio.Future[Reply]] = []
        self._conversation: tuple[Observations, History] | None = None

    async def answer_once(self, prompt: Prompt, opening: Tokens | None = None) -> None:
        """Samples the one reply to a task without an agent. An `opening` begins it, and is context."""
        asked, observation = self._guided(prompt)
        context = asked if opening is None else np.concatenate([asked, opening])
        self.episode.inherited = inherited = len(context) - len(asked)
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
        if self._guidance:
            self._guidance.record(observation, self.episode.messages[-1])

    def _guided(self, prompt: Prompt) -> tuple[Identities, str]:
        if self._guidance is None:
            return prompt.token_ids, ""
        messages, observation = self._guidance.shown((task := prompt.task).messages)
        text = "\n\n".join(each["content"] for each in messages) if self.renderer.template is None else None
        (tokens,) = self.renderer.encode(
            [text or self.renderer.render(dataclasses.replace(task, prompt=messages))]
        )
        if len(tokens) >= self.max_tokens:
            raise InputError(
                f"With its advice and instructions, {task.origin} has {len(tokens)} tokens, and the limit is "
                f"{self.max_tokens}. Shorten them, or raise rollout.max_episode_tokens."
            )
        return tokens, observation

    async def ask(self, question: Question, limits: AgentSettings) -> Turn | Finish:
        """Samples and records the agent's next turn, or names the limit that ends the episode."""
        if len(self._requests) >= limits.max_turns:
            return "turns"
        if question.tools and (why := self.renderer.format.unreadable):
            raise ValueError(
                f"the chat template cannot be used with tools, since {why}. Set data.chat_template"
            )
        if self._conversation is None:
            self._conversation = (
                Observations(limits.max_observation_chars, self.renderer.markup),
                History(self.renderer, limits.append_only),
            )
        observations, history = self._conversation
        messages = with_system(observations.shown(question), self.system)
        guidance = self._guidance if question.train else None
        shown, observation = guidance.shown(messages) if guidance else (messages, "")
        exchange = history.prompt(with_schema_stated(shown, question), question.tools)
        opening = forced_opening(question, self.renderer, exchange.text)
        context = np.concatenate([exchange.context, opening])
        if len(context) >= self.max_tokens:
            return "length"
        request = self._request(context, exchange.messages, self._sampling_for(question))
        number = len(self._requests)
        running = asyncio.ensure_future(self.replica_for(self.episode.group).generate(request))
        self._requests.append(running)
        await asyncio.wait([running])  # an agent that stops waiting does not cancel it
        if running.exception() is not None:
            return "time"  # ends the agent; `settle` then ends the run
        reply = running.result()
        exchange.reply = np.concatenate([opening, reply.token_ids])
        exchange.stopped = reply.token_ids[-1] in request.sampling.stop_ids
        answer_only = limits.answer_only or question.json_schema is not None
        turn = self._read(exchange, history, question, number, answer_only)
        index = len(self.episode.turn_ends) if question.train else -1
        if question.train:
            self._record(request, reply)
            if len(opening):
                self.raw_response = self.renderer.decode(exchange.reply, keep_special=True)
            self.episode.messages = [*(messages if guidance else exchange.messages), turn.message]
            if guidance:
                guidance.record(observation, turn.message)
            if question.role is not None:
                self.episode.turn_roles[index] = question.role
        return dataclasses.replace(
            turn,
            finish=reply.finish,
            index=index,
            prompt_tokens=len(context),
            reply_tokens=len(reply.token_ids),
        )

    def _sampling_for(self, question: Question) -> Sampling:
        """A turn also ends where the template ends one, which a model's own stop ids may not cover."""
        sampling = dataclasses.replace(
            self.sampling,
            max_new_tokens=min(self.sampling.max_new_tokens, max(question.max_tokens or self.max_tokens, 1)),
            stop_ids=self.sampling.stop_ids and self.sampling.stop_ids.union(self.renderer.end_ids.values()),
            stop_strings=(*self.sampling.stop_strings, *filter(None, question.stop)),
        )
        has_own_stops = {*sampling.stop_strings} != {*self.sampling.stop_strings}
        if question.train and (has_own_stops or sampling.max_new_tokens < self.sampling.max_new_tokens):
            self.episode.notes["has_own_limits"] = True
        return sampling

    def _read(
        self, exchange: Exchange, history: History, question: Question, number: int, answer_only: bool
    ) -> Turn:
        """Reads an exchange's reply, for the agent and for the history."""
        decode, chat = self.renderer.decode, self.renderer.format
        exchange.raw = decode(exchange.reply[:-1] if exchange.stopped else exchange.reply, keep_special=True)
        stop = decode(exchange.reply[-1:], keep_special=True) if exchange.stopped else None
        whole = chat.read(exchange.raw, question.tools, exchange.text, stop)
        cut = before_stops(exchange.raw, question)
        reading = whole if cut == exchange.raw else chat.read(cut, question.tools, exchange.text)
        reading, was_repaired = fitted(reading, question)
        turn = as_turn(reading, self.renderer.special_texts, number, answer_only)
        exchange.message = chat.message(exchange.raw, whole, exchange.text, turn.tool_calls)
        if was_repaired:
            exchange.message = probes.reply(reading.answer, *turn.tool_calls)
        history.add(exchange, whole, turn)
        return dataclasses.replace(turn, was_repaired=was_repaired)

    async def settle(self) -> None:
        """Waits for the open requests, and raises any failure of the generator, which is not the agent's."""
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
