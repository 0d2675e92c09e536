"""Asks a server for a reward: one that speaks OpenRLHF's protocol, or a judge behind OpenAI's."""

import asyncio

from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards.call import Call, Score
from rlhf.rewards.failures import RewardFailure
from rlhf.rewards.json_server import JsonServer, chat_url, read_key
from rlhf.rewards.judge import JudgeRequest, RankingRequest


def server_of(settings: RewardSettings) -> JsonServer:
    """The client for a reward's server. Raises InputError if its key is not set."""
    key, url = read_key(settings.api_key_env, f"The reward '{settings.title}'"), str(settings.url)
    return JsonServer(chat_url(url) if settings.judge else url, key, settings.timeout_seconds)


class ServerCaller:
    """Calls a reward server or a judge. It needs no process, since closing a connection ends a request."""

    def __init__(self, settings: RewardSettings) -> None:
        self._settings, self._server = settings, server_of(settings)
        self._slots = asyncio.Semaphore(settings.max_concurrent)

    async def call(self, call: Call) -> list[Score]:
        async with self._slots:
            if self._settings.rank:
                ranking = RankingRequest.of(self._settings, call.kwargs)
                return call.read(
                    [0.5] if call.count == 1 else ranking.rewards(await self._server.post(ranking.body))
                )
            if self._settings.judge:
                request = JudgeRequest.of(self._settings, call.kwargs)
                return call.read(request.reward(await self._server.post(request.body)))
            body = {"query" if name == "queries" else name: each for name, each in call.kwargs.items()}
            answer = await self._server.post(body)
        scores = call.read(answer)
        if scores[0].value is None and scores[0].failure is None:  # in this protocol, null is a failure
            raise RewardFailure("got null from its server")
        return scores

    async def close(self) -> None:
        await self._server.close()
