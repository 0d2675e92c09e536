"""Packs what a job needs into one folder: the recipe, its code and small data, and this very rlhf."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from rlhf.errors import InputError
from rlhf.recipe.paths import CODE_KEYS, DATA_KEYS, file_of, matching_files, strings_at
from rlhf.recipe.schema import Recipe
from rlhf.recipe.yaml_text import dump_yaml
from rlhf.user_code import package_root

RECIPE_FILE = "recipe.yaml"
MAX_BYTES = 90 * 2**20  # under the smallest limit that Ray has had on a job's folder


def pack(recipe: Recipe, extra: list[Path], folder: Path) -> list[str]:
    """Returns the files that were left behind, which the cluster must have at the same path."""
    values = recipe.saved_form()
    named = [
        (parent, key, file_of(parent[key]), pattern in CODE_KEYS)
        for pattern in (*CODE_KEYS, *DATA_KEYS)
        for parent, key in strings_at(values, pattern.split("."))
        if parent[key].startswith("/")
    ]
    code = {file for *_, path, is_code in named if is_code for file in _files_in(package_root(path), ".py")}
    for path in extra:
        if not path.exists():
            raise InputError(f"--include {path}: there is no such file or folder.")
        code.update(_files_in(path.absolute(), "") if path.is_dir() else [path.absolute()])
    shipped = {Path(os.path.normpath(file)) for file in code}
    if (room := MAX_BYTES - sum(file.stat().st_size for file in shipped)) < 0:
        raise InputError(
            f"The code in the folders that the recipe names, with --include, is over "
            f"{MAX_BYTES // 2**20} MiB. Give it a folder of its own, and put large files on the cluster."
        )
    sent = set()
    for *_, path, _ in named:
        files = set(_files_in(path, "") if path.is_dir() else matching_files(path))
        # All of a data set or none of it, since a part would train without an error.
        if files and (size := sum(file.stat().st_size for file in files - shipped)) <= room:
            shipped |= files
            sent.add(path)
            room -= size

    # Files keep their places relative to each other, so code finds what lies beside it.
    root = Path(os.path.commonpath([path.parent for path in shipped | sent] or [Path("/")]))
    for file in shipped:
        copy = folder / "files" / file.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    for parent, key, path, _ in named:
        if path in sent:
            parent[key] = str("files" / Path(parent[key]).relative_to(root))
    (folder / RECIPE_FILE).write_text(dump_yaml(values))
    shutil.copytree(Path(__file__).parents[2], folder / "rlhf", ignore=shutil.ignore_patterns("__pycache__"))
    return sorted({str(path) for *_, path, _ in named if path not in sent})


def _files_in(top: Path, suffix: str) -> Iterator[Path]:
    """Hidden files, where secrets live, and virtual environments stay behind."""
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith((".", "__pycache__")) and not Path(folder, name, "pyvenv.cfg").exists()
        ]
        files = (Path(folder, name) for name in names if name.endswith(suffix) and not name.startswith("."))
        yield from filter(Path.is_file, files)
