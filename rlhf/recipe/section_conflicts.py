"""What one section of a recipe rules out in another. Each conflict is given with its fix."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rlhf.recipe.presets import PRESETS

if TYPE_CHECKING:
    from rlhf.recipe.schema import Recipe


def conflicts(recipe: "Recipe") -> Iterator[str]:
    for check in (_of_agents, _of_roles, _of_critic, _of_batches, _of_staleness, _of_reweighting):
        yield from check(recipe)


def _of_agents(recipe: "Recipe") -> Iterator[str]:
    if recipe.algorithm.is_offline and recipe.data.mix:
        yield f"{recipe.algorithm.name} reads one file. Use data.train in place of data.mix."
    if any(each.sources is None for each in recipe.agents[:-1]):
        yield "an agent without 'sources' takes every task, so put it last."
    if recipe.cluster and recipe.cluster.agent and not recipe.agents:
        yield "cluster.agent has no agent to run. Remove it."
    if recipe.algorithm.replay == "imitate" and not recipe.agents:
        yield "only episodes that used a tool are imitated. Add an 'agent'."
    if recipe.algorithm.branch and recipe.agents:
        yield "an agent cannot be put back to the middle of an episode. Set algorithm.branch=null."


def _of_roles(recipe: "Recipe") -> Iterator[str]:
    algorithm = recipe.algorithm
    scores_episodes = algorithm.advantage != "dvpo" or algorithm.dynamic_sampling or recipe.eval.sets
    has_rewards = recipe.rewards or any(each.gives_rewards for each in recipe.agents)
    if not has_rewards and not algorithm.is_offline and scores_episodes:
        yield "'rewards' is missing. Add at least one, as in 'rewards: [{name: math}]'."
    if recipe.rewards and algorithm.name == "reward_model":
        yield "reward_model learns from preference pairs alone. Set 'rewards: []'."
    if recipe.reference.path is not None and not algorithm.has_reference:
        yield "nothing is compared with the reference. Remove it, or set algorithm.kl_coef."
    if recipe.reference.path is not None and algorithm.is_anchored:
        yield "the text mix's anchor holds the policy to its own start. Remove reference.path."


def _of_critic(recipe: "Recipe") -> Iterator[str]:
    if (critic := recipe.critic) is None:
        return
    algorithm = recipe.algorithm
    user = algorithm.name if algorithm.is_offline else algorithm.advantage
    is_ppos = user in ("gae", "macro_gae")
    if algorithm.critic_kind is None:
        yield f"{algorithm.name} has no critic. Set 'critic: null'."
    if critic.warmup_steps >= recipe.train.steps:
        yield "critic.warmup_steps leaves no step for the policy. Lower it, or raise train.steps."
    if algorithm.critic_kind == "frozen":
        stage = "success_model" if user == "direct_advantage" else "value_model"
        if critic.path is None:
            yield f"{user} needs a value model. Set critic.path to a {stage} run's final/."
        is_tuned = critic.warmup_steps or critic.learning_rate is not None or critic.max_grad_norm != 1
        if critic.placement == "joint" or is_tuned:
            yield f"{user}'s critic is frozen. Keep only its 'path' and 'placement', not 'joint'."
    if not is_ppos and (critic.placement == "joint" or critic.loss != "squared" or critic.clips_otherwise):
        yield f"{user} has a critic of its own kind. Remove its 'loss', 'value_clip' and 'joint'."
    if algorithm.is_offline and critic.warmup_steps:
        yield f"{user} trains its critic and the policy together. Remove critic.warmup_steps."


def _of_batches(recipe: "Recipe") -> Iterator[str]:
    if recipe.algorithm.compares_samples and recipe.rollout.samples_per_prompt < 2:
        yield (
            f"{recipe.algorithm.name} compares the samples of one prompt with each other, "
            "so rollout.samples_per_prompt must be at least 2."
        )
    if recipe.algorithm.is_offline and (recipe.train.epochs > 1 or recipe.train.minibatch_episodes):
        yield (
            f"{recipe.algorithm.name} makes one update from each step's rollout.prompts_per_step rows. "
            "Remove train.epochs and train.minibatch_episodes; raise train.steps for more passes."
        )
    if recipe.algorithm.advantage == "archer" and (
        recipe.train.epochs > 1 or recipe.train.minibatch_episodes
    ):
        yield (
            "archer draws its updates from the buffer. Remove train.epochs and train.minibatch_episodes; "
            "set algorithm.policy_updates and algorithm.turns_per_update."
        )
    size, preset = recipe.train.minibatch_episodes, PRESETS[recipe.algorithm.name].get("train", {})
    if (
        (size or 0) > recipe.rollout.episodes_per_step
        and size != preset.get("minibatch_episodes")
        and not recipe.algorithm.branch
    ):
        yield (
            f"train.minibatch_episodes is more than the {recipe.rollout.episodes_per_step} episodes "
            "of a step. Lower it, or leave it out for one update per epoch."
        )


def _of_staleness(recipe: "Recipe") -> Iterator[str]:
    if recipe.rollout.max_staleness and recipe.algorithm.is_offline:
        yield f"{recipe.algorithm.name} samples nothing to learn from. Remove rollout.max_staleness."
    if recipe.rollout.max_staleness and recipe.algorithm.correction == "none":
        yield "stale tokens would be taken for fresh ones. Remove algorithm.correction."


def _of_reweighting(recipe: "Recipe") -> Iterator[str]:
    if recipe.algorithm.reweight is None:
        return
    weights = [each.weight for each in recipe.rewards]
    others = any(each.gives_rewards for each in recipe.agents), recipe.algorithm.text_mix
    if min(weights, default=0) < 0:
        yield "algorithm.reweight needs rewards of 0 or more. Give a penalty as a reward for its absence."
    if sum(map(bool, [*weights, *others])) < 2:
        yield "algorithm.reweight has only one objective to weigh. Add a reward, or algorithm.text_mix."
