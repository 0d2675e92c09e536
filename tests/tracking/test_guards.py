"""What keeps a long run safe: the guards, memory, retention and the claim on its folder."""

import math
import time

import pytest
import torch

import rlhf
from rlhf.checkpoint import lock as claim
from rlhf.checkpoint.lock import RunLock
from rlhf.checkpoint.run_folder import steps_to_keep
from rlhf.errors import InputError, RunError, Unhealthy
from rlhf.recipe.monitoring import GuardSettings
from rlhf.recipe.train import TrainSettings
from rlhf.storage import as_path
from rlhf.tracking.health import Health
from tests.helpers import (
    branching_episodes,
    episode_of,
    logprobs_of,
    make_learner,
    policy_batch,
    relative_error,
    reply_of,
    train,
)

HEALTHY = {
    "policy/grad_norm": 1.0,
    "policy/logprob_gap": 0.004,
    "policy/entropy": 2.0,
    "reward/constant_group_share": 0.9,
    "rollout/truncated_share": 0.5,
}
TROUBLES = [
    ("gradient", {"critic/grad_norm": math.inf}, "a gradient was not finite"),
    ("gap", {"policy/logprob_gap": 0.2}, "not sampling from the policy"),
    ("gap", {"policy/logprob_gap": math.nan}, "not sampling from the policy"),
    ("gap", {"policy/logprob_gap": 0.05}, "differ by 0.05 per token, up from 0.004"),
    ("constant", {"reward/constant_group_share": 1}, "rewards are constant"),
    ("truncated", {"rollout/truncated_share": 0.8}, "80% of the replies were cut"),
    ("entropy", {"policy/entropy": 0.05}, "entropy has collapsed from 2 to 0.05"),
    ("unscored", {}, "are unscored"),
]


def watch(steps, failed=False, **settings):
    """The warnings of a run that is resumed after three healthy steps."""
    warnings, logged = [], [HEALTHY | {"step": step} for step in (1, 2, 3)]
    health = Health(GuardSettings(**settings), False, False, logged, 99, warnings.append)
    episode = episode_of([1], reply_of([2]))
    episode.error = "it broke" if failed else None
    for step, changes in enumerate(steps, 4):
        health.check_step(step, HEALTHY | changes, [episode])
    return warnings


@pytest.mark.parametrize(("guard", "changes", "message"), TROUBLES)
def test_each_guard_warns_once_and_can_stop_the_run(guard, changes, message):
    (warning,) = watch([changes] * 5, guard == "unscored", stop_on=[])
    assert message in warning
    with pytest.raises(Unhealthy, match=f"Stopped at step 5: .*{message}.*'{guard}' out of guards.stop_on"):
        watch([changes] * 5, guard == "unscored", stop_on=[guard], patience=2)


def test_guards_let_passing_trouble_and_wider_limits_pass():
    assert watch([{}] * 5) == []
    constant = {"reward/constant_group_share": 1}
    assert watch([constant, constant, {}, constant, constant], stop_on=["constant"]) == []
    bad = {"policy/logprob_gap": 0.2, "rollout/truncated_share": 1, "policy/entropy": 0}
    assert watch([bad] * 5, max_gap=1, max_truncated_share=1, min_entropy_share=0) == []


def test_a_guard_saves_before_it_stops(recipe):
    with pytest.raises(RunError, match=r"Stopped at step 3: .* replies were cut"):
        train(recipe, "guards.stop_on=[truncated]", "rollout.max_new_tokens=1", "rollout.max_staleness=1")
    assert (recipe.parent / "run/checkpoints/step-000003/manifest.json").exists()


def limit_memory(learner, max_tokens):
    """A pass with more tokens asks the real allocator for more than there is."""

    def allocate(_, inputs, output):
        if output.shape[1] > max_tokens:
            torch.empty(2**60, dtype=torch.uint8)

    learner.backbone.model.get_input_embeddings().register_forward_hook(allocate)


@pytest.mark.parametrize(("lora", "dtype"), [(True, "auto"), (False, "bfloat16")])
def test_out_of_memory_halves_the_budget_and_keeps_the_gradient(model_folder, capsys, lora, dtype):
    roomy, tight = (make_learner(model_folder(), lora, dtype=dtype, microbatch_tokens=n) for n in (70, 140))
    episodes = branching_episodes()[:8]
    limit_memory(tight, 70)
    for learner in (roomy, tight):
        learner.accumulate_gradient("policy", policy_batch(episodes))
    assert relative_error(*(each.optimizers["policy"].gradients() for each in (tight, roomy))) == 0
    assert "goes on with train.microbatch_tokens=70." in capsys.readouterr().err
    limit_memory(tight, 20)
    with pytest.raises(RunError, match=r"out of memory on one episode.*activation_checkpointing"):
        logprobs_of(tight, episodes)


def test_the_last_few_and_the_best_are_kept():
    rewards = {1: 0.2, 2: 0.9, 3: 1.0, 4: 0.7, 5: 0.1}
    logged = [{"step": n, "eval/a/reward": r, "reward/mean": n, "sft/loss": r} for n, r in rewards.items()]

    def kept(lines=logged, **settings):
        return steps_to_keep([1, 2, 4, 5, 6], lines, TrainSettings(**settings))

    assert kept() == {1, 2, 4, 5, 6}
    assert kept(keep_checkpoints=2) == {2, 5, 6}
    assert kept(keep_checkpoints=1, keep_best=2) == {2, 4, 6}
    assert kept(keep_checkpoints=1, best_by="sft/loss") == {5, 6}
    assert kept([{"step": n, "eval/a/sft/loss": -r} for n, r in rewards.items()], keep_checkpoints=1) == {
        2,
        6,
    }
    renamed = [*logged[:3], {"step": 4, "eval/b/reward": 0.3}, {"step": 5, "eval/b/reward": 0.2}]
    assert kept(renamed, keep_checkpoints=1) == {2, 4, 6}
    with pytest.raises(InputError, match="Did you mean 'reward/mean'"):
        kept(best_by="reward/maen")


def test_timed_checkpoints_and_the_best_survives_a_resume(recipe):
    recipe.with_name("reward.py").write_text("def score(episode): return episode.sample - episode.group")
    settings = (
        "train={checkpoint_every: 0, checkpoint_minutes: 1e-9, keep_checkpoints: 2, best_by: reward/mean}"
    )
    for steps in (3, 5):
        train(recipe, settings, f"train.steps={steps}")
    assert sorted(each.name[-1] for each in (recipe.parent / "run/checkpoints").iterdir()) == ["1", "4", "5"]


def test_at_a_url_a_live_run_keeps_others_out_and_a_dead_one_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "BEAT_SECONDS", 0.1)
    folder = as_path(f"memory://{tmp_path.name}/run")
    first = RunLock(folder)
    with first.held(), pytest.raises(InputError, match="Another run"), RunLock(folder).held():
        pass
    assert not (folder / ".lock").exists()
    (folder / ".lock").write_text(f"{first.token} 17")  # as a kill would leave it
    with (second := RunLock(folder)).held():
        time.sleep(0.2)
        second.confirm()
        with pytest.raises(RunError, match="taken over"):
            first.confirm()


def test_a_run_whose_folder_was_taken_over_saves_nothing(recipe):
    recipe.with_name("reward.py").write_text(
        "import pathlib\n"
        "def score(response):\n"
        "    (pathlib.Path(__file__).parent / 'run/.lock').write_text('another')\n"
        "    return len(response)\n"
    )
    with pytest.raises(RunError, match="taken over"):
        rlhf.train(recipe, local=True)
    assert not any(
        (recipe.parent / "run" / name).exists() for name in ("checkpoints", "episodes/step-000001.jsonl")
    )
