"""The code stays easy to find one's way in."""

import ast
from pathlib import Path

import rlhf
from rlhf.algorithms.advantages import ESTIMATORS
from rlhf.algorithms.critics import CRITICS
from rlhf.planning.role_table import ROLES
from rlhf.recipe.cluster import ClusterSettings
from rlhf.recipe.presets import OFFLINE, PRESETS
from rlhf.recipe.requirements import ADVANTAGES, OFFLINE_STAGES

PACKAGE = Path(rlhf.__file__).parent
MODULES = {str(file.relative_to(PACKAGE)): ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}


def public(parent):
    kinds = ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
    return [each for each in parent.body if isinstance(each, kinds) and not each.name.startswith("_")]


def test_every_public_class_function_and_method_has_a_docstring():
    """Properties need none, and nor does a method that implements or overrides a documented one."""
    definitions = [(file, each) for file, module in MODULES.items() for each in public(module)]
    classes = [(file, each) for file, each in definitions if isinstance(each, ast.ClassDef)]
    bases = {ast.unparse(base) for _, each in classes for base in each.bases}
    interfaces = [
        e for _, e in classes if e.name in bases or "Protocol" in "".join(map(ast.unparse, e.bases))
    ]
    inherited = {method.name for each in interfaces for method in public(each) if ast.get_docstring(method)}
    definitions += [
        (file, method)
        for file, each in classes
        for method in public(each)
        if method.name not in inherited and "property" not in "".join(map(ast.unparse, method.decorator_list))
    ]
    assert [f"{file}: {each.name}" for file, each in definitions if not ast.get_docstring(each)] == []


def test_the_controller_and_the_plan_name_no_method():
    methods = {*PRESETS, *ADVANTAGES}
    named = [
        f"{file}: {node.value}"
        for file, module in MODULES.items()
        for node in ast.walk(module)
        if file.startswith(("training/", "planning/", "cluster/", "learning/"))
        and isinstance(node, ast.Constant)
        and node.value in methods
    ]
    assert named == []


def test_every_estimator_and_offline_stage_declares_what_it_needs():
    assert ESTIMATORS.keys() == ADVANTAGES.keys()
    assert {name for name, needs in ADVANTAGES.items() if needs.critic == "custom"} <= CRITICS.keys()
    assert OFFLINE.keys() == OFFLINE_STAGES.keys()


def test_every_role_can_be_given_workers_of_its_own():
    assert ROLES.keys() <= ClusterSettings.model_fields.keys()
