"""The model that methods ask for lessons and instructions: the policy, or a server's."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rlhf.agents.guidance import without_markup
from rlhf.chat.thoughts import Thought
from rlhf.concurrency import all_of
from rlhf.episode import Context, Task
from rlhf.planning.plan import Plan
from rlhf.recipe.experience import WriterSettings
from rlhf.rewards.failures import RewardFailure, with_retries
from rlhf.rewards.json_server import JsonServer, chat_url, read_key
from rlhf.training.rollouts import Rollouts

_REQUESTS_AT_ONCE = 16


class Writer:
    """Writes texts for the methods. One that fails is left out with a warning, and the step goes on."""

    def __init__(
        self, settings: WriterSettings, plan: Plan, rollouts: Rollouts, warn: Callable[[str], None]
    ) -> None:
        self._settings, self._plan, self._rollouts, self._warn = settings, plan, rollouts, warn
        self._slots = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        key = read_key(settings.api_key_env, "The writer")
        self._server = (
            JsonServer(chat_url(settings.url), key, settings.timeout_seconds) if settings.url else None
        )

    async def write(self, requests: list[str], random: np.random.Generator) -> list[str | None]:
        """Answers each request, as a conversation of its own."""
        seeds = random.integers(2**31, size=len(requests)).tolist()
        ask = self._ask_server if self._server else self._ask_policy
        answers = await all_of(map(ask, requests, seeds))
        if failures := [each for each in answers if isinstance(each, RewardFailure)]:
            self._warn(
                f"{len(failures)} of the writer's {len(answers)} texts are left out: it {failures[0]}."
            )
        return [self._answer_in(each) if isinstance(each, str) else None for each in answers]

    def _answer_in(self, text: str) -> str:
        """The answer without the reasoning before it, and safe to put into a prompt."""
        return without_markup(text[len(Thought().opening_of(text)) :], self._plan.renderer.markup).strip()

    async def close(self) -> None:
        """Ends its connections."""
        if self._server is not None:
            await self._server.close()

    async def _ask_server(self, request: str, seed: int) -> str | RewardFailure:
        server, settings = self._server, self._settings
        assert server is not None
        messages = [{"role": "user", "content": request}]
        body = {
            "model": settings.model,
            "messages": messages,
            "max_tokens": settings.max_new_tokens,
            "seed": seed,
        }
        try:
            async with self._slots:
                answer = await with_retries(lambda: server.post(body))
        except RewardFailure as failure:
            return failure
        match answer:
            case {"choices": [{"message": {"content": str(text)}}, *_]}:
                return text
        return RewardFailure(f"got {answer!r:.100}, which holds no text")

    async def _ask_policy(self, request: str, seed: int) -> str | RewardFailure:
        plan, renderer, length = self._plan, self._plan.renderer, self._settings.max_new_tokens
        task = Task("", renderer.markup.sub(" ", request), None, "", {}, "a request to the writer")
        (tokens,) = renderer.encode([renderer.render(task)])
        if len(tokens) + length > (limit := plan.engine_spec.longest_episode):
            return RewardFailure(f"was asked with {len(tokens)} tokens, and has room for {limit} in all")
        stop_ids = plan.model.stop_ids.union(renderer.end_ids.values())
        sampling = replace(
            plan.workloads[0].sampling, max_new_tokens=length, stop_ids=stop_ids, stop_strings=()
        )
        (reply,) = await self._rollouts.reply_to(sampling, [Context(tokens)], np.random.default_rng(seed))
        return reply.text or ""
