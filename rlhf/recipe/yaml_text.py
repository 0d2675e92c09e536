"""YAML as people mean it: `1e-6` is a number, `010` is ten, and a repeated key is an error."""

import re
from collections.abc import Hashable
from typing import Any

import yaml

from rlhf.errors import InputError

_FLOAT_TAG, _INT_TAG = "tag:yaml.org,2002:float", "tag:yaml.org,2002:int"
_EXPONENT = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key '{key.value}' appears twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


class _Dumper(yaml.SafeDumper):
    """Shares the loader's idea of a number, so that the text "1e5" is written in quotes."""


_Loader.add_constructor(_INT_TAG, _Loader.construct_decimal)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(_FLOAT_TAG, _EXPONENT, list("-+.0123456789"))
    _side.add_implicit_resolver(_INT_TAG, re.compile(r"^\d+$"), list("0"))


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{origin}{line}: {error.problem}.{advice}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{origin} is not plain text ({error.reason}). Save it as UTF-8.") from None


def dump_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
