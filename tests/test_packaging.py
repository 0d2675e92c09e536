import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def test_every_package_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines
    ]
    declared = {canonicalize_name(Requirement(line).name) for line in project["dependencies"] + extras}
    nodes = [
        node for file in (ROOT / "rlhf").rglob("*.py") for node in ast.walk(ast.parse(file.read_bytes()))
    ]
    modules = [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    imported = {each.partition(".")[0] for each in modules} - sys.stdlib_module_names - {"rlhf"}
    owners = packages_distributions()
    assert "torch" in imported
    assert [
        each for each in imported if declared.isdisjoint(map(canonicalize_name, owners.get(each, [each])))
    ] == []
