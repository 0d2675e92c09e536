import json

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rlhf.tracking.episode_lines import episode_line, first_groups
from rlhf.tracking.token_texts import TokenTexts
from tests import tiny
from tests.helpers import episode_of, episodes_of, reply_of, train


def byte_level():
    core = Tokenizer(models.BPE({c: n for n, c in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return core


def byte_fallback():
    pieces = ["▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    core.decoder = decoders.Sequence(steps)
    return core


@pytest.mark.parametrize("core", [byte_level, byte_fallback])
def test_a_character_belongs_to_the_token_that_completes_it(core):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core())
    ids, texts = np.array(tokenizer.encode("a é😀b")), TokenTexts(tokenizer)
    assert texts.of(ids) == ["a", " ", "", "é", "", "", "", "😀", "b"]
    assert texts.of(np.delete(ids, 7))[4:] == ["", "", "\ufffd", "b"]
    assert texts.of(ids[:3]) == ["a", " ", "\ufffd"]


def test_annotations_stand_at_their_tokens():
    episode = episode_of([4, 5], reply_of([6, 7]))
    episode.add_turn(np.array([5], np.int32), reply_of([8]))
    episode.advantages, episode.messages = np.array([1, np.nan, 3], np.float32), [{"content": "\ud800\u2028"}]
    line = episode_line(episode, TokenTexts(tiny.make_tokenizer()))
    assert line.isascii() and json.loads(line)["messages"] == episode.messages
    assert [(s["tokens"], s["advantages"], s["learner_logprobs"]) for s in json.loads(line)["sequences"]] == [
        (["a", "b", "c", "d"], [0, 0, 1, None], None),
        (["b", "e"], [0, 3], None),
    ]


@pytest.mark.parametrize(
    ("max_episodes", "max_tokens", "kept"),
    [(12, 120, 12), (11, 120, 8), (12, 79, 4), (3, 120, 3), (12, 1, 1)],
)
def test_the_sample_is_whole_groups_within_both_limits(max_episodes, max_tokens, kept):
    episodes = [episode_of([1] * 6, reply_of([2] * 4), n // 4, n % 4) for n in range(12)]
    assert first_groups(episodes, max_episodes, max_tokens) == episodes[:kept]


def test_a_run_writes_what_the_learner_saw(recipe):
    train(recipe, "train.steps=1", "eval.sets={}", "tracking.tokens_per_step=130")
    episodes = episodes_of(recipe, 1)
    assert len(episodes) == 4
    for episode in episodes:
        (sequence,) = episode["sequences"]
        assert "".join(sequence["tokens"]).startswith(f"<s>u:{episode['messages'][0]['content']}<end>a:")
        assert sequence["learner_logprobs"] == pytest.approx(sequence["logprobs"], abs=1e-3)
        assert sequence["advantages"] == pytest.approx(
            np.multiply(sequence["action_mask"], episode["advantage"])
        )
