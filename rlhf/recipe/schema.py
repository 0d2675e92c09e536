"""Every key of a recipe, with its type, its default and the combinations that are refused.

docs/recipes.md explains each key.
"""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rlhf.episode import AGENT
from rlhf.recipe.agent import AgentSettings, SandboxSettings
from rlhf.recipe.algorithm import CRITIC_ADVANTAGES, AlgorithmSettings
from rlhf.recipe.cluster import ClusterSettings
from rlhf.recipe.presets import OFFLINE, PRESETS, merge
from rlhf.recipe.section import Count, Decay, Label, NonNegative, Positive, Section, Share, Text, Whole
from rlhf.storage import as_path

Placement = Literal["auto", "backbone", "separate"]
# With any of these changed, vLLM would sample from something other than the policy, or say so wrongly.
_VLLM_OWN = {
    *("model", "revision", "tokenizer", "dtype", "quantization", "hf_overrides", "load_format", "seed"),
    *("logprobs_mode", "generation_config", "override_generation_config", "logits_processors"),
    *("speculative_config", "enable_lora", "max_lora_rank", "lora_target_modules", "enable_sleep_mode"),
    *("worker_extension_cls", "weight_transfer_config", "distributed_executor_backend"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
}


class LoraSettings(Section):
    rank: Count = 16
    alpha: Count = 32
    target_modules: Annotated[list[Text], Field(min_length=1)] | None = None

    @field_validator("target_modules", mode="before")
    @classmethod
    def _accept_one_name(cls, value: Any) -> Any:
        if value == "all-linear":  # PEFT's name for what the default does
            return None
        return [value] if isinstance(value, str) else value


class ModelSettings(Section):
    path: Text
    revision: Text | None = None
    trust_remote_code: bool = False
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    lora: LoraSettings | None = LoraSettings()
    quantization: Literal["4bit", "8bit"] | None = None

    @model_validator(mode="after")
    def _check_quantization(self) -> Self:
        if self.quantization and self.lora is None:
            raise ValueError("quantized weights stay frozen, so 'quantization' needs 'lora'.")
        return self


class ReferenceSettings(Section):
    path: Text | None = None
    revision: Text | None = None
    placement: Placement = "auto"


class CriticSettings(Section):
    path: Text | None = None
    revision: Text | None = None
    placement: Literal[Placement, "joint"] = "auto"
    lora: LoraSettings | None = LoraSettings()
    learning_rate: NonNegative | None = None
    max_grad_norm: Positive | None = 1.0
    warmup_steps: Whole = 0
    value_clip: Positive | None = 0.5
    joint_weight: Positive = 0.1

    @model_validator(mode="after")
    def _check_joint(self) -> Self:
        if self.placement == "joint" and (self.warmup_steps or self.learning_rate is not None):
            raise ValueError(
                "a joint critic is trained with the policy, so remove its 'warmup_steps' and 'learning_rate'."
            )
        return self


class TemplateSettings(Section):
    chat_template: Text | bool = "auto"
    template_kwargs: dict[str, Any] = {}


class MixedSet(Section):
    path: Text
    weight: Positive = 1.0


class DataSettings(TemplateSettings):
    train: Text | None = None
    mix: dict[Label, MixedSet] = {}
    prompt_key: Text | None = None
    answer_key: Text | None = None
    overlong: Literal["error", "drop"] = "error"
    shuffle: bool = True

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        if (self.train is None) == (not self.mix):
            raise ValueError("give either 'train', a file, or 'mix', several with weights.")
        return self


class EvalSet(Section):
    path: Text
    source: Text | None = None
    limit: Count | None = None
    samples_per_prompt: Count = 1
    max_new_tokens: Count | None = None
    temperature: NonNegative | None = None
    top_k: Count | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0


class EvalSettings(Section):
    every: Whole = 10
    sets: dict[Label, EvalSet] = {}


class RewardSettings(Section):
    name: Literal["math", "unit_tests"] | None = None
    function: Text | None = None
    model: Text | None = None
    id: Label | None = None
    weight: float = 1.0
    sources: Annotated[list[Text], Field(min_length=1)] | None = None
    timeout_seconds: Positive = 30
    workers: Count = 1
    sandbox: SandboxSettings = SandboxSettings()
    label: Text | None = None
    reads: Literal["conversation", "response"] = "conversation"
    placement: Placement = "auto"
    revision: Text | None = None
    trust_remote_code: bool = False

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if sum(kind is not None for kind in (self.name, self.function, self.model)) != 1:
            raise ValueError("give one of 'name: math', 'function: FILE.py:FUNCTION' and 'model: NAME'.")
        of_models = ("label", "reads", "placement", "revision", "trust_remote_code")
        for key in ("timeout_seconds", "workers") if self.model else of_models:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"'{key}' has no effect on this kind of reward. Remove it.")
        if self.name != "unit_tests" and self.sandbox != SandboxSettings():
            raise ValueError("'sandbox' is only for 'name: unit_tests'. Remove it.")
        if self.function is not None:
            file, _, function = self.function.rpartition(":")
            if not file.endswith(".py") or not function.isidentifier():
                raise ValueError(f"'{self.function}' should have the form FILE.py:FUNCTION.")
        return self

    @property
    def title(self) -> str:
        if self.model is not None:
            return self.id or re.sub(r"[^\w.-]", "_", Path(self.model.removesuffix("/final")).name)
        return self.id or self.name or str(self.function).rpartition(":")[2]


class RolloutSettings(Section):
    engine: Literal["auto", "native", "vllm"] = "auto"
    vllm: dict[str, Any] = {}
    one_copy: bool = False
    prompts_per_step: Count = 8
    samples_per_prompt: Count = 8
    max_new_tokens: Count = 256
    max_prompt_tokens: Count | None = None
    max_episode_tokens: Count | None = None
    temperature: Positive = 1.0
    stop: list[Text] = []
    stop_token_ids: list[Whole] = []
    ignore_eos: bool = False
    max_staleness: Literal[0] = 0
    max_running: Count = 256
    cache_tokens: Count = 32768

    @classmethod
    def _advice_for_unknown(cls, key: str) -> str:
        if key in ("top_k", "top_p"):
            return "Training has to sample from the whole distribution. Set it on an eval set instead."
        return super()._advice_for_unknown(key)

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if own := sorted(self.vllm.keys() & _VLLM_OWN):
            raise ValueError(f"vllm.{own[0]} is set by rlhf, to keep sampler and learner alike. Remove it.")
        if self.one_copy and self.engine == "vllm":
            raise ValueError("vLLM holds weights of its own. Remove 'one_copy', or use the native engine.")
        return self

    @model_validator(mode="after")
    def _check_stops(self) -> Self:
        if self.ignore_eos and (self.stop or self.stop_token_ids):
            raise ValueError("'ignore_eos' gives fixed lengths, so remove 'stop' and 'stop_token_ids'.")
        return self

    @property
    def episodes_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt


class TrainSettings(Section):
    steps: Count = 100
    learning_rate: NonNegative = 3e-5
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Whole = 0
    final_rate_share: Share = 0.0
    adam_beta1: Decay = 0.9
    adam_beta2: Decay = 0.999
    adam_epsilon: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive | None = 1.0
    epochs: Count = 1
    minibatch_episodes: Count | None = None
    microbatch_tokens: Count = 1024
    activation_checkpointing: bool = False
    max_unscored_share: Share = 0.9
    checkpoint_every: Whole = 10
    keep_checkpoints: Count | None = None
    resume: Text = "auto"
    timeout_seconds: Positive = 3600


class TrackingSettings(Section):
    wandb: Literal["auto", "offline", "disabled"] = "auto"
    project: Text = "rlhf"
    entity: Text | None = None
    name: Text | None = None
    episodes_per_step: Whole = 256


class Recipe(Section):
    model: ModelSettings
    data: DataSettings
    rewards: list[RewardSettings] = []
    algorithm: AlgorithmSettings
    reference: ReferenceSettings = ReferenceSettings()
    critic: CriticSettings | None = None
    agent: list[AgentSettings] | None = None
    eval: EvalSettings = EvalSettings()
    rollout: RolloutSettings = RolloutSettings()
    train: TrainSettings = TrainSettings()
    tracking: TrackingSettings = TrackingSettings()
    cluster: ClusterSettings | None = None
    output_dir: Text = "runs/run"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        algorithm, model, rollout = (
            section if isinstance(section := values.get(name), dict) else {}
            for name in ("algorithm", "model", "rollout")
        )
        name, lora = str(algorithm.get("name")), model.get("lora", {})
        defaults = PRESETS.get(name, {})
        if lora is None:
            rate = 1e-5 if name in OFFLINE and name != "dpo" else 1e-6
            defaults = merge(defaults, {"train": {"learning_rate": rate}})
        if name == "loop" and not values.get("cluster") and rollout.get("engine") != "vllm":
            defaults = merge(defaults, {"rollout": {"one_copy": True}})
        if (defaults.get("algorithm", {}) | algorithm).get("advantage") in CRITIC_ADVANTAGES:
            defaults, values = (
                defaults | {"critic": {"lora": lora}},
                values | {"critic": values.get("critic") or {}},
            )
        return merge(defaults, values)

    @field_validator("agent", mode="before")
    @classmethod
    def _accept_one_agent(cls, value: Any) -> Any:
        if isinstance(value, str):
            raise ValueError("should be a section that says its kind, as in {function: FILE.py:NAME}.")
        return [value] if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _check_agents(self) -> Self:
        if self.algorithm.is_offline and self.data.mix:
            raise ValueError(f"{self.algorithm.name} reads one file. Use data.train in place of data.mix.")
        if any(each.sources is None for each in self.agents[:-1]):
            raise ValueError("an agent without 'sources' takes every task, so put it last.")
        if self.cluster and self.cluster.agent and not self.agents:
            raise ValueError("cluster.agent has no agent to run. Remove it.")
        if self.algorithm.replay == "imitate" and not self.agents:
            raise ValueError("only episodes that used a tool are imitated. Add an 'agent'.")
        return self

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        algorithm, critic = self.algorithm, self.critic
        scores_episodes = algorithm.advantage != "dvpo" or algorithm.dynamic_sampling or self.eval.sets
        has_rewards = self.rewards or any(each.gives_rewards for each in self.agents)
        if not has_rewards and not algorithm.is_offline and scores_episodes:
            raise ValueError("'rewards' is missing. Add at least one, as in 'rewards: [{name: math}]'.")
        if self.rewards and algorithm.name == "reward_model":
            raise ValueError("reward_model learns from preference pairs alone. Set 'rewards: []'.")
        if self.reference.path is not None and not algorithm.has_reference:
            raise ValueError("nothing is compared with the reference. Remove it, or set algorithm.kl_coef.")
        if critic is not None and critic.warmup_steps >= self.train.steps:
            raise ValueError("critic.warmup_steps leaves no step for the policy. Raise train.steps.")
        if critic is not None and not algorithm.has_critic:
            raise ValueError(f"{algorithm.name} has no critic. Set 'critic: null'.")
        if critic is not None and algorithm.advantage == "dvpo":
            if critic.path is None:
                raise ValueError("dvpo needs a value model. Set critic.path to a value_model run's final/.")
            if critic.placement == "joint" or critic.warmup_steps or critic.learning_rate is not None:
                raise ValueError(
                    "dvpo's critic is frozen. Keep only its 'path' and 'placement', not 'joint'."
                )
        return self

    @model_validator(mode="after")
    def _check_batches(self) -> Self:
        if self.algorithm.compares_samples and self.rollout.samples_per_prompt < 2:
            raise ValueError(
                f"{self.algorithm.name} compares the samples of one prompt with each other, "
                "so rollout.samples_per_prompt must be at least 2."
            )
        if self.algorithm.is_offline and (self.train.epochs > 1 or self.train.minibatch_episodes):
            raise ValueError(
                f"{self.algorithm.name} makes one update from each step's rollout.prompts_per_step rows. "
                "Remove train.epochs and train.minibatch_episodes; raise train.steps for more passes."
            )
        size, preset = self.train.minibatch_episodes, PRESETS[self.algorithm.name].get("train", {})
        if (size or 0) > self.rollout.episodes_per_step and size != preset.get("minibatch_episodes"):
            raise ValueError(
                f"train.minibatch_episodes is more than the {self.rollout.episodes_per_step} episodes "
                "of a step. Lower it, or leave it out for one update per epoch."
            )
        return self

    @field_validator("rewards")
    @classmethod
    def _check_titles(cls, rewards: list[RewardSettings]) -> list[RewardSettings]:
        titles = [reward.title for reward in rewards]
        if AGENT in titles:
            raise ValueError(f"'{AGENT}' names the reward of the agent itself. Give this one another 'id'.")
        if repeated := [title for title in titles if titles.count(title) > 1]:
            raise ValueError(f"two are both called '{repeated[0]}'. Give each its own 'id'.")
        return rewards

    @property
    def agents(self) -> list[AgentSettings]:
        return self.agent or []

    @property
    def max_actions(self) -> int:
        """In one episode."""
        turns = max((each.max_turns for each in self.agents), default=1)
        most = turns * self.rollout.max_new_tokens
        return min(most, self.rollout.max_episode_tokens or most) if turns > 1 else most

    @property
    def output_path(self) -> Path:
        return as_path(self.output_dir)
