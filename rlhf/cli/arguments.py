"""The commands and their flags."""

import argparse
from pathlib import Path
from typing import Any

import rlhf
from rlhf.cli import actions


def make_parser() -> argparse.ArgumentParser:
    """Builds the parser of all commands. Each sets `run` to its action."""
    parser = argparse.ArgumentParser(prog="rlhf", description="Post-train language models with RL.")
    parser.add_argument("--version", action="version", version=f"rlhf {rlhf.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    init = commands.add_parser("init", help="write a starter recipe with its data and reward")
    init.add_argument("folder", type=Path, nargs="?", default=Path(), help="default: the current folder")
    init.set_defaults(run=actions.run_init)

    check = commands.add_parser("check", help="validate a recipe, read its data and print the plan")
    check.add_argument("--probe", action="store_true", help="also load the model and run one tiny step")
    check.set_defaults(run=actions.run_check)
    train = commands.add_parser("train", help="run a recipe, or resume it")
    train.add_argument("--profile", action="store_true", help="write a trace of one step for each role")
    train.set_defaults(run=actions.run_train)
    evaluate = _add_eval(commands)
    sample = _add_sample(commands)
    for command in (check, train, evaluate, sample):
        command.add_argument("--local", action="store_true", help="run every role in this process, no Ray")
    play = commands.add_parser("play", help="take the policy's place for one episode, to debug an agent")
    play.add_argument("--task", type=int, default=1, metavar="N", help="the row of the training data")
    play.add_argument("--source", metavar="NAME", help="the part of data.mix")
    play.set_defaults(run=actions.run_play)
    submit = _add_job_commands(commands)
    for command in (check, train, evaluate, sample, play, submit):
        or_run = ", or a run's folder" if command is evaluate else ""
        command.add_argument("recipe", help=f"a YAML file{or_run}")
        command.add_argument(
            "overrides", nargs="*", default=[], metavar="key=value", help="as in train.steps=5"
        )

    data = commands.add_parser("data", help="print a file's rows as the trainer will see them")
    data.add_argument(
        "file", help="JSON Lines, JSON, parquet, CSV, TSV or xlsx; a glob, saved data set or hub name"
    )
    data.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="as in split=test or prompt_key=title"
    )
    data.set_defaults(run=actions.run_data)

    _add_export(commands)
    _add_chat(commands)

    report = commands.add_parser("report", help="write one HTML page with runs' curves and episodes")
    report.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder")
    report.add_argument("-o", "--output", type=Path, default=Path("report.html"), help="default: report.html")
    report.set_defaults(run=actions.run_report)
    workspace = commands.add_parser("workspace", help="create a ready-made W&B workspace")
    workspace.add_argument("project")
    workspace.add_argument("--entity", help="default: your own")
    workspace.set_defaults(run=actions.run_workspace)
    schema = commands.add_parser("schema", help="print the JSON Schema of recipes")
    schema.set_defaults(run=actions.run_schema)
    return parser


def _add_eval(commands: Any) -> argparse.ArgumentParser:
    evaluate = commands.add_parser("eval", help="measure a model on a recipe's evaluation sets")
    evaluate.add_argument("--model", help="a hub name, a model's or a run's folder, or a checkpoint")
    evaluate.add_argument(
        "--success",
        type=float,
        default=1.0,
        metavar="REWARD",
        help="the lowest reward that passes; default: 1",
    )
    evaluate.add_argument("--json", action="store_true", help="print the results as one JSON object")
    evaluate.add_argument("-o", "--output", type=Path, metavar="FOLDER", help="save the episodes there")
    evaluate.set_defaults(run=actions.run_eval)
    return evaluate


def _add_sample(commands: Any) -> argparse.ArgumentParser:
    sample = commands.add_parser("sample", help="save the starting model's scored episodes, for offline RL")
    sample.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a new .jsonl file")
    sample.add_argument("--greedy", action="store_true", help="one likeliest reply to each task")
    sample.add_argument("--limit", type=int, metavar="N", help="only the first so many tasks")
    sample.set_defaults(run=actions.run_sample)
    return sample


def _add_export(commands: Any) -> None:
    export = commands.add_parser("export", help="write a trained adapter, or merge it into its base")
    export.add_argument("source", type=Path, help="a run's folder, its final/, or one of its checkpoints")
    export.add_argument("destination", type=Path, help="a new folder")
    export.add_argument("--best", action="store_true", help="the run's best checkpoint, not its newest")
    export.add_argument("--merge", action="store_true", help="write a whole model that needs no peft")
    export.add_argument(
        "--dtype", choices=("float32", "bfloat16"), default="float32", help="the precision of a whole model"
    )
    export.add_argument(
        "--average", type=float, metavar="SHARE", help="merge, and mix in this share of the starting weights"
    )
    export.add_argument("--adaptive", action="store_true", help="learn --average's spread over the layers")
    export.add_argument("--trust-remote-code", action="store_true", help="run the base model's own code")
    export.set_defaults(run=actions.run_export)


def _add_chat(commands: Any) -> None:
    chat = commands.add_parser("chat", help="talk to a model in the terminal")
    chat.add_argument("model", help="a hub name, a model's or a run's folder, or a checkpoint")
    chat.add_argument("--system", metavar="TEXT", help="default: the data.system_prompt of its training")
    chat.add_argument("--temperature", type=float, default=0.7, help="0 is greedy; default: 0.7")
    chat.add_argument("--max-new-tokens", type=int, default=512, metavar="N", help="default: 512")
    chat.add_argument("--trust-remote-code", action="store_true", help="run the base model's own code")
    chat.set_defaults(run=actions.run_chat)


def _add_job_commands(commands: Any) -> argparse.ArgumentParser:
    submit = commands.add_parser("submit", help="run a recipe as a job on a Ray cluster")
    submit.add_argument("--detach", action="store_true", help="print the job's id, and leave it running")
    submit.add_argument(
        "--no-check", action="store_true", help="skip the plan, for a model or data that only the cluster has"
    )
    submit.add_argument(
        "--resubmit",
        type=int,
        default=0,
        metavar="N",
        help="submit it again up to N times if its controller dies",
    )
    repeated: dict[str, Any] = {"action": "append", "default": []}
    submit.add_argument("--env", **repeated, metavar="NAME", help="forward this variable, encrypted")
    submit.add_argument("--pip", **repeated, metavar="REQUIREMENT", help="install this, or a FILE.txt")
    submit.add_argument("--include", **repeated, type=Path, metavar="PATH", help="also send this path")
    submit.set_defaults(run=actions.run_submit)
    status = commands.add_parser("status", help="say how a job is doing, and exit as it did")
    status.add_argument("--follow", action="store_true", help="print its log until it ends")
    status.set_defaults(run=actions.run_status)
    stop = commands.add_parser("stop", help="have a job save a checkpoint and end")
    stop.set_defaults(run=actions.run_stop)
    for command in (status, stop):
        command.add_argument("job", help="the id that submit printed")
    for command in (submit, status, stop):
        command.add_argument("--address", required=True, metavar="URL", help="as in http://HEAD:8265")
    return submit
