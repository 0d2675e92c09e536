"""The chat templates that `trl` ships, each on a tokenizer of bytes that has the template's markers."""

import asyncio
import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from rlhf.agents.policy import Policy
from rlhf.agents.recorder import Recorder
from rlhf.data.chat import Renderer
from rlhf.data.messages import read_messages
from rlhf.data.transcripts import Transcriber
from rlhf.episode import Episode, Task
from rlhf.generation.interface import Sampling
from rlhf.recipe.agent import AgentSettings
from rlhf.recipe.data import TemplateSettings
from tests import tiny
from tests.helpers import reply_of

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(each.stem for each in FOLDER.glob("*.jinja"))
# The stop tokens in each family's generation config, beside the tokenizer's own end.
STOPS = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "gemma4|diffusion_gemma": "<turn|> <|tool_response>",
    "gemma": "<end_of_turn>",
    "glm": "<|user|> <|observation|>",
    "gptoss": "<|return|> <|call|>",
    "idefics|smolvlm": "<end_of_utterance> <|im_end|>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama": "<|eot_id|> <|eom_id|>",
    "muse": "<|eot|>",
    "phi": "<|end|> <|im_end|>",
    "": "<|im_end|>",
}
_SPECIAL = re.compile(r"<[|\uff5c][^<>\s'{}]+>|<[^<>\s'{}]+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>")
_PLAIN = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant)>")


def tokenizer_for(name, template=None):
    template = template or (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )
    tokenizer.stops = ["<eos>", *next(each for start, each in STOPS.items() if re.match(start, name)).split()]
    special = {*_SPECIAL.findall(template), *tokenizer.stops, "<|python_tag|>", "<|constrain|>"}
    tokenizer.add_tokens([AddedToken(each, special=True) for each in sorted(special)])
    tokenizer.add_tokens(sorted({*_PLAIN.findall(template)} - special))
    return tokenizer


def save_model(folder, name="qwen2_5"):
    """A tiny random model with that template, which can read and write any text."""
    tokenizer = tokenizer_for(name)
    ids = {
        "vocab_size": len(tokenizer),
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    tiny.save_model("llama", folder, max_position_embeddings=2**14, **ids)
    stops = tokenizer.convert_tokens_to_ids(tokenizer.stops)
    transformers.GenerationConfig(eos_token_id=stops).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class Family:
    def __init__(self, name, template=None, **variables):
        self.tokenizer, self.variables = tokenizer_for(name, template), variables
        self.stop_ids = frozenset(self.tokenizer.convert_tokens_to_ids(self.tokenizer.stops))
        self.renderer = Renderer(
            self.tokenizer, TemplateSettings(template_kwargs=variables), None, self.stop_ids
        )

    def stock(self, messages, tools, awaits_reply):
        options = {"tools": tools or None, "add_generation_prompt": awaits_reply, "tokenize": False}
        return self.tokenizer.apply_chat_template(messages, **options, **self.variables)

    def taught(self, messages, tools=()):
        """The context and the target of each of the assistant's turns in SFT."""
        prompt, *turns = read_messages(messages, "row")
        task, found = Task("0a", [prompt], None, "rows", {"tools": list(tools)}, "rows.jsonl line 1"), []
        record = SimpleNamespace(add_turn=lambda context, reply, _: found.append((context, reply.token_ids)))
        Transcriber(self.renderer, self.stop_ids).replay(record, task, turns)
        return [tuple(map(self.tokenizer.decode, each)) for each in found]

    def play(self, agent, replies, **settings):
        """Runs `agent(policy)` on these replies. Gives its result, the episode and the contexts."""
        contexts, episode, limits = [], Episode("0a", 0, 0), AgentSettings(function="a.py:a", **settings)

        async def generate(request):
            contexts.append(self.tokenizer.decode(request.context))
            ids = self.tokenizer.encode(replies[len(contexts) - 1], add_special_tokens=False)
            assert request.sampling.stop_ids.isdisjoint(ids[:-1])
            return reply_of(ids, "stop" if ids[-1] in request.sampling.stop_ids else "length")

        sampling, replica = Sampling(999, stop_ids=self.stop_ids), SimpleNamespace(generate=generate)
        recorder = Recorder(episode, self.renderer, lambda _: replica, sampling, (0,), 10**6)

        async def run():
            result = await agent(Policy(lambda question: recorder.ask(question, limits)))
            await recorder.settle()
            return result

        return asyncio.run(run()), episode, contexts
