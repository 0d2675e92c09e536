"""Everything that can be read and checked before any weights load. `rlhf check` stops here."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlhf.agents.agent import Agent, check_agents, gives_rewards
from rlhf.algorithms.methods.choice import own_methods
from rlhf.algorithms.own_parts import load_own_parts
from rlhf.collector import collector_paused
from rlhf.data.chat import Renderer
from rlhf.data.examples import ExampleSet
from rlhf.data.prompts import PromptMix, PromptSet
from rlhf.data.repeats import describe_sets
from rlhf.episode import AGENT, Task
from rlhf.errors import InputError
from rlhf.experience.embedder import describe_embedder
from rlhf.generation.interface import EngineSpec, VllmNeeds
from rlhf.models.description import ModelDescription, describe_model
from rlhf.models.loading import default_device
from rlhf.planning.device_placement import GENERATOR, DevicePlacement, choose_engine, place_devices
from rlhf.planning.length_limits import engine_capacity
from rlhf.planning.memory.learners import LearnerMemory, Tokens
from rlhf.planning.memory.vllm_needs import gpu_size, vllm_needs
from rlhf.planning.role_assignment import RoleAssignment, assign_roles
from rlhf.planning.sync_route import SyncRoute
from rlhf.planning.workloads import DataLoader, Workload
from rlhf.recipe.data import TemplateSettings
from rlhf.recipe.rollout import DEFAULT_CACHE_TOKENS
from rlhf.recipe.schema import Recipe
from rlhf.rewards.json_server import read_key
from rlhf.rewards.reward_model import RewardModel
from rlhf.rewards.scorer import Reward, check_rewards
from rlhf.tracking.text import excerpt
from rlhf.user_code import import_extra

_REQUEST_TOKENS = 2048  # the room for what a method asks of the policy as its writer


@dataclass(frozen=True)
class Plan:
    """A recipe with its data, rewards, roles and devices resolved, before any weights load."""

    recipe: Recipe
    model: ModelDescription
    renderer: Renderer
    agents: list[Agent]
    rewards: list[Reward]
    reward_models: list[RewardModel]
    assignment: RoleAssignment
    placement: DevicePlacement
    training: Workload | ExampleSet
    sampled_sets: dict[str, Workload]
    measured_sets: dict[str, ExampleSet]  # an offline stage's own loss is taken on these
    mixed_texts: ExampleSet | None
    notes: list[str]  # on the data: what was guessed or skipped, repeats and overlap
    defaults: dict[str, Any]  # by key: what an open setting stands for with this data and model
    sync: SyncRoute

    @property
    def data(self) -> PromptSet | PromptMix | ExampleSet:
        return self.training.prompts if isinstance(self.training, Workload) else self.training

    def data_fingerprint(self) -> str:
        """A hash of all that is trained on."""
        return "".join(each.fingerprint() for each in (self.data, self.mixed_texts) if each is not None)

    def has_data_of(self, stored: str) -> bool:
        """Whether a checkpoint with that fingerprint was trained on this data."""
        parts = [each for each in (self.data, self.mixed_texts) if each is not None]
        return stored == "".join(
            each.fingerprint(like=stored) if isinstance(each, ExampleSet) else each.fingerprint()
            for each in parts
        )

    @property
    def workloads(self) -> list[Workload]:
        return [each for each in (self.training, *self.sampled_sets.values()) if isinstance(each, Workload)]

    @property
    def generates(self) -> bool:
        return bool(self.workloads)

    @cached_property
    def learner_memory(self) -> list[LearnerMemory]:
        tokens = Tokens.of(self.recipe.rollout, self.training)
        return LearnerMemory.of_groups(self.assignment, self.placement, self.recipe.train, tokens)

    @cached_property
    def max_episode_tokens(self) -> int:
        rollout, engine = self.recipe.rollout, self.placement.engine
        stated = [rollout.max_episode_tokens, engine_capacity(rollout, engine)[0]]
        limit = min(filter(None, stated), default=None) or max(self._longest_turn, self._room_for_agents())
        return min(limit, self.assignment.context_length or limit)

    @property
    def engine_spec(self) -> EngineSpec:
        limit = self.max_episode_tokens
        return self._engine_spec(limit if self.agents else min(self._longest_turn, limit))

    def _engine_spec(self, longest: int) -> EngineSpec:
        placement, rollout = self.placement, self.recipe.rollout
        devices = placement.resources[GENERATOR].devices if GENERATOR in placement.resources else 1
        needs = vllm_needs(placement, self.learner_memory) if placement.engine == "vllm" else VllmNeeds()
        main = self.assignment.main
        return EngineSpec(placement.engine, main, rollout, longest, devices, placement.is_colocated, needs)

    @property
    def _longest_turn(self) -> int:
        longest = max(each.prompts.longest + each.sampling.max_new_tokens for each in self.workloads)
        writing = _REQUEST_TOKENS + self.recipe.writer.max_new_tokens if self.recipe.needs_writer else 0
        return max(longest + self.recipe.guide_tokens, writing)

    def _room_for_agents(self) -> int:
        """vLLM starts only if its cache holds one whole episode, and a model's context may be far larger.

        So an episode that the recipe does not limit may fill half of the cache, which is only estimated.
        """
        spec = self._engine_spec(self._longest_turn)
        tokens = spec.vllm_cache_bytes(gpu_size(self.placement, GENERATOR)[0]) / spec.needs.per_token
        return max(int(tokens) // 2, DEFAULT_CACHE_TOKENS)

    def describe(self) -> list[str]:
        """The lines that a run prints before it starts."""
        recipe, rollout, train = self.recipe, self.recipe.rollout, self.recipe.train
        episodes = rollout.episodes_per_step
        updates = train.epochs * math.ceil(episodes / (train.minibatch_episodes or episodes))
        updates = recipe.algorithm.policy_updates if recipe.algorithm.requirements.own_updates else updates
        updates *= recipe.algorithm.requirements.changes_weights
        passes = train.steps * rollout.prompts_per_step / len(self.data)
        rewards = [AGENT] * any(each.gives_rewards for each in recipe.agents)
        rewards += [f"{reward.settings.weight:g} x {reward.settings.title}" for reward in self.rewards]
        departures = " ".join(f"{k}={v}" for k, v in recipe.algorithm.departures_from_preset().items())
        each_step = f"{rollout.prompts_per_step} rows"
        if not recipe.algorithm.is_offline:
            each_step = (
                f"{rollout.prompts_per_step} prompts x {rollout.samples_per_prompt} samples = "
                f"{episodes} episodes of up to {recipe.max_actions} new tokens"
            ) + ", and their branches" * bool(recipe.algorithm.branch)
        rate = f"{train.learning_rate:g}, {train.schedule}"
        rate += f", after a warm-up of {train.warmup} steps" * bool(train.warmup)
        at_least = "at least " if recipe.algorithm.dynamic_sampling else ""
        chat = self.renderer.format if self.agents else "chat"
        rows = [
            ("model", f"{recipe.model.path}, {self._describe_tuning()}"),
            ("runs as", self.assignment.traits),
            ("roles", self.assignment),
            ("workers", self.placement),
            *([("weights", f"reach the generators by {self.sync.via}")] * (self.sync.via != "a copy")),
            ("template", "none, prompts are raw text" if self.renderer.template is None else chat),
            *([("system", excerpt(recipe.data.system_prompt, 90))] if recipe.data.system_prompt else []),
            *(("agent", each) for each in self.agents),
            *([("episodes", f"of up to {self.max_episode_tokens} tokens")] if self.agents else []),
            ("train", self.data),
            *([("text mix", self.mixed_texts)] if self.mixed_texts else []),
            *((f"eval {name}", examples) for name, examples in self.measured_sets.items()),
            *((f"eval {name}", workload.prompts) for name, workload in self.sampled_sets.items()),
            *(("note", note) for note in self.notes),
            *([("reward", " + ".join(rewards))] if rewards else []),
            ("algorithm", recipe.algorithm.name + (f", but with {departures}" if departures else "")),
            *([("experience", f"{e.name}, retriever {e.retriever}")] if (e := recipe.experience) else []),
            ("rate", rate if updates else "none, the weights stay frozen"),
            ("each step", each_step),
            (
                "in all",
                f"{train.steps} steps, {train.steps * updates} optimiser updates, "
                f"{at_least}{passes:.2g} passes over the data",
            ),
            ("output", recipe.output_dir),
        ]
        return [f"{name:<10} {text}" for name, text in rows]

    def _describe_tuning(self) -> str:
        lora, source = self.recipe.model.lora, self.model.source
        if source.adapter is None:
            return f"LoRA rank {lora.rank}" if lora else "all weights"
        if lora is None:
            return f"merged into {source.base.path}, all weights"
        rank = source.adapter.r
        return f"an adapter on {source.base.path} that goes on with its own rank ({rank}) and layers"


def _model_defaults(recipe: Recipe, model: ModelDescription) -> dict[str, Any]:
    """A cluster's controller may have no GPU where its workers do."""
    on_gpu = default_device().type == "cuda" or (
        recipe.cluster and any(e.gpus for e in recipe.cluster.pools.values())
    )
    return {
        "model.dtype": "bfloat16" if on_gpu else "float32",
        "data.chat_template": model.renderer(TemplateSettings()).template is not None,
    }


def _check_system_messages(renderer: Renderer) -> None:
    messages = [{"role": "system", "content": "An instruction."}, {"role": "user", "content": "A task."}]
    with suppress(InputError):
        if "An instruction." in renderer.render(Task("", messages, None, "", {}, "")):
            return
    raise InputError(
        "The chat template takes no system message, which is where an instruction goes. "
        "Set data.chat_template to one that does."
    )


def make_plan(recipe: Recipe, local: bool = False) -> Plan:
    """Resolves a recipe into a plan, and raises for every fault that shows without loading weights."""
    recipe = recipe.model_copy(update={"cluster": None}) if local else recipe
    load_own_parts(recipe.algorithm)
    own_methods(recipe.algorithm)
    read_key(recipe.writer.api_key_env, "The writer")
    if recipe.experience:
        describe_embedder(recipe.experience.embedder)
    if recipe.tracking.tensorboard:
        import_extra("tensorboard", "tracking.tensorboard")
    rewards = [Reward.load(settings) for settings in recipe.rewards]
    agents, model = [Agent(settings) for settings in recipe.agents], describe_model(recipe.model)
    renderer = model.renderer(recipe.data)
    if agents and renderer.template is None:
        raise InputError(
            "An agent needs a chat template, and none is in use. Set data.chat_template to a file."
        )
    if any(each.uses_tools for each in agents) and (why := renderer.format.unreadable):
        raise InputError(
            f"The chat template of '{recipe.model.path}' cannot be used with tools, since {why}. "
            "Set data.chat_template to another, or give the tokenizer a response_template."
        )
    if recipe.algorithm.inspo and renderer.template is not None:
        _check_system_messages(renderer)
    reward_models = [
        RewardModel.describe(settings, recipe.model, policy_chats=renderer.template is not None)
        for settings in recipe.rewards
        if settings.model
    ]
    assignment = assign_roles(recipe, model, reward_models)
    loader = DataLoader(recipe, model, renderer, assignment.context_length, choose_engine(recipe, local))
    with collector_paused():
        training = loader.training_examples() if recipe.algorithm.is_offline else loader.training_prompts()
        texts = loader.mixed_texts()
        sets = {name: loader.evaluation(settings, rewards) for name, settings in recipe.eval.sets.items()}
    if recipe.train.data_epochs is not None:  # each trained role's schedule has the steps
        recipe = recipe.for_rows(len(training.prompts if isinstance(training, Workload) else training))
        assignment = assign_roles(recipe, model, reward_models)
    measured = {name: examples for name, (examples, _) in sets.items() if examples is not None}
    sampled = {name: workload for name, (_, workload) in sets.items() if workload is not None}

    scored = [workload.tasks for workload in sampled.values()]
    if isinstance(training, Workload):
        scored.append(training.tasks)
    elif recipe.algorithm.requirements.rewards == "targets":
        scored += (each.tasks for each in (training, *measured.values()))
    if rewards and not scored:
        raise InputError(
            f"In {recipe.algorithm.name}, rewards only score the evaluation sets, and none has prompts "
            "for them. Add such a set, or set 'rewards: []'."
        )
    check_agents(recipe.agents, scored)
    if rewards or (agents and recipe.algorithm.requirements.rewards != "optional"):
        check_rewards(rewards, scored, lambda task: gives_rewards(recipe.agents, task))
    generates = isinstance(training, Workload) or bool(sampled)
    placement = place_devices(recipe, assignment, generates, local)
    evaluated = {name: each.tasks for name, each in (measured | sampled).items()}
    repeats = describe_sets(training.tasks, evaluated, recipe.algorithm.is_offline)
    return Plan(
        recipe,
        model,
        renderer,
        agents,
        rewards,
        reward_models,
        assignment,
        placement,
        training,
        sampled,
        measured,
        texts,
        [*dict.fromkeys(loader.notes), *repeats],
        {**loader.defaults, **_model_defaults(recipe, model)},
        SyncRoute.of(assignment.main, placement, renderer.images is not None, local),
    )
