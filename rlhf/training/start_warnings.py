"""What can only be seen once the weights are loaded, and would spoil a run without any error."""

from rlhf.data.examples import ExampleSet
from rlhf.learning.learner import Learner
from rlhf.planning.plan import Plan
from rlhf.training.remote_role import RemoteRole

_ROWS = 256


async def unlearnable_tokens(plan: Plan, policy: RemoteRole) -> list[str]:
    """A warning for each special token of the replies that the policy cannot learn to prefer."""
    if not (isinstance(plan.training, ExampleSet) and policy.spec.predicts_tokens):
        return []
    episodes = [each for row in plan.training.rows[:_ROWS] for each in row.episodes if each.sequences]
    added = plan.renderer.tokenizer.added_tokens_decoder
    taught = sorted(added.keys() & {token for each in episodes for token in each.action_ids.tolist()})
    twins = await policy.workers.call(Learner.count_twins, policy.spec.name, taught)
    return [
        f"{added[token].content} has the same output row as {count} other untrained tokens, so the model "
        "cannot learn to write it, and may never stop. Add the output layer (lm_head) to "
        "model.lora.target_modules, set model.lora=null, or start from the instruct model."
        for token, count in zip(taught, twins, strict=True)
        if count
    ]
