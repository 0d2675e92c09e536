"""Faults that would raise no error, and only make a run learn less, or the wrong thing."""

import asyncio
import json
import math

import numpy as np
import peft
import pytest
import torch

from rlhf.agents.agent import Agent
from rlhf.agents.runner import EpisodeRunner
from rlhf.algorithms.advantages import assign_advantages
from rlhf.cluster.colocation import ColocationScheduler
from rlhf.cluster.local import LocalGroup
from rlhf.cluster.router import Router
from rlhf.cluster.supervisor import WorkerSupervisor
from rlhf.data.chat import Renderer
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode, Task
from rlhf.generation.generator import Generator
from rlhf.generation.interface import Sampling
from rlhf.learning.optimizer import Optimizer
from rlhf.recipe.agent import AgentSettings
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.data import TemplateSettings
from rlhf.recipe.train import TrainSettings
from rlhf.rewards.scorer import Scorer
from rlhf.tracking.metrics import evaluation_metrics, rollout_metrics
from tests import scoring, tiny
from tests.helpers import (
    assert_same_run,
    buckets_of,
    episode_of,
    episodes_of,
    logprobs_of,
    make_engine,
    make_learner,
    policy_batch,
    read_lines,
    refusal,
    reply_of,
    stock_logprobs,
    stock_model,
    stock_twin,
    train,
    transfer,
    write_lines,
)

ONE_STEP = ("train.steps=1", "eval=null")
AGENTS = """
async def repeats(task, policy):
    for _ in range(2):
        await policy.chat(task.messages)
    return task.answer

async def goes_on(task, policy):
    first = await policy.chat(task.messages)
    await policy.chat([*task.messages, first.message, {"role": "user", "content": "again"}])
"""


@pytest.fixture
def agents(tmp_path):
    (tmp_path / "agents.py").write_text(AGENTS)
    return tmp_path / "agents.py"


def prompt_and_reply(episode):
    (sequence,) = episode["sequences"]
    start = sequence["action_mask"].index(1)
    return sequence["token_ids"][:start], sequence["token_ids"][start:]


@pytest.mark.parametrize("architecture", ["llama", "bloom"], ids=["tree", "padded rows"])
def test_an_end_token_in_a_prompt_is_not_taken_for_padding(model_folder, tmp_path, architecture):
    folder = model_folder(architecture)
    learner = make_learner(folder)
    prompts = [tiny.EOS, 7, tiny.EOS, 8, tiny.EOS], [7, 8]
    episodes = [episode_of(prompt, reply_of([9, tiny.EOS])) for prompt in prompts]
    stock = stock_twin(learner, folder, tmp_path)
    for episode, logprobs in zip(episodes, logprobs_of(learner, episodes), strict=True):
        np.testing.assert_allclose(logprobs, stock_logprobs(stock, episode).detach(), atol=2e-4)


def test_sampler_and_learner_get_the_prompt_as_the_template_renders_it(recipe):
    tools = [{"name": "add"}]
    write_lines(recipe.with_name("train.jsonl"), {"prompt": "q", "tools": tools})
    (line,) = train(recipe, *ONE_STEP, "rollout.prompts_per_step=1", "data.template_kwargs.preamble=think")
    text = f"<s>{json.dumps(tools)}thinku:q<end>a:"
    expected = tiny.make_tokenizer().encode(text, add_special_tokens=False)
    assert [prompt_and_reply(each)[0] for each in episodes_of(recipe, 1)] == [expected] * 4
    assert line["policy/logprob_gap"] < 1e-4


def test_either_stop_id_ends_a_reply_and_neither_learner_nor_reward_sees_it_altered(recipe):
    recipe.with_name("reward.py").write_text(
        "def score(response, raw_response): return 100 * len(raw_response) + len(response)"
    )
    train(
        recipe, *ONE_STEP, "rollout={samples_per_prompt: 16, temperature: 9}", "tracking.episodes_per_step=48"
    )
    tokenizer, endings = tiny.make_tokenizer(), set()
    for episode in episodes_of(recipe, 1):
        _, reply = prompt_and_reply(episode)
        assert not {tiny.EOS, tiny.END_OF_TURN} & {*reply[:-1]}
        assert len(reply) == 8 if episode["finish"] == "length" else len(reply) <= 8
        endings.add((episode["finish"], tokenizer.decode(reply[-1]) in ("</s>", "<end>") and reply[-1]))
        raw, clean = (tokenizer.decode(reply, skip_special_tokens=skip) for skip in (False, True))
        assert episode["reward"] == 100 * len(raw) + len(clean)
    assert endings == {("stop", tiny.EOS), ("stop", tiny.END_OF_TURN), ("length", False)}


def play_on_two_replicas(folder, agents, answers, samples):
    """Every task has the same prompt, is asked twice, and is rewarded with its answer."""
    agent, learner = AgentSettings(function=f"{agents}:repeats"), make_learner(folder)
    replicas = [Generator(make_engine(folder)) for _ in "ab"]
    prompts = {
        group: Prompt(Task(str(group), "q", answer, "rows", {}, "rows.jsonl"), np.ones(1, np.int32))
        for group, answer in enumerate(answers)
    }

    async def run():
        for version, replica in enumerate(replicas):  # the version tells which replica sampled a reply
            for bucket in buckets_of(learner, version):
                await replica.load_weights(bucket)
        runner = EpisodeRunner(
            Router(
                [WorkerSupervisor(LocalGroup(each)) for each in replicas], ColocationScheduler()
            ).replica_for,
            Renderer(tiny.make_tokenizer(), TemplateSettings()),
            Scorer([], True, {}),
            100,
            [agent],
            lambda _, *episode: Agent(agent).play(*episode),
        )
        return await runner.run(prompts, samples, Sampling(8, temperature=5.0), (0,))

    episodes = asyncio.run(run())
    assert {int(each.sampler_versions[0]) for each in episodes} == {0, 1}
    return episodes


def test_no_sample_turn_or_replica_repeats_the_draws_of_another(model_folder, agents):
    episodes = play_on_two_replicas(model_folder(), agents, answers=[0, 0], samples=3)
    assert len({turn.tobytes() for each in episodes for turn in each.action_ids.reshape(2, 8)}) == 2 * 3 * 2


def test_seven_prompts_on_two_replicas_each_count_once(model_folder, agents):
    episodes = play_on_two_replicas(model_folder(), agents, answers=[2**n for n in range(7)], samples=1)
    assert len(episodes) == 7
    assert evaluation_metrics("set", episodes)["eval/set/reward"] == pytest.approx(127 / 7)


def test_a_likely_id_that_the_tokenizer_lacks_is_neither_sampled_nor_counted(recipe, tmp_path, agents):
    folder = tiny.save_model("llama", tmp_path / "padded", vocab_size=tiny.VOCABULARY + 2)
    model = stock_model(folder)
    # Opposite rows, so that one of the two logits is large whatever the hidden state is.
    model.lm_head.weight.data[-2:] = torch.tensor([[100.0], [-100.0]])
    model.save_pretrained(folder)
    assert model(input_ids=torch.tensor([[5, 6]])).logits[0, -1].argmax() >= tiny.VOCABULARY
    (line,) = train(recipe, *ONE_STEP, f"model={folder}", f"agent.function={agents}:goes_on")
    assert (line["rollout/turns"], line["rollout/failed"]) == (2, 0) and line["policy/logprob_gap"] < 1e-4
    ids = {n for each in episodes_of(recipe, 1) for part in each["sequences"] for n in part["token_ids"]}
    assert max(ids) < tiny.VOCABULARY


def test_the_dropout_of_an_adapter_from_elsewhere_stays_off(recipe, tmp_path, model_folder):
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.5, init_lora_weights=False)
    peft.get_peft_model(stock_model(model_folder()), config).save_pretrained(tmp_path / "adapter")
    passes = "train={epochs: 2, learning_rate: 0, activation_checkpointing: true}"
    (line,) = train(recipe, *ONE_STEP, f"model={tmp_path}/adapter", passes)
    assert line["policy/kl"] == pytest.approx(0, abs=1e-8) and line["policy/logprob_gap"] < 1e-4
    assert line["policy/clipped_share"] == 0 < line["policy/grad_norm"]


@pytest.mark.parametrize("name", ["grpo", "rloo", "loop"])
def test_a_group_of_one_is_refused_where_the_group_is_the_baseline(recipe, name):
    assert "at least 2" in refusal(recipe, f"algorithm={name}", "rollout.samples_per_prompt=1")


@pytest.mark.parametrize(
    "parts",
    [{}, {"loss": "gspo"}, {"loss": "cispo"}, {"loss": "reinforce"}, {"ratio_per": "turn"}],
    ids=str,
)
def test_every_loss_makes_a_finite_update_from_a_huge_log_ratio(model_folder, parts):
    learner, episodes = make_learner(model_folder()), []
    for shift in (200, -200):
        episodes.append(episode := episode_of([5], reply_of([6, 7], logprob=-400.0)))
        episode.advantages = np.array([1, -1], np.float32)
        episode.old_logprobs = episode.reference_logprobs = logprobs_of(learner, [episode])[0] + shift
    update = learner.update("policy", policy_batch(episodes, kl_coef=0.1, **parts), learning_rate=0.01)
    assert math.isfinite(update.grad_norm)
    assert all(tensor.isfinite().all() for _, tensor in learner.optimizers["policy"].state())


def test_a_step_whose_every_token_is_masked_leaves_the_policy_as_it_was(recipe):
    masked = "algorithm.truncated=mask", "rollout.ignore_eos=true", "eval.every=0"
    before, after = train(recipe, *masked, "train.steps=1")
    assert after["train/updates"] == 0 and after["eval/test/reward"] == before["eval/test/reward"]
    assert all(map(math.isfinite, after.values()))


def test_the_smallest_steps_under_bf16_track_those_under_fp32():
    def trained(dtype):
        weight = torch.nn.Parameter(torch.tensor([2**-7, -(2**-7)], dtype=dtype))
        optimizer = Optimizer({"weight": weight}, TrainSettings())
        for _ in range(100):
            weight.sum().backward()
            optimizer.step(1e-6)
        return weight.detach()

    exact = trained(torch.float32)
    assert (exact.abs() - 2**-7).tolist() == pytest.approx([-1e-4, 1e-4], rel=0.01)
    assert torch.equal(trained(torch.bfloat16), exact.bfloat16())


def test_the_schedule_spans_the_run_however_many_updates_a_step_makes(recipe):
    passes = "train={schedule: linear, epochs: 2, minibatch_episodes: 6, checkpoint_every: 0}"
    lines = train(recipe, passes, "eval=null")
    assert [line["train/updates"] for line in lines] == [4] * 4
    assert [line["train/learning_rate"] for line in lines] == pytest.approx([0.01, 0.0075, 0.005, 0.0025])


CENSUS = """
import gc, json, pathlib, torch

def score(episode):
    if episode.group in (2, 11) and episode.sample == 0:
        gc.collect()
        alive = [type(each) for each in gc.get_objects()]
        counts = {"episodes": alive.count(type(episode)), "tensors": alive.count(torch.Tensor)}
        with pathlib.Path(__file__).with_name("census.jsonl").open("a") as file:
            print(json.dumps(counts), file=file)
    return episode.sample
"""


def test_no_episodes_or_tensors_pile_up_over_a_run(recipe):
    recipe.with_name("reward.py").write_text(CENSUS)
    small = "rollout={prompts_per_step: 1, max_new_tokens: 1}", "train={steps: 12, checkpoint_every: 0}"
    train(recipe, *small, "algorithm=ppo", "eval=null")
    early, late = read_lines(recipe.with_name("census.jsonl"))
    assert all(0 < late[kind] <= early[kind] for kind in ("episodes", "tensors")), (early, late)


def test_an_answer_is_found_far_from_the_end_of_a_reply_and_never_in_its_prompt():
    task = Task("id", r"Answer as in \boxed{42}.", "42", "sums", {}, "rows.jsonl line 1")
    replies = [r"\boxed{42}." + " That took 3 steps." * 200, "I cannot say.", ""]
    assert scoring.rewards_of(scoring.load(name="math"), replies, task=task) == [1, 0, 0]


@pytest.mark.parametrize("advantage", ["gae", "reinforce_pp"])
def test_an_observation_between_actions_changes_no_credit(advantage):
    algorithm = AlgorithmSettings(name="grpo", advantage=advantage, gamma=0.5, whiten=False)
    unbroken, observing = (episode_of([5], reply_of(ids), reward=8.0) for ids in ([6, 7, 8, 9], [6, 7]))
    observing.add_turn(np.array([5, 6, 7, 20, 21, 22], np.int32), reply_of([8, 9]))
    for episode in (unbroken, observing):
        episode.values = np.array([0.1, 0.2, 0.3, 0.4])
        assign_advantages([episode], algorithm, 4)
    assert np.array_equal(observing.advantages, unbroken.advantages) and all(
        np.diff(observing.advantages) > 0
    )


def test_a_long_failure_counts_as_much_as_a_short_success():
    success, failure = episode_of([5], reply_of([6]), reward=1.0), Episode("task", 0, 1, reward=0.0)
    for turn in range(9):
        failure.add_turn(np.array([10 + turn], np.int32), reply_of([6]))
    episodes = [success, failure]
    assert len(failure.sequences) == 9
    assert rollout_metrics(episodes)["reward/mean"] == 0.5
    assert evaluation_metrics("set", episodes)["eval/set/reward"] == 0.5
    assign_advantages(episodes, AlgorithmSettings(name="grpo", advantage="dr_grpo"), 9)
    assert [each.advantages.tolist() for each in episodes] == [[0.5], [-0.5] * 9]


def test_bf16_base_weights_survive_many_transfers_on_both_sides(model_folder):
    learner, engine = (make(model_folder(), dtype="bfloat16") for make in (make_learner, make_engine))

    def frozen():
        models = learner.backbone.model, engine._backbone.model
        named = [pair for model in models for pair in model.named_parameters()]
        return torch.cat([weight.flatten() for name, weight in named if "lora_" not in name])

    before = frozen()
    for version in range(100):
        transfer(learner, engine, version)
    assert before.dtype == torch.bfloat16 and torch.equal(frozen(), before)


def test_a_resume_between_two_passes_over_the_data_skips_and_repeats_nothing(recipe, tmp_path):
    whole_pass = "rollout={prompts_per_step: 7, samples_per_prompt: 2}", "eval=null"
    train(recipe, *whole_pass, "train.steps=2", f"output_dir={tmp_path}/unbroken")
    for steps in (1, 2):
        train(recipe, *whole_pass, f"train.steps={steps}")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    first, second = ([each["messages"][0]["content"] for each in episodes_of(recipe, n)] for n in (1, 2))
    assert len({*first}) == 7 and sorted(first) == sorted(second) and first != second
