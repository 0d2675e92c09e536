"""Each fast path against the plain one, and what happens when it fails its probe."""

import re

import numpy as np
import pytest
import torch

from rlhf.generation.interface import Sampling
from rlhf.generation.native import cached_attention, sparse_attention
from rlhf.generation.native.sampling import pick_tokens
from rlhf.learning.microbatches import split_by_tokens
from rlhf.models.attention import flex_attention, tree_attention
from rlhf.models.attention.blocks import as_bias, attend_blocks
from rlhf.models.attention.flex_attention import TILE, FlexTreeAttention
from rlhf.models.attention.interface import AttentionLayer
from rlhf.models.attention.tree import build_tree
from rlhf.models.attention.tree_attention import TreeAttention
from rlhf.models.backbone import Backbone
from rlhf.models.fast_paths import with_gradients
from rlhf.models.kernels import fused_decoder, products
from rlhf.recipe.models import LoraSettings
from tests import helpers
from tests.helpers import (
    assert_same_replies,
    branching_episodes,
    episode_of,
    generate,
    make_engine,
    make_learner,
    mixed_requests,
    model_settings,
    policy_batch,
    relative_error,
    reply_of,
    tokens,
    transfer,
)

CPU = torch.device("cpu")


def outcome(folder, **model):
    learner, engine = make_learner(folder, model=model), make_engine(folder, **model)
    transfer(learner, engine, 1)
    learner.accumulate_gradient("policy", policy_batch(branching_episodes(), correction="none"))
    return learner, generate(engine, mixed_requests())


def assert_same_outcome(fast, plain):
    assert_same_replies(fast[1], plain[1])
    assert relative_error(*(each.optimizers["policy"].gradients() for each, _ in (fast, plain))) < 1e-4


def is_fused(learner):
    return isinstance(learner.backbone.model.base_model.layers[1].forward, fused_decoder._FusedLayer)


@pytest.fixture
def fresh_probes():
    probes = products.uses_onednn, sparse_attention.sparse_is_exact
    for probe in probes:
        probe.cache_clear()
    yield
    for probe in probes:
        probe.cache_clear()


@pytest.mark.parametrize("architecture", fused_decoder.KNOWN_MODELS)
@pytest.mark.parametrize("targets", [None, ["k_proj", "down_proj"]])
def test_the_fused_layer_is_the_stock_one(model_folder, monkeypatch, capsys, architecture, targets):
    monkeypatch.setattr(
        helpers, "LoraSettings", lambda **sizes: LoraSettings(**sizes, target_modules=targets)
    )
    fast, plain = (outcome(model_folder(architecture), fast_paths=each) for each in (True, False))
    assert (is_fused(fast[0]), is_fused(plain[0])) == (True, False)
    assert_same_outcome(fast, plain)
    assert "running without" not in capsys.readouterr().err


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
@pytest.mark.parametrize("amd", [True, False])
def test_either_library_of_products_will_do(model_folder, monkeypatch, fresh_probes, architecture, amd):
    monkeypatch.setattr(products, "is_amd", lambda: amd)
    assert_same_outcome(*(outcome(model_folder(architecture), fast_paths=each) for each in (True, False)))
    assert products.uses_onednn() == (amd and torch.backends.mkldnn.is_available())


@pytest.mark.parametrize(("capability", "expected"), [("AVX2", [511, 512]), ("AVX512", [511, 512, 512])])
def test_many_rows_leave_onednn_unless_it_has_avx512_or_packed_weights(
    monkeypatch, fresh_probes, capability, expected
):
    monkeypatch.setattr(products, "is_amd", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    if not products.uses_onednn():
        pytest.skip("This build of torch has no oneDNN.")
    seen, onednn = [], products._onednn_matmul
    monkeypatch.setattr(products, "_onednn_matmul", lambda x, *rest: seen.append(len(x)) or onednn(x, *rest))
    weight, rows = torch.randn(24, 16), torch.randn(512, 16)
    for inputs, layout in ((rows[:511], weight), (rows, products.pack(weight)), (rows, weight)):
        torch.testing.assert_close(products.matmul(inputs, layout), inputs @ weight.T)
    assert seen == expected


def broken(*_, **__):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("target", "replacement", "message"),
    [
        ("models.kernels.fused_decoder.rotate", lambda heads, *_: heads, "fused decoder layer.*differs"),
        ("models.kernels.fused_logprobs.matmul", broken, "fused log-probability.*no such kernel"),
        ("models.kernels.products._onednn_pack", broken, "oneDNN.*no such kernel"),
        ("generation.native.sparse_attention.embedding_bag", broken, "sparse attention.*no such kernel"),
    ],
)
def test_a_fast_path_that_fails_is_left_out_with_a_message(
    model_folder, monkeypatch, capsys, fresh_probes, target, replacement, message
):
    monkeypatch.setattr(f"rlhf.{target}", replacement)
    monkeypatch.setattr(products, "is_amd", lambda: "oneDNN" in message)
    assert_same_outcome(outcome(model_folder()), outcome(model_folder(), fast_paths=False))
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma3"])
def test_sparse_attention_gives_the_blocks_replies(model_folder, monkeypatch, architecture):
    def replies(cost):
        monkeypatch.setattr(cached_attention, "SPARSE_PAIR_COST", cost)
        return generate(make_engine(model_folder(architecture)), mixed_requests())

    assert_same_replies(replies(0), replies(np.inf))


def random_tree(seed):
    random = np.random.default_rng(seed)
    sequences = [tokens(random, random.integers(1, 500))]
    for _ in range(3):
        stem = sequences[random.integers(len(sequences))]
        sequences.append(
            np.append(stem[: random.integers(len(stem))], tokens(random, random.integers(1, 300)))
        )
    return build_tree(sequences)


def random_heads(tree):
    return [torch.randn(len(tree.end), heads, 8) for heads in (4, 2, 2)]


@pytest.mark.parametrize("max_kept", [0, 99])
@pytest.mark.parametrize(("window", "softcap", "sinks"), [(None, None, None), (200, 1.5, torch.arange(4.0))])
def test_batches_of_blocks_give_the_gradient_of_one_whole_mask(monkeypatch, max_kept, window, softcap, sinks):
    monkeypatch.setattr(tree_attention, "MAX_KEPT", max_kept)
    tree, layer = random_tree(0), AttentionLayer(0, window, 0.3, softcap)
    parts, places, depth = random_heads(tree), np.arange(len(tree.end)), tree.depth
    mask = (
        (places <= places[:, None])
        & (places[:, None] < tree.end)
        & (depth[:, None] - depth < (window or 9999))
    )
    bias = as_bias(torch.tensor(mask), torch.float32)[None]
    actual = with_gradients(lambda *each: TreeAttention(tree, CPU)(layer, *each, sinks), *parts)
    expected = with_gradients(
        lambda *each: attend_blocks(layer, *(x[None] for x in each), sinks, bias)[0], *parts
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_flex_attention_skips_only_tiles_that_are_unseen_and_trusts_only_full_ones(seed):
    mask = FlexTreeAttention(random_tree(seed), CPU)._mask([None, 5, 300][seed % 3])
    places = torch.arange(mask.seq_lengths[0])
    seen = mask.mask_mod(0, 0, places[:, None], places).unflatten(0, (-1, TILE)).unflatten(2, (-1, TILE))
    for row, tiles in enumerate(seen.transpose(1, 2).flatten(2)):
        mixed = mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]].tolist()
        full = mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]].tolist()
        assert set(tiles.any(1).nonzero().flatten().tolist()) <= {*mixed, *full}
        assert full == tiles.all(1).nonzero().flatten().tolist() and not {*mixed} & {*full}


def test_without_branches_flex_attention_has_the_tiles_of_plain_packing():
    tree = build_tree(list(np.arange(6 * TILE, dtype=np.int32).reshape(2, -1)))
    some, every = flex_attention.tiles(tree.depth, tree.end, len(tree.end))
    assert np.array_equal(some, np.kron(np.eye(2), np.tri(3)))
    assert np.array_equal(every, np.kron(np.eye(2), np.tri(3, k=-1)))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("window", "softcap", "sinks"), [(None, None, None), (7, 1.5, torch.arange(4.0))])
@torch.no_grad()
def test_flex_attention_gives_the_blocks_output(window, softcap, sinks):
    tree, layer = FlexTreeAttention(random_tree(1), CPU).tree, AttentionLayer(0, window, 0.3, softcap)
    parts = random_heads(tree)
    outputs = (kind(tree, CPU)(layer, *parts, sinks) for kind in (FlexTreeAttention, TreeAttention))
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=1e-4)


def test_flex_attention_fails_its_probe_on_a_cpu_where_it_has_no_gradient(model_folder, capsys):
    assert not flex_attention.flex_is_exact(Backbone(model_settings(model_folder())).model)
    assert re.search("running without FlexAttention.*backward", capsys.readouterr().err)


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "cohere"])
def test_the_fused_head_has_the_gradient_of_the_plain_logits(model_folder, architecture):
    head = make_learner(model_folder(architecture)).backbone.head
    hidden, targets = 3 * torch.randn(9, 32, generator=torch.Generator().manual_seed(0)), torch.arange(9)
    expected = with_gradients(lambda x: head.logits(x, 0.7).log_softmax(-1)[targets, targets], hidden)
    assert head._is_fused
    torch.testing.assert_close(with_gradients(lambda x: head.logprobs(x, targets, 0.7), hidden), expected)


def test_the_fused_head_keeps_a_log_probability_whose_probability_underflows(model_folder):
    head = make_learner(model_folder("qwen3")).backbone.head
    hidden, targets = 300 * torch.randn(9, 32, generator=torch.Generator().manual_seed(0)), torch.arange(9)
    expected = with_gradients(lambda x: head.logits(x, 0.7).log_softmax(-1)[targets, targets], hidden)
    assert head._is_fused and expected[0].min() < -200
    torch.testing.assert_close(
        with_gradients(lambda x: head.logprobs(x, targets, 0.7), hidden), expected, atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize("size", [128, 1000])
def test_drawing_in_two_stages_inverts_the_whole_cumulative_sum(size):
    random = np.random.default_rng(size)
    logits, draws = torch.tensor(random.normal(size=(1, size)) * 3).float(), random.random(500)
    logits[0, 100:300] = -torch.inf
    edges = logits[0].double().softmax(0).cumsum(0).numpy()
    assert (
        pick_tokens(logits, [Sampling(1)], [0] * 500, draws.tolist())[0]
        == np.searchsorted(edges, draws).tolist()
    )


def test_a_group_just_over_the_budget_is_split_evenly():
    episodes = [(episode_of([1, 2], reply_of([n] * 10), sample=n),) for n in range(8)]
    assert [len(each) for each in split_by_tokens(episodes, 80, share_prefixes=True)] == [4, 4]
