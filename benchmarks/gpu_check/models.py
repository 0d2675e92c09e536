"""Random models of the Qwen2 architecture, with a made-up tokenizer."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

QWEN_0_5B = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}
QWEN_7B = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
}
QWEN = {"0.5B": QWEN_0_5B, "7B": QWEN_7B}
QWEN_TOKENS = 151665  # an odd number, and fewer than its output layer has
FIRST_WORD = 257  # the tokens before it are the end of text and the bytes
# Its weights are large, since at the usual scale even wrong positions go unseen.
TINY = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}


def save_description(folder: Path, sizes: dict[str, Any]) -> str:
    """Writes the config and the tokenizer, without weights."""
    ends = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    usual = {"tie_word_embeddings": True, "max_position_embeddings": 32768}
    transformers.AutoConfig.for_model("qwen2", **usual | ends | sizes).save_pretrained(folder)
    _tokenizer(min(sizes["vocab_size"], QWEN_TOKENS)).save_pretrained(folder)
    return str(folder)


def save_random_model(
    folder: Path, sizes: dict[str, Any], dtype: torch.dtype, mean_reply: int | None = None
) -> str:
    """Random weights draw all tokens about equally. So for `mean_reply`, one in that many is a stop token."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(save_description(folder, sizes))
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if mean_reply:
        model.generation_config.eos_token_id = [*range(0, min(config.vocab_size, QWEN_TOKENS), mean_reply)]
    model.save_pretrained(folder)
    return str(folder)


def _tokenizer(size: int) -> Any:
    """Byte-level BPE, which is what Qwen2's tokenizer class reads. Each word is a space and some letters."""
    vocabulary = {
        token: index
        for index, token in enumerate(["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())])
    }
    merges, stems = list[tuple[str, str]](), ["Ġ"]
    for stem in stems:
        for letter in "abcdefghijklmnopqrstuvwxyz"[: size - len(vocabulary)]:
            merges.append((stem, letter))
            stems.append(stem + letter)
            vocabulary[stem + letter] = len(vocabulary)
    core = Tokenizer(models.BPE(vocabulary, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|endoftext|>", pad_token="<|endoftext|>"
    )
