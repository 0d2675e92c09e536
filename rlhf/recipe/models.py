"""The recipe's `model`, `reference`, `teacher` and `critic` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rlhf.recipe.section import Count, NonNegative, Positive, Section, Text, Whole

Placement = Literal["auto", "backbone", "separate"]
Modules = Annotated[list[Text], Field(min_length=1)]


class LoraSettings(Section):
    """The recipe's settings for a LoRA adapter."""

    rank: Count = 16
    """The inner size of the adapter's two matrices."""
    alpha: Count = 32
    """The adapter's term is scaled by alpha / rank."""
    target_modules: Modules | None = None
    """Module names such as `[q_proj, v_proj]`. null or `all-linear` is every linear layer of the text decoder
    except the output head, experts and their routers."""
    experts: bool = False
    """Also adapts each of the fused [experts](models.md#experts) of a mixture."""
    modules_to_save: list[Text] = []
    """Modules such as `[embed_tokens, lm_head]` that are [trained whole](models.md#whole-modules), and saved
    with the adapter."""

    @field_validator("target_modules", mode="before", json_schema_input_type=Modules | Text | None)
    @classmethod
    def _accept_one_name(cls, value: Any) -> Any:
        if value == "all-linear":  # PEFT's name for what the default does
            return None
        return [value] if isinstance(value, str) else value


class ModelSettings(Section):
    """The recipe's settings for a model: where it is, and how it is loaded and tuned."""

    path: Text
    """A hub name or a folder, holding a causal language model or a LoRA adapter for one. An adapter [is
    continued](pipeline.md#from-stage-to-stage)."""
    revision: Text | None = None
    """The hub branch, tag or commit. By default, `main`."""
    trust_remote_code: bool = False
    """Runs model code from the repository."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is `float32` on a CPU and `bfloat16` on a GPU. Trained weights and optimiser state are kept in
    fp32 either way. On a CPU without bf16 instructions, `bfloat16` is several times slower."""
    lora: LoraSettings | None = LoraSettings()
    """The adapter that is trained. null trains every weight."""
    quantization: Literal["4bit", "8bit"] | None = None
    """`4bit` (NF4) or `8bit` for the frozen weights under an adapter. Needs the extra `qlora`."""
    processor_kwargs: dict[str, Any] = {}
    """For a model with a [vision tower](models.md#images): passed to its processor, as in
    `{do_image_splitting: false}`."""
    train_tower: bool = False
    """Also trains the vision tower, which is otherwise frozen."""
    fast_paths: bool = True
    """false runs the stock layers in place of the [fused ones](performance.md#fast-paths), and on a GPU uses
    neither FlexAttention nor CUDA graphs."""

    @model_validator(mode="after")
    def _check_quantization(self) -> Self:
        if self.quantization and self.lora is None:
            raise ValueError("quantized weights stay frozen, so 'quantization' needs 'lora'.")
        return self


class ReferenceSettings(Section):
    """The recipe's settings for the frozen reference model.

    It needs the policy's tokenizer, and takes `dtype`, `quantization` and `trust_remote_code` from `model`.
    """

    path: Text | None = None
    """A hub name or a folder. By default, the model's."""
    revision: Text | None = None
    """The hub branch, tag or commit. Without `path`, the model's."""
    placement: Placement = "auto"
    """Whether it shares the policy's backbone: see [Roles](pipeline.md#where-the-roles-live)."""


class TeacherSettings(Section):
    """The recipe's settings for the frozen model that is distilled.

    It needs the policy's tokenizer, and takes `dtype`, `quantization` and `trust_remote_code` from `model`.
    """

    path: Text
    """A hub name or a folder."""
    revision: Text | None = None
    """The hub branch, tag or commit. By default, `main`."""
    placement: Placement = "auto"
    """Whether it shares the policy's backbone: see [Roles](pipeline.md#where-the-roles-live)."""


class CriticSettings(Section):
    """The recipe's settings for the critic.

    It needs the policy's tokenizer, and takes `dtype`, `quantization` and `trust_remote_code` from `model`.
    """

    path: Text | None = None
    """Where the critic starts; by default, the model. It takes over a scalar head that it finds there, and
    otherwise starts at 0. `hl_gauss` and `archer` always start a new head."""
    revision: Text | None = None
    """The hub branch, tag or commit. Without `path`, the model's."""
    placement: Literal[Placement, "joint"] = "auto"
    """Whether it shares the policy's backbone: see [Roles](pipeline.md#where-the-roles-live)."""
    lora: LoraSettings | None = LoraSettings()
    """By default, the same as `model.lora`. null trains every weight of the critic."""
    learning_rate: NonNegative | None = None
    """By default, `train.learning_rate`. The schedule and Adam's settings are those of `train`."""
    max_grad_norm: Positive | None = 1.0
    """The critic's gradient is clipped to this norm. null turns clipping off."""
    warmup_steps: Whole = 0
    """Steps at the start in which only the critic is trained. The policy's schedule begins after them."""
    loss: Literal["squared", "hl_gauss"] = "squared"
    """The value's `squared` error, or [`hl_gauss`](methods.md#hl-gauss), which classifies it into bins."""
    bins: Annotated[int, Field(ge=8)] = 101
    """For `hl_gauss`."""
    value_range: Annotated[list[float], Field(min_length=2, max_length=2)] = [-1.0, 1.0]
    """For `hl_gauss`: the lowest and the highest return that can occur."""
    value_clip: Positive | None = 0.5
    """The squared error is clipped at this distance from the values before the step. null turns it off."""
    joint_weight: Positive = 0.1
    """The value loss's weight when `placement` is `joint`, where `critic.lora` and `critic.max_grad_norm` do
    not apply."""

    @model_validator(mode="after")
    def _check_joint(self) -> Self:
        if self.placement == "joint" and (self.warmup_steps or self.learning_rate is not None):
            raise ValueError(
                "a joint critic is trained with the policy, so remove its 'warmup_steps' and 'learning_rate'."
            )
        return self

    @model_validator(mode="after")
    def _check_loss(self) -> Self:
        if self.loss == "squared":
            self.refuse_changed("bins", "value_range", because="on the squared error")
        if self.loss == "hl_gauss" and self.has_own_value_clip:
            raise ValueError("hl_gauss clips no values. Set 'value_clip: null'.")
        if self.loss == "hl_gauss" and self.placement == "joint" and self.path:
            raise ValueError(
                "a joint critic takes only a head from 'path', and hl_gauss needs a new one. Remove it."
            )
        if self.value_range[0] >= self.value_range[1]:
            raise ValueError("'value_range' should be the lowest return and then the highest, as in [0, 1].")
        return self

    @property
    def has_own_value_clip(self) -> bool:
        """Whether `value_clip` is a number other than its default."""
        return self.value_clip not in (None, type(self).model_fields["value_clip"].default)
