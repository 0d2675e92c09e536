"""Writes out the quickstart recipe with its data, reward and JSON Schema, as a start for one's own."""

import shutil
from pathlib import Path

from rlhf.errors import InputError
from rlhf.recipe.json_schema import SCHEMA_FILE, json_schema_text

_FILES = ("quickstart.yaml", "arithmetic/reward.py", "arithmetic/train.jsonl", "arithmetic/test.jsonl")


def write_starter(folder: Path) -> Path:
    """Writes the starter project, and returns its recipe's path. No existing file is replaced."""
    package = Path(__file__).parents[1]
    # A wheel carries the files inside the package; a checkout has them beside it.
    source = package / "starter" if (package / "starter").is_dir() else package.parent / "recipes"
    if taken := [name for name in (*_FILES, SCHEMA_FILE) if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} already exists. Choose another folder.")
    recipe = folder / _FILES[0]
    try:
        for name in _FILES:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, folder / name)
        (folder / SCHEMA_FILE).write_text(json_schema_text(), encoding="utf-8")
        modeline = f"# yaml-language-server: $schema=./{SCHEMA_FILE}\n"
        recipe.write_bytes(modeline.encode() + recipe.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    return recipe
