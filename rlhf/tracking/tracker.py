"""One place for the controller to report to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rlhf.data.chat import Renderer
from rlhf.episode import Episode
from rlhf.recipe.monitoring import TrackingSettings
from rlhf.tracking.console import Display
from rlhf.tracking.episode_lines import episode_line, first_groups, write_images
from rlhf.tracking.files import RunLog
from rlhf.tracking.health import Health
from rlhf.tracking.metrics import Metrics
from rlhf.tracking.token_texts import TokenTexts
from rlhf.tracking.wandb_sink import WandbSink

_STEPS_BETWEEN_SAMPLES = 10
Callback = Callable[[Metrics], object]


@dataclass(frozen=True)
class Tracker:
    """Sends metrics and episodes to the console, the run's folder and W&B."""

    display: Display
    log: RunLog
    wandb: WandbSink
    health: Health
    settings: TrackingSettings
    renderer: Renderer
    callbacks: Sequence[Callback] = ()
    tensorboard: Callback | None = None

    def record_episodes(self, step: int, episodes: list[Episode]) -> None:
        """Sends a step's episodes to the run's folder, W&B and the console."""
        if self.settings.episodes_per_step:
            kept = first_groups(episodes, self.settings.episodes_per_step, self.settings.tokens_per_step)
            write_images(kept, self.log.episodes)
            self.log.write_episodes(step, (episode_line(each, self._token_texts) for each in kept))
        self.wandb.log_episodes(step, episodes)
        self.display.show_episode(episodes[0])

    def record_evaluation(self, step: int, name: str, episodes: list[Episode]) -> None:
        """Saves the conversations of one evaluation set, without their tokens."""
        if self.settings.eval_episodes:
            write_images(
                kept := first_groups(episodes, self.settings.eval_episodes), self.log.evaluations / name
            )
            self.log.write_episodes(step, map(episode_line, kept), name)

    def call_back(self, step: int, metrics: Metrics) -> bool:
        """Shows a step's metrics to every callback, and says whether any has asked to stop."""
        answers = [each({"step": step, **metrics}) for each in self.callbacks]
        return any(isinstance(each, bool | np.bool_) and each for each in answers)

    def record_metrics(self, step: int, metrics: Metrics) -> None:
        """Sends a step's metrics to the run's folder, W&B and the console."""
        self.log.write_metrics(step, metrics)
        self.wandb.log(step, metrics)
        if self.tensorboard:
            self.tensorboard({"step": step, **metrics})
        self.display.show_step(step, metrics)
        if step == 1 or step % _STEPS_BETWEEN_SAMPLES == 0:
            self.display.print_sample()

    @cached_property
    def _token_texts(self) -> TokenTexts:
        return TokenTexts(self.renderer.tokenizer)
