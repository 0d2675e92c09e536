"""The pretraining mix: every update of the policy also predicts some ordinary text."""

from dataclasses import replace

from rlhf.algorithms.methods.base import Method, Step
from rlhf.algorithms.objective import Example, Forward, Loss, Objective
from rlhf.episode import Episode

TEXT = "text"


def text_loss(forward: Forward) -> Loss:
    """The language-modelling loss on the mixed-in text."""
    losses = -forward.outputs["logprobs"]
    return Loss(forward.by_episode.sum(losses), {"cross_entropy": losses})


class TextMix(Method):
    """Adds a language-modelling loss on other text to every update, against forgetting."""

    name = "text_mix"

    async def extra_objectives(self, step: Step) -> list[Objective]:
        settings, texts = step.settings.text_mix, self.context.texts
        assert settings is not None
        texts = texts[: settings.anchor_texts] if settings.anchor_weight else texts
        chosen = step.random.choice(len(texts), min(settings.texts_per_update, len(texts)), replace=False)
        copies = [replace(texts[index], notes={}) for index in chosen]
        return await self.objectives_for(copies, settings.weight)

    async def objectives_for(self, texts: list[Episode], weight: float) -> list[Objective]:
        """The objectives on the texts that were drawn for one update."""
        share = weight / sum(each.action_count for each in texts)
        weights: dict[Example, float] = {(each,): share for each in texts}
        return [Objective(TEXT, frozenset({"logprobs"}), text_loss, weights, is_written=True)]
