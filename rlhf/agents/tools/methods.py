"""An environment's public methods as tools, as TRL's `environment_factory` has them."""

import inspect
from contextlib import suppress
from functools import cache
from types import MethodType
from typing import Any

from rlhf.agents.calling import OwnThread
from rlhf.agents.policy import Policy, checked_reward
from rlhf.agents.tools.functions import FunctionTool
from rlhf.agents.tools.loop import Toolbox
from rlhf.episode import ENVIRONMENT, Message
from rlhf.errors import InputError
from rlhf.images import with_inline_images
from rlhf.user_code import instance_of

_NOT_TOOLS = ("reset", "get_reward", "close")


@cache
def method_tools(kind: type) -> list[FunctionTool]:
    """A class's public methods as tools. Raises InputError for a method that cannot be one."""
    members = inspect.getmembers(kind, inspect.isfunction)
    public = {name: each for name, each in members if name not in _NOT_TOOLS and not name.startswith("_")}
    is_static = {name: isinstance(inspect.getattr_static(kind, name), staticmethod) for name in public}
    return [
        FunctionTool(each if is_static[name] else MethodType(each, kind)) for name, each in public.items()
    ]


def tools_of(code: Any) -> list[FunctionTool]:
    """A function is one tool, as is an object that can be called. Any other class's methods are tools."""
    code = instance_of(code, "tool") if inspect.isclass(code) else code
    kind: Any = type(code)
    if not callable(code):
        if not (methods := method_tools(kind)):
            raise InputError(f"The class {kind.__name__} has no public method to be a tool. Define one.")
        return [each.bound(getattr(code, each.name)) for each in methods]
    if inspect.isfunction(kind.__call__):
        return [FunctionTool(code.__call__, name=kind.__name__)]
    return [FunctionTool(code)]


def toolbox_of(environment: Any, thread: OwnThread, policy: Policy, reference: str) -> Toolbox:
    """An environment's tools and score. `reference` names its file, which a reward's process imports too."""

    async def score() -> float | None:
        reward = await thread.call(environment.get_reward) if hasattr(environment, "get_reward") else None
        policy.outcome.artifacts[ENVIRONMENT] = reference, *_copyable_state(environment)
        return None if reward is None else checked_reward(reward)

    kind: type = type(environment)
    return Toolbox(
        [each.bound(getattr(environment, each.name), thread) for each in method_tools(kind)], score
    )


def with_observation(messages: list[Message], observation: Any) -> list[Message]:
    """Adds what `reset` returned to the last message."""
    if observation is None:
        return messages
    *earlier, last = messages
    added = with_inline_images({"content": [observation] if isinstance(observation, str) else observation})
    images = {"images": [*last.get("images", ()), *added["images"]]} if "images" in added else {}
    return [*earlier, last | {"content": last["content"] + added["content"]} | images]


def _copyable_state(environment: Any) -> tuple[bytes, dict[str, bytes]]:
    """Its class and attributes, for rewards in other processes. A connection or a lock is left out."""
    import cloudpickle  # the class may have been defined in a notebook

    state = {}
    for name, value in {"__class__": type(environment), **getattr(environment, "__dict__", {})}.items():
        with suppress(Exception):  # pickling fails in many ways
            state[name] = cloudpickle.dumps(value)
    return state.pop("__class__", b""), state
