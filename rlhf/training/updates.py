"""Runs a step's optimiser updates, with the policy's log-probabilities from before the first."""

from dataclasses import replace

from rlhf.algorithms.methods.base import Method, Step, Updates
from rlhf.algorithms.objective import Minibatch
from rlhf.episode import Episode
from rlhf.learning.learner import Update
from rlhf.recipe.requirements import CRITIC, POLICY
from rlhf.tracking.metrics import Metrics
from rlhf.training.remote_role import RemoteRole
from rlhf.training.update_metrics import step_metrics, update_metrics


async def update_critic(critic: RemoteRole, planned: Updates, step: int) -> Metrics:
    return update_metrics(CRITIC, [await critic.update(Minibatch(each), step) for each in planned if each])


async def update_policy(
    policy: RemoteRole, planned: Updates, fresh: list[Episode], methods: list[Method], step: Step, number: int
) -> Metrics:
    """`number` counts the steps since the critic warmed up."""
    minibatches, updates = [Minibatch(each) for each in planned if each], list[Update]()
    # The first update's forward pass gives its episodes' old log-probabilities. The rest need one now.
    first = set(minibatches[0].episodes) if minibatches else set()
    later = [episode for batch in minibatches[1:] for episode in batch.episodes if episode not in first]
    # Even when no fresh episode is trained, one is measured, so that the sampler is always checked.
    if not {*first, *later} & {*fresh}:
        later += [episode for episode in fresh if episode.action_count][:1]
    await fill_old_logprobs(policy, later)
    for own in minibatches:
        whole = await _with_extras(own, methods, step)
        updates.append(await policy.update(whole, number))
        for episode, logprobs in zip(whole.episodes, updates[-1].logprobs, strict=True):
            if episode in first and episode.old_logprobs is None:
                episode.old_logprobs = logprobs
    rate = policy.learning_rate(number) if number > 0 else 0.0
    return step_metrics(rate, minibatches, updates) | update_metrics(POLICY, updates)


async def fill_old_logprobs(policy: RemoteRole, episodes: list[Episode]) -> None:
    lacking = [episode for episode in dict.fromkeys(episodes) if episode.old_logprobs is None]
    await policy.annotate(lacking, "logprobs", "old_logprobs")


async def _with_extras(minibatch: Minibatch, methods: list[Method], step: Step) -> Minibatch:
    objectives = list(minibatch.objectives)
    for method in methods:
        for each in await method.extra_objectives(step):
            factor = step.loss_weights.get(each.name, 1.0)
            objectives.append(
                replace(each, weights={k: factor * weight for k, weight in each.weights.items()})
            )
    return Minibatch(objectives)
