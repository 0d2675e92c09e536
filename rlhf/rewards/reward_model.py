"""What the controller knows of a reward model: whether it is one, and the tokens that it reads."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from rlhf.data.chat import Renderer
from rlhf.data.transcripts import Transcriber
from rlhf.episode import Episode, MediaSpan, Task, Tokens
from rlhf.errors import InputError, suggest
from rlhf.images import images_in, without_images
from rlhf.models.description import ModelDescription, describe_model
from rlhf.recipe.data import TemplateSettings
from rlhf.recipe.models import ModelSettings
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards.classifier import adapter_label_count
from rlhf.rewards.failures import ReplyFailure

_NOT_CLASSIFIERS = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration")


@dataclass(frozen=True)
class RewardModel:
    """A reward model's description, and how an episode becomes its input."""

    settings: RewardSettings
    model: ModelSettings
    description: ModelDescription
    renderer: Renderer
    label_index: int | None  # None reads a single output as it is
    separator: str  # between turns, for a model without a chat template

    @classmethod
    def describe(cls, settings: RewardSettings, policy: ModelSettings, policy_chats: bool) -> "RewardModel":
        """Reads and checks a reward model's configuration, without its weights."""
        model = ModelSettings(
            path=str(settings.model),
            revision=settings.revision,
            trust_remote_code=settings.trust_remote_code,
            dtype=policy.dtype,
        )
        description = describe_model(model)
        if description.source.record and description.source.adapter:
            model.quantization = policy.quantization  # as on the policy's backbone, wherever it is placed
        renderer = description.renderer(TemplateSettings())
        if settings.reads == "response" and renderer.template is not None:
            raise InputError(
                f"The reward '{settings.title}' reads whole chats through its template. Remove 'reads'."
            )
        label_index = _find_label(settings, _labels(settings, description))
        return cls(settings, model, description, renderer, label_index, "\n" if policy_chats else "")

    @property
    def trained_here(self) -> bool:
        """Whether rlhf trained it. Then it runs on the token tree, and can share the policy's backbone."""
        return self.description.source.record is not None

    def encode(self, task: Task, episode: Episode) -> tuple[Tokens, list[MediaSpan]]:
        """The tokens of an episode as this model reads it."""
        messages, media = episode.messages, list[MediaSpan]()
        if messages[: len(task.messages)] != task.messages:  # an agent wrote its own opening
            task = dataclasses.replace(task, prompt=messages[:1])
        sees_images = self.trained_here and self.renderer.images
        if images_in(messages) and not sees_images:
            messages = without_images(messages)
            task = dataclasses.replace(task, prompt=messages[: len(task.messages)])
        turns = messages[len(task.messages) :]
        if self.renderer.template is None:
            read = turns[-1:] if self.settings.reads == "response" else messages
            text = self.separator.join(message.get("content", "") for message in read)
            task, turns = dataclasses.replace(task, prompt=text), []
        try:
            if self.trained_here:
                tokens, media = Transcriber(self.renderer, self.description.stop_ids).transcript(task, turns)
            else:
                (tokens,) = self.renderer.encode([self.renderer.render(task, turns, awaits_reply=False)])
        except InputError as error:
            raise ReplyFailure(f"cannot read the episode. {error}") from None
        limit = min(self.description.context_length or math.inf, self.description.tokenizer.model_max_length)
        if not 0 < len(tokens) <= limit:
            raise ReplyFailure(f"reads 1 to {limit} tokens, and the episode has {len(tokens)}")
        return tokens, media


def _labels(settings: RewardSettings, description: ModelDescription) -> list[str]:
    """The names of the model's outputs. Refuses what can be seen to have no trained head."""
    source, config = description.source, description.config
    labels = [label for _, label in sorted(dict[Any, str](config.id2label or {}).items())]
    if source.record is not None:
        count = int("score" in source.record.outputs)
    elif source.adapter is not None:
        count = adapter_label_count(source)
    else:
        names = config.architectures or ()
        count = 0 if names and all(name.endswith(_NOT_CLASSIFIERS) for name in names) else len(labels)
    if count == 0:
        raise InputError(
            f"The reward model '{settings.model}' has no trained head, so its scores would be random. "
            "Name a sequence classifier, or the final/ of a reward_model run."
        )
    return labels if count == len(labels) else [f"LABEL_{index}" for index in range(count)]


def _find_label(settings: RewardSettings, labels: list[str]) -> int | None:
    if len(labels) == 1:
        if settings.label is not None:
            raise InputError(
                f"The reward '{settings.title}' has one output, which is its score. Remove 'label'."
            )
        return None
    if settings.label is None:
        raise InputError(f"The reward '{settings.title}' has the labels {labels}. Choose one with 'label'.")
    if settings.label not in labels:
        raise InputError(
            f"The reward '{settings.title}' has no label '{settings.label}'. "
            f"{suggest(settings.label, labels)}"
        )
    return labels.index(settings.label)
