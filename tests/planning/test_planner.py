"""What `rlhf check` says of workers and memory. No model here has weights."""

import re
from pathlib import Path

import pytest
import transformers
import yaml

from rlhf.cli import main
from rlhf.recipe.rollout import RolloutSettings
from tests import tiny, tiny_vision
from tests.helpers import write_lines

RECIPES = Path(__file__).parents[2] / "recipes/cluster"
_KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
QWEN_2_5 = {
    "0.5B": (896, 4864, 24, 14, 2, 151936),
    "7B": (3584, 18944, 28, 28, 4, 152064),
    "32B": (5120, 27648, 64, 40, 8, 152064),
}


@pytest.fixture
def check(tmp_path, capsys):
    """Checks a cluster recipe on a config of that size, and returns what was printed."""

    def run(name, size, *overrides, status=0, context=32768):
        shape = dict(zip(_KEYS.split(), QWEN_2_5[size], strict=True), max_position_embeddings=context)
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
        "about 14 GiB of the host's memory for each GPU" in printed
    )  # the moments of two roles; vLLM is sent its weights again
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
        (
            "lora_32b_4_nodes",
            "32B",
            "cluster={learner: {zero_stage: 2, base_shards: null}, gpu_memory_gib: 64}",
            "zero_stage: 3",
        ),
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


def number(printed, pattern):
    return int(re.search(pattern, printed)[1].replace(",", ""))


def test_the_checkpoints_of_7b_ppo_fit_kuberays_volume_beside_the_models(check):
    claim, _ = yaml.safe_load_all((RECIPES.parents[1] / "launch/kuberay.yaml").read_text())
    volume = int(claim["spec"]["resources"]["requests"]["storage"].removesuffix("Gi"))
    models = 3 * 15  # the download, and policy and critic in final/
    printed = check("ppo_7b_8_gpus", "7B")
    assert "2 checkpoints at once" in printed and number(printed, r"GiB each: (\d+)") + models < volume
    printed = check("ppo_7b_8_gpus", "7B", "train.keep_best=1")
    assert "3 checkpoints at once" in printed and number(printed, r"GiB each: (\d+)") + models > volume


def test_vllm_takes_what_a_sleeping_learner_leaves(check):
    """Each GPU has 32 episodes of up to 17,024 tokens at 56 KiB, which a half of it could not hold."""
    printed = check("replies_16k", "7B")
    assert gib(printed, "generator cache")[0] - 3 > 32 * 17_024 * 56 / 2**20 > 0.5 * 80 - 14.2
    assert 0.85 * 80 < gib(printed, "with overheads")[0] < 0.93 * 80
    stated = check("replies_16k", "7B", "rollout.vllm.gpu_memory_utilization=0.5")
    assert gib(stated, "generator weights")[0] + gib(stated, "generator cache")[0] == pytest.approx(
        40, abs=0.02
    )


def test_vllm_leaves_a_streaming_learner_room_for_its_passes(check):
    printed = check("replies_16k", "7B", "rollout.max_staleness=1")
    assert "advice" not in printed and max(gib(printed, "with overheads")) < 0.9 * 80, printed
    assert gib(printed, "generator cache")[1] > 10


def test_vllm_in_a_pool_of_its_own_takes_nine_tenths(check):
    printed = check("lora_32b_4_nodes", "32B")
    assert gib(printed, "generator weights")[0] + gib(printed, "generator cache")[0] == pytest.approx(
        72, abs=0.02
    )


def test_the_automatic_token_budget_follows_the_gpus_size(check):
    def budget(*overrides):
        return number(check("gsm8k_1_gpu", "0.5B", *overrides), r"passes: \d+, of up to ([\d,]+)")

    assert budget("cluster.gpu_memory_gib=12") < budget() < budget("cluster.gpu_memory_gib=80") == 32768
    assert budget("train.microbatch_tokens=3000") == 3000


def test_the_native_cache_is_what_samples_can_fill_or_memory_allows_and_is_gone_while_learning(check):
    def cache(*overrides):
        printed = check("gsm8k_1_gpu", "0.5B", "rollout.engine=native", *overrides)
        assert "advice" not in printed
        return gib(printed, "generator cache")

    token = (2 * 24 * 128 + 896) * 2 / 2**30
    assert cache("rollout.cache_tokens=65536") == pytest.approx([65536 * token, 0], abs=0.01)
    assert cache("rollout.max_episode_tokens=500") == pytest.approx([2 * 256 * 500 * token, 0], abs=0.01)
    free = 24 - 2 - 2 * 0.99 - 0.07  # less two contexts, two copies of the weights, and the gradient
    assert cache("rollout.max_new_tokens=8000") == pytest.approx([0.8 * free, 0], abs=0.1)


def test_only_the_native_engine_is_limited_by_its_cache(check):
    long = "replies_16k", "7B", "rollout.max_new_tokens=60000"
    assert "up to 60000 new tokens" in check(*long, "rollout.cache_tokens=100", context=131072)
    assert "Raise rollout.cache_tokens" in check(*long, "rollout.engine=native", context=131072, status=2)
    printed = check(*long, "rollout.vllm.max_model_len=4096", context=131072, status=2)
    assert "Raise rollout.vllm.max_model_len" in printed


@pytest.mark.parametrize(
    ("context", "setting", "least", "most"),
    [
        (131072, "rollout.cache_tokens=100", 131072, 131072),
        (131072, "rollout.engine=native", 32768, 32768),
        (10**7, "rollout.max_episode_tokens=50000", 50000, 50000),
        (10**7, "rollout.vllm.max_model_len=50000", 50000, 50000),
        (10**7, "seed=0", 300_000, 400_000),  # half of a cache of 38 GiB
    ],
)
def test_an_agents_episode_may_fill_the_context_if_vllm_can_hold_it(
    check, tmp_path, context, setting, least, most
):
    (tmp_path / "agent.py").write_text(
        "async def play(task, policy):\n    await policy.chat(task.messages)\n"
    )
    printed = check("replies_16k", "7B", f"agent.function={tmp_path}/agent.py:play", setting, context=context)
    assert least <= number(printed, r"episodes +of up to (\d+) tokens") <= most and "advice" not in printed


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"spec_method": "ngram"}, "spec_method"),
        ({"--spec-model": "draft"}, "spec_model"),
        ({"speculative-config.method": "ngram"}, "speculative_config"),
        ({"quantization_config": {"linear": "fp8"}}, "quantization_config"),
        ({"watermark_config": {"key": 1}}, "watermark_config"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype"),
        ({"masked_token_ids": [0]}, "masked_token_ids"),
        ({"attention_config": {"use_non_causal": True}}, "attention_config.use_non_causal"),
    ],
)
def test_vllm_options_that_change_what_is_sampled_are_refused(options, name):
    with pytest.raises(ValueError, match=rf"vllm\.{name} .* Remove it"):
        RolloutSettings(vllm=options)


def test_other_vllm_options_pass():
    options = {
        "watermark": 0.05,  # the scheduler's headroom
        "kv_cache_dtype": "auto",
        "spec_method": None,
        "mamba_ssm_cache_dtype": "float32",
        "attention_config": {"backend": "FLASH_ATTN"},
        "compilation_config": {"seed": 1},
    }
    assert RolloutSettings(vllm=options).vllm == options


def test_the_recipe_for_64k_tokens_fits_and_its_activations_are_split(check):
    split, whole = (
        check("episodes_64k", "7B", f"cluster.learner.sequence_parallel={n}", context=131072) for n in (4, 1)
    )
    assert "advice" not in split, split
    assert gib(split, "with overheads")[1] < gib(whole, "with overheads")[1] - 5, split + whole


def checked(name, folder, row, capsys):
    rows = write_lines(folder / "rows.jsonl", row | {"answer": "31"})
    paths = f"model.path={folder}", f"data.train={rows}", f"eval.sets.test.path={rows}"
    assert main(["check", str(RECIPES / f"{name}.yaml"), *paths]) == 0
    return "".join(capsys.readouterr())


def test_the_recipe_for_a_30b_mixture_fits(tmp_path, capsys):
    transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    printed = checked("moe_30b_4_nodes", tmp_path, {"problem": "30 + 1?"}, capsys)
    assert "policy 24 x ZeRO-3" in printed and "advice" not in printed, printed
    assert gib(printed, "policy weights")[1] == pytest.approx(2 * 30.5e9 / 24 / 2**30, abs=0.02)


def test_the_recipe_for_a_hybrid_with_images_fits(tmp_path, capsys):
    """The stock class's default sizes are those of the 9B model. The processor is a tiny model's."""
    small = transformers.AutoConfig.from_pretrained(tiny_vision.save_model("qwen3_5_vl", tmp_path))
    (tmp_path / "model.safetensors").unlink()
    ids = {name: value for name, value in small.to_dict().items() if name.endswith("_token_id")}
    tower = {"out_hidden_size": 4096, "patch_size": small.vision_config.patch_size}
    transformers.Qwen3_5Config(vision_config=tower, **ids).save_pretrained(tmp_path)
    (tmp_path / "figure.png").write_bytes(tiny_vision.picture(0))
    row = {"problem": "<image>Find x.", "images": ["figure.png"]}
    printed = checked("hybrid_images_8_gpus", tmp_path, row, capsys)
    assert "policy 8 x ZeRO-2" in printed and "advice" not in printed, printed
    assert gib(printed, "policy weights")[1] == pytest.approx(2 * 9.4e9 / 2**30, abs=0.5)
