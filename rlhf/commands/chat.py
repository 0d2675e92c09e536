"""`rlhf chat`: talks to a model, with the template, system prompt and experience that it was trained with."""

import secrets
import sys
from pathlib import Path

from rlhf.checkpoint.saved_models import saved_model
from rlhf.commands.export import loadable
from rlhf.concurrency import run_to_end
from rlhf.episode import Message, Task
from rlhf.errors import InputError
from rlhf.experience.method import has_experience, open_experience
from rlhf.generation.interface import Request, Sampling
from rlhf.generation.native.engine import NativeEngine
from rlhf.models.backbone import Backbone
from rlhf.models.description import describe_model
from rlhf.models.role import Role, RoleSpec
from rlhf.recipe.data import TemplateSettings
from rlhf.recipe.models import ModelSettings
from rlhf.recipe.paths import folder_or_hub_name
from rlhf.recipe.rollout import DEFAULT_CACHE_TOKENS
from rlhf.tracking.text import printable


def chat(
    model: str, system: str | None, temperature: float, max_new_tokens: int, trust_remote_code: bool
) -> None:
    """Answers each line of standard input. A model without a chat template continues each line alone."""
    if not temperature >= 0 or max_new_tokens < 1:
        raise InputError("--temperature should be 0 or more, and --max-new-tokens at least 1.")
    saved = saved_model(folder_or_hub_name(model, Path.cwd()))
    with loadable(saved, trust_remote_code) as path:
        settings = ModelSettings(path=path, trust_remote_code=trust_remote_code)
        if (record := describe_model(settings).source.record) and "logprobs" not in record.outputs:
            raise InputError(f"{saved} was trained to score text, not to write it. Name a language model.")
        policy = Role(Backbone(settings), RoleSpec("policy", settings, ("logprobs",)), seed=0)
    description = policy.backbone.description
    renderer = description.renderer(TemplateSettings())
    if system and renderer.template is None:
        raise InputError(f"{saved} has no chat template, and so takes no system prompt. Leave --system out.")
    system = record.system_prompt if system is None and record else system
    limit = min(description.context_length or DEFAULT_CACHE_TOKENS, DEFAULT_CACHE_TOKENS)
    engine = NativeEngine(policy, limit, 1)
    stop_ids = description.stop_ids.union(renderer.end_ids.values())
    experience = open_experience(saved.path, renderer) if has_experience(saved.path) else None
    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    _say(f"{saved}. /new starts another conversation, and Ctrl-D leaves.")
    history = opening
    while (line := _read_line()) is not None:
        if line.strip() in ("", "/new"):
            history = opening if line.strip() else history
            continue
        asked = [*history, {"role": "user", "content": line}]
        shown = asked if experience is None else experience.advised(asked)
        prompt = shown if renderer.template else "\n\n".join(each["content"] for each in shown)
        text = renderer.render(
            Task(id="", prompt=prompt, answer=None, source="", row={}, origin="your message")
        )
        (context,) = renderer.encode([text])
        if (room := min(max_new_tokens, limit - len(context))) < 1:
            _say(f"The conversation would pass {limit} tokens. Start another with /new.")
            continue
        sampling = Sampling(room, temperature, None, 1.0, stop_ids)
        reply = run_to_end(engine.generate(Request(context, sampling, secrets.randbits(63))))
        spoken = reply.token_ids[:-1] if reply.token_ids[-1] in stop_ids else reply.token_ids
        print(printable(renderer.decode(spoken)), flush=True)
        if reply.finish != "stop":
            _say(f"The reply was cut at {room} tokens.")
        if renderer.template is not None:
            raw = renderer.decode(spoken, keep_special=True)
            reading = renderer.format.read(raw, [], text, "")
            history = [*asked, renderer.format.message(raw, reading, text, [])]


def _read_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "")
    except EOFError:
        return None


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
