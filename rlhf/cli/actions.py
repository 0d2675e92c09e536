"""What each command calls. It imports only then, so that `rlhf --help` is instant."""

import argparse
import json
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from rlhf.tracking.text import printable


def run_init(arguments: argparse.Namespace) -> None:
    """`rlhf init` writes a starter recipe."""
    import shlex

    from rlhf.recipe.starter import write_starter

    recipe = shlex.quote(str(write_starter(arguments.folder)))
    print(printable(f"Wrote {recipe} with its data and reward. Next: rlhf train {recipe}"))


def run_check(arguments: argparse.Namespace) -> None:
    """`rlhf check` plans a run without training, and with `--probe` tries one tiny step."""
    from rlhf.recipe.loading import load_recipe

    recipe = load_recipe(arguments.recipe, arguments.overrides)
    from rlhf.training.launch import check

    check(recipe)
    if arguments.probe:
        from rlhf.commands.probe import probe

        probe(recipe, arguments.local)


def run_eval(arguments: argparse.Namespace) -> None:
    """`rlhf eval` runs the recipe's evaluation sets on a model."""
    from rlhf.commands.evaluate import evaluate
    from rlhf.tracking.console import Display

    with redirect_stdout(sys.stderr) if arguments.json else nullcontext():
        results = evaluate(
            arguments.recipe,
            arguments.overrides,
            model=arguments.model,
            success=arguments.success,
            local=arguments.local,
            display=Display(),
            output=arguments.output,
        )
    if arguments.json:
        print(json.dumps(results))


def run_train(arguments: argparse.Namespace) -> None:
    """`rlhf train` runs a recipe."""
    from rlhf import train
    from rlhf.cluster.jobs.secrets import unseal

    unseal()
    profiling = ["tracking.profile=true"] if arguments.profile else []
    train(arguments.recipe, arguments.overrides + profiling, local=arguments.local)


def run_sample(arguments: argparse.Namespace) -> None:
    """`rlhf sample` saves scored episodes of the starting model."""
    from rlhf.recipe.loading import load_recipe

    recipe = load_recipe(arguments.recipe, arguments.overrides)
    from rlhf.commands.sample import sample

    sample(recipe, arguments.output, arguments.greedy, arguments.limit, arguments.local)


def run_play(arguments: argparse.Namespace) -> None:
    """`rlhf play` lets a person play one episode."""
    from rlhf.recipe.loading import load_recipe

    recipe = load_recipe(arguments.recipe, arguments.overrides)
    from rlhf.commands.play import play

    play(recipe, arguments.task, arguments.source)


def run_submit(arguments: argparse.Namespace) -> int:
    """`rlhf submit` sends a recipe to a Ray cluster."""
    from rlhf.commands.submit import Extras, submit

    return submit(
        arguments.recipe,
        arguments.overrides,
        arguments.address,
        Extras(arguments.env, arguments.include, arguments.pip),
        check=not arguments.no_check,
        detach=arguments.detach,
        resubmit=arguments.resubmit,
    )


def run_status(arguments: argparse.Namespace) -> int:
    """`rlhf status` shows or follows a submitted job."""
    from rlhf.commands.submit import status

    return status(arguments.job, arguments.address, arguments.follow)


def run_stop(arguments: argparse.Namespace) -> int:
    """`rlhf stop` stops a submitted job."""
    from rlhf.commands.submit import stop

    return stop(arguments.job, arguments.address)


def run_export(arguments: argparse.Namespace) -> None:
    """`rlhf export` writes a trained model for use elsewhere."""
    from rlhf.checkpoint.saved_models import best_checkpoint
    from rlhf.commands.export import export

    source = arguments.source
    if arguments.best:
        source, measures = best_checkpoint(source)
        print(printable(f"The best checkpoint by {' and '.join(measures)} is {source.name}."))
    saved = export(
        source,
        arguments.destination,
        merge=arguments.merge,
        dtype=arguments.dtype,
        trust_remote_code=arguments.trust_remote_code,
        average=arguments.average,
        adaptive=arguments.adaptive,
    )
    print(printable(f"Wrote {arguments.destination} from {saved}"))


def run_chat(arguments: argparse.Namespace) -> None:
    """`rlhf chat` lets a person talk to a model."""
    from rlhf.commands.chat import chat

    chat(
        arguments.model,
        arguments.system,
        arguments.temperature,
        arguments.max_new_tokens,
        arguments.trust_remote_code,
    )


def run_data(arguments: argparse.Namespace) -> None:
    """`rlhf data` prints a file's rows as the trainer reads them."""
    from rlhf.data.preview import preview
    from rlhf.recipe.loading import load_read_settings

    rows, notes = preview(Path(arguments.file), load_read_settings(arguments.overrides))
    print(printable("\n".join(notes)), file=sys.stderr)
    for row in rows:
        print(json.dumps(row, default=str))


def run_report(arguments: argparse.Namespace) -> None:
    """`rlhf report` writes an HTML page about runs."""
    from rlhf.tracking.report import write_report

    write_report(arguments.runs, arguments.output)
    print(printable(f"Wrote {arguments.output}"))


def run_workspace(arguments: argparse.Namespace) -> None:
    """`rlhf workspace` creates the W&B workspace."""
    from rlhf.tracking.wandb_workspace import create_workspace

    print(printable(create_workspace(arguments.project, arguments.entity)))


def run_schema(_: argparse.Namespace) -> None:
    """`rlhf schema` prints the JSON Schema of recipes."""
    from rlhf.recipe.json_schema import json_schema_text

    print(json_schema_text(), end="")
