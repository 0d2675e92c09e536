"""Saves a W&B workspace that is laid out for our metrics."""

import os
from typing import Any

from rlhf.errors import InputError, RunError, describe
from rlhf.tracking.metrics import ANY_OFFLINE_OBJECTIVE
from rlhf.tracking.wandb_sink import has_login

_EVALUATION = "eval/[^/]+/"
# A chart for each entry. A regular expression draws all the metrics that it matches.
_CHARTS = {
    "Learning": {
        "Reward": "reward/mean",
        "Held-out reward": f"{_EVALUATION}reward",
        "Reward components": "reward/component/.+",
        "Reward by source": "source/.+/reward",
        "Reply tokens": "rollout/response_tokens",
        "Entropy": "policy/entropy",
    },
    "Health": {
        "Sampler against learner": "policy/logprob_gap",
        "Gradient norm": "[^/]+/grad_norm",
        "Constant groups": "reward/constant_group_share",
        "Truncated replies": "rollout/truncated_share",
        "Unscored episodes": "reward/unscored",
        "KL to the reference": "policy/kl",
    },
    "Optimisation": {
        "Policy loss": "policy/loss",
        "Clipped tokens": "[^/]+/clipped_share",
        "Learning rate": "train/learning_rate",
        "Critic loss": "critic/loss",
        "Critic's explained variance": "critic/explained_variance",
    },
    "Offline stages": {
        "Loss": f"({_EVALUATION})?{ANY_OFFLINE_OBJECTIVE}/loss",
        "Accuracy": f"({_EVALUATION})?{ANY_OFFLINE_OBJECTIVE}/accuracy",
    },
    "Time": {
        "Seconds a step": "time/step",
        "Its parts": "time/(rollout|update|transfer)",
        "Evaluation": "time/eval",
    },
    "Speed and memory": {
        "Tokens a second": "speed/.+/tokens_per_second",
        "Model FLOP utilisation": "speed/.+/mfu",
        "Peak memory, GiB": "memory/.+",
    },
}


def create_workspace(project: str, entity: str | None = None) -> str:
    """Adds a saved view to the project, changing none that is there. Returns its URL."""
    if not has_login():
        raise InputError("A workspace needs a W&B login. Run `wandb login`, or set WANDB_API_KEY.")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        import wandb
        import wandb_workspaces  # noqa: F401
    except ImportError:
        raise InputError(
            "A workspace needs the package wandb-workspaces. Install 'rlhf[workspace]'."
        ) from None
    try:
        entity = entity or wandb.Api().default_entity
        if not entity:
            raise InputError("Your W&B login has no default entity. Name your user or team.")
        return _workspace(project, entity).save().url
    except InputError:
        raise
    except Exception as error:  # the two packages share no kind of error
        raise RunError(
            f"W&B did not save the workspace ({describe(error)}). "
            f"Check your login, and that the project '{project}' exists: its first run creates it."
        ) from None


def _workspace(project: str, entity: str) -> Any:
    from wandb_workspaces.reports.v2 import LinePlot, WeavePanelSummaryTable
    from wandb_workspaces.workspaces import Section, Workspace, WorkspaceSettings

    panels: dict[str, list[Any]] = {
        section: [
            LinePlot(title=title, x="step", metric_regex=f"^{names}$") for title, names in charts.items()
        ]
        for section, charts in _CHARTS.items()
    }
    panels["Episodes"] = [WeavePanelSummaryTable(table_name="episodes/sample")]
    return Workspace(
        entity=entity,
        project=project,
        name="rlhf",
        sections=[Section(name=name, panels=own, is_open=True) for name, own in panels.items()],
        settings=WorkspaceSettings(x_axis="step"),
    )
