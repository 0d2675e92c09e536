"""The evaluations that the page holds: each task's rewards, and a reply to it, at several steps."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from rlhf.errors import InputError, describe
from rlhf.tracking.files import RunLog, json_lines
from rlhf.tracking.report.episodes import answer_text, size_on_page, spread
from rlhf.tracking.report.runs import finite
from rlhf.tracking.text import conversation, printable, reply_start, shortened

_MAX_STEPS, _TEXT_LENGTH = 12, 1500


def sample_evaluations(log: RunLog, budget: int) -> list[dict[str, Any]]:
    """For each set, as many of its first tasks as fit in its share of `budget` bytes."""
    names = log.evaluation_sets()
    return [
        {"name": printable(name), **_of_set(log.episode_files(name), budget // len(names))} for name in names
    ]


def _of_set(files: dict[int, Path], budget: int) -> dict[str, Any]:
    steps, tasks = sorted(spread(list(files))[:_MAX_STEPS]), dict[str, dict[str, Any]]()
    for step in steps:
        try:
            _add_step(tasks, step, files[step])
        except FileNotFoundError:  # a resume has just removed it
            continue
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{files[step]} is damaged ({describe(error)}). Remove it.") from None
    kept: list[dict[str, Any]] = []
    for task in tasks.values():
        if (budget := budget - size_on_page(json.dumps(task))) < 0 and kept:
            break
        kept.append(task)
    return {"steps": steps, "written": len(tasks), "tasks": kept}


def _add_step(tasks: dict[str, dict[str, Any]], step: int, file: Path) -> None:
    """Tasks are matched by their ids, since a resume may have changed the set."""
    by_task: dict[str, list[dict[str, Any]]] = {}
    for _, episode in json_lines(file, "group"):
        by_task.setdefault(str(episode["task"]), []).append(episode)
    for name, episodes in by_task.items():
        rewards = [reward for each in episodes if (reward := finite(each["reward"])) is not None]
        mean = fmean(rewards) if rewards else None
        typical = min(
            episodes, key=lambda e: (finite(e["reward"]) is None, abs((e["reward"] or 0) - (mean or 0)))
        )
        messages = typical["messages"]
        start = reply_start(messages, len(typical["turn_rewards"]))
        asked = [each for each in messages[:start] if each["role"] != "system"]
        task = tasks.setdefault(
            name,
            {
                "prompt": shortened(conversation(asked), _TEXT_LENGTH),
                "answer": answer_text(typical),
                "at": {},
            },
        )
        reply = conversation(messages[start:]) or typical.get("error") or ""
        task["at"][step] = {
            "reward": mean and round(mean, 6),
            "samples": len(episodes),
            "reply": shortened(reply, _TEXT_LENGTH),
        }
