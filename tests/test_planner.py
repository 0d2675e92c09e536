"""What `rlhf check` says of workers and memory. No model here has weights."""

import re
from pathlib import Path

import pytest
import transformers

from rlhf.cli import main
from tests import tiny
from tests.helpers import write_lines

RECIPES = Path(__file__).parents[1] / "recipes/cluster"
_KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
QWEN_2_5 = {
    "0.5B": (896, 4864, 24, 14, 2, 151936),
    "7B": (3584, 18944, 28, 28, 4, 152064),
    "32B": (5120, 27648, 64, 40, 8, 152064),
}


@pytest.fixture
def check(tmp_path, capsys):
    """Checks a cluster recipe on a config of that size, and returns what was printed."""

    def run(name, size, *overrides, status=0):
        shape = dict(zip(_KEYS.split(), QWEN_2_5[size], strict=True))
        transformers.Qwen2Config(**shape, tie_word_embeddings=size == "0.5B").save_pretrained(tmp_path)
        tiny.make_tokenizer().save_pretrained(tmp_path)
        rows = write_lines(tmp_path / "rows.jsonl", {"problem": "1 + " * 30 + "1?", "answer": "31"})
        paths = f"model.path={tmp_path}", f"data.train={rows}", f"eval.sets.test.path={rows}"
        assert main(["check", str(RECIPES / f"{name}.yaml"), *paths, *overrides]) == status
        return "".join(capsys.readouterr())

    return run


def gib(printed, row):
    """While generating, and while learning."""
    return tuple(map(float, re.search(rf"{row} +([\d.]+) +([\d.]+)", printed).groups()))


@pytest.mark.parametrize(
    ("name", "size", "workers"),
    [
        ("gsm8k_1_gpu", "0.5B", "policy 1 x torch in the pool main; generator 1 x vllm"),
        ("ppo_7b_8_gpus", "7B", "critic 8 x ZeRO-3 in the pool main; generator 8 x vllm"),
        ("lora_32b_4_nodes", "32B", "policy 16 x ZeRO-3 in the pool learning; generator 4 x vllm over 4"),
        ("replies_16k", "7B", "policy 8 x ZeRO-2 in the pool main; generator 8 x vllm"),
    ],
)
def test_the_cluster_recipes_are_expected_to_fit(check, name, size, workers):
    printed = check(name, size)
    assert workers in printed and "advice" not in printed, printed


def test_weights_and_optimiser_are_counted_by_their_shards(check):
    weights, printed = 7_615_616_512 / 2**30, check("ppo_7b_8_gpus", "7B")
    assert gib(printed, "policy weights") == pytest.approx([2 * weights / 8] * 2, abs=0.01)
    assert gib(printed, "policy optimiser") == pytest.approx([8 * weights / 8, 16 * weights / 8], abs=0.01)
    assert (
        "about 28 GiB of the host's memory for each GPU" in printed
    )  # two roles' moments, and vLLM's weights
    assert gib(printed, "generator weights") == pytest.approx([2 * weights, 0], abs=0.01)


@pytest.mark.parametrize(
    ("name", "size", "mistake", "advice"),
    [
        ("ppo_7b_8_gpus", "7B", "cluster.pools.main.gpus=2", "cluster.learner.offload_optimizer: true"),
        (
            "replies_16k",
            "32B",
            "train.activation_checkpointing=false",
            "train.activation_checkpointing: true",
        ),
        ("lora_32b_4_nodes", "32B", "cluster.learner={zero_stage: 2, base_shards: null}", "zero_stage: 3"),
        ("replies_16k", "32B", "cluster.learner.zero_stage=3", "cluster.generator.tensor_parallel"),
    ],
)
def test_a_run_that_cannot_fit_is_told_what_to_change_and_is_not_refused(check, name, size, mistake, advice):
    printed = check(name, size, mistake)
    assert advice in printed.partition("advice")[2], printed


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("cluster.learner.workers=9", "more than the pool's 8"),
        ("cluster.generator={replicas: 3, tensor_parallel: 4}", "more than the pool's 8"),
        ("cluster.generator.pool=mian", "Did you mean 'main'"),
        ("cluster.pools.other.gpus=8", "Say which is the learner's"),
        ("cluster.pools.main.nodes=3", "do not divide evenly"),
        ("cluster.critic.workers=2", "no critic is a model of its own"),
        ("cluster.learner.offload_parameters=true", "needs 'zero_stage: 3'"),
        ("cluster.learner={zero_stage: 3, base_shards: 3}", "should divide"),
        ("cluster.learner.deepspeed.gradient_clipping=1", "is set by rlhf"),
        ("cluster.learner.deepspeed.zero_optimization.stage=1", "is set by rlhf"),
        ("rollout.vllm.logprobs_mode=raw_logprobs", "is set by rlhf"),
        ("cluster.pools.main.nodes=2 cluster.learner={zero_stage: 3, base_shards: 8}", "a node's 4 workers"),
        ("model.dtype=float32 rollout.engine=vllm", "only in 16 bits"),
        ("rollout.temperature=3", "vLLM takes temperatures"),
        ("rollout.engine=native cluster.generator.tensor_parallel=2", "needs vLLM"),
        ("rollout.one_copy=true cluster.learner.zero_stage=3", "rules out zero_stage 3"),
        ("model.quantization=4bit cluster.learner.zero_stage=3", "cannot shard"),
        ("model.quantization=4bit rollout.engine=vllm", "Use the native engine"),
    ],
)
def test_layouts_that_cannot_work_are_refused(check, mistake, message):
    assert message in check("replies_16k", "7B", *re.split(r" (?=\S+=)", mistake), status=2)


def test_the_size_of_a_gpu_can_be_stated(check):
    printed = check("ppo_7b_8_gpus", "7B", "cluster.gpu_memory_gib=16")
    assert "each GPU of 16 GiB" in printed and "will not fit" in printed
