import numpy as np
import pytest
import torch

from rlhf.errors import InputError
from rlhf.learning.microbatches import split_by_tokens
from rlhf.models import head
from rlhf.models.attention import interface as attention
from rlhf.models.attention.interface import AttentionLayer
from rlhf.models.attention.tree import build_tree
from rlhf.models.attention.tree_attention import TreeAttention
from rlhf.models.backbone import Backbone
from tests import tiny
from tests.helpers import episode_of, make_learner, model_settings, reply_of, tokens


def test_the_example_in_the_module():
    tree = build_tree([np.array(ids, np.int32) for ids in ([1, 2, 3, 4], [1, 2, 5], [6, 7])])
    assert tree.token_ids.tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert tree.depth.tolist() == [0, 1, 2, 3, 2, 0, 1]
    assert tree.end.tolist() == [5, 5, 4, 4, 5, 7, 7]


@pytest.mark.parametrize("seed", range(20))
def test_each_token_appears_once_and_sees_exactly_its_prefix(seed):
    random = np.random.default_rng(seed)
    sequences = [
        random.choice([1, 256, 70_000], size=random.integers(1, 30)).astype(np.int32) for _ in range(20)
    ]
    tree, window = build_tree(sequences), [None, 3, 11][seed % 3]
    assert len(tree.token_ids) == len({tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))})
    blocks = TreeAttention(tree, torch.device("cpu")).blocks(window)
    seen = [keys[row].tolist() for keys, mask in blocks for row in mask]
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert np.array_equal(tree.token_ids[path], sequence)
        for depth, token in enumerate(path):
            assert seen[token] == path[: depth + 1][-(window or 0) :].tolist()


def test_attention_keeps_nothing_quadratic():
    random = np.random.default_rng(0)
    tree = build_tree([tokens(random, 4000), tokens(random, 4000)])
    attend, count, saved = TreeAttention(tree, torch.device("cpu")), len(tree.token_ids), []
    query = torch.randn(count, 1, 4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.numel()) or tensor, lambda t: t
    ):
        attend(AttentionLayer(0, None, 1.0, None), query, query, query, None)
    assert sum(saved) == 3 * query.numel() and not attend._kept
    assert max(mask.numel() for _, mask in attend.blocks(None)) <= 64 * (4000 + 64)


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("budget", [1, 40, 90, 10_000])
def test_microbatches_hold_the_budget_and_every_episode(budget, share):
    random = np.random.default_rng(budget)
    prompts = [tokens(random, 20) for _ in range(4)]
    episodes = [
        episode_of(prompts[i % 4], reply_of(tokens(random, random.integers(1, 12))), i % 4) for i in range(24)
    ]
    examples = split_by_tokens([(episode,) for episode in episodes], budget, share)
    batches = [[episodes.index(episode) for (episode,) in batch] for batch in examples]
    assert sorted(index for batch in batches for index in batch) == list(range(24))
    for batch in batches:
        rows = [episodes[index].sequences[0].token_ids for index in batch]
        cost = len(build_tree(rows).token_ids) if share else len(rows) * max(map(len, rows))
        assert cost <= budget or len(batch) == 1
    if share and budget == 90:  # each group fits, so none is split
        assert sum(len({episodes[index].group for index in batch}) for batch in batches) == 4
    if budget == 10_000:
        assert len(batches) == 1


def test_a_window_that_we_misread_is_caught_even_if_it_is_long(tmp_path, monkeypatch):
    folder = tiny.save_model("gemma3", tmp_path, sliding_window=400)
    assert Backbone(model_settings(folder)).model.config.sliding_window == 400
    assert attention.layer_windows(Backbone(model_settings(folder)).model.config) == [400, None]
    monkeypatch.setattr("rlhf.models.attention.decoder.layer_windows", lambda config: [None, None])
    assert "differ" in Backbone(model_settings(folder)).plain_rows_reason


def test_a_head_that_we_misread_is_refused(tmp_path):
    folder = tiny.save_model("llama", tmp_path, logit_scale=2.0)  # a key that Llama itself ignores
    with pytest.raises(InputError, match="transforms its logits"):
        Backbone(model_settings(folder))


@pytest.mark.parametrize("lora", [True, False])
def test_logprobs_in_chunks_equal_those_in_one_piece(model_folder, monkeypatch, lora):
    language_head = make_learner(model_folder("gemma2"), lora).backbone.head
    hidden, targets = torch.randn(40, 32, requires_grad=True), torch.arange(40)
    expected = language_head.logits(hidden, 0.7).log_softmax(-1)[targets, targets]
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 7 * tiny.VOCABULARY)
    rows, project = [], language_head.projection.forward
    language_head.projection.forward = lambda chunk: rows.append(len(chunk)) or project(chunk)
    fused = head.fused_logprobs
    monkeypatch.setattr(head, "fused_logprobs", lambda *given: rows.append(len(given[-1])) or fused(*given))
    actual = language_head.logprobs(hidden, targets, 0.7)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(side @ targets.float(), hidden) for side in (actual, expected)),
        atol=1e-4,
        rtol=1e-4,
    )
    assert max(rows) == 7
