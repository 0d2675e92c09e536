"""YAML as people mean it: `1e-6` is a number, `010` is ten, and a repeated key is an error."""

import re
import sys
from collections.abc import Hashable
from itertools import chain
from typing import Any

import yaml

from rlhf.errors import InputError
from rlhf.text_encoding import detect_encoding, is_unicode

MAX_BYTES, MAX_DEPTH = 2**20, 50
MAX_SIZE = 10**6  # characters and values, with every alias written out
MAX_VALUES = 50_000  # as they are written, since each takes PyYAML a tenth of a millisecond
_FLOAT_TAG, _INT_TAG = "tag:yaml.org,2002:float", "tag:yaml.org,2002:int"
_PASTED_SPACE = re.compile(r"^[ -]*+([\w.]++: *+)?\xa0", re.MULTILINE)
_ADVICE = {
    "'\\t'": "Indent with spaces, not tabs.",
    "'`'": "Remove the lines of the code fence.",
    "mapping values are not allowed": "Check the indentation, and quote text that holds ': '.",
    "but got '{'": "Inside braces or brackets, put ${env:NAME} in quotes.",
    "escape": "Put text with backslashes in single quotes.",
}
EXPONENT = re.compile(r"^[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$")


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # the size and height of each finished node

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._depth += 1
        node = super().compose_node(parent, index) if self._depth <= MAX_DEPTH else None
        self._depth -= 1
        if node is not None and not is_alias:
            self._extents[node] = self._extent_of(node)
        self._values += 1
        if self._values > MAX_VALUES:
            problem = f"this has over {MAX_VALUES:,} values, the limit for a recipe; move the data to a file"
        elif node is not None and node not in self._extents:
            problem = "an alias stands inside what it names; write the value out"
        elif node is None or self._extents[node][1] > MAX_DEPTH:
            problem = f"the values are nested over {MAX_DEPTH} levels deep; flatten them"
        elif self._extents[node][0] > MAX_SIZE:
            problem = f"with its aliases written out this is over {MAX_SIZE:,} characters; use fewer"
        else:
            return node
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)

    def _extent_of(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value), 0
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        sizes, heights = zip((0, 0), *(self._extents[child] for child in children), strict=True)
        return 1 + sum(sizes), 1 + max(heights)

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
    _side.add_implicit_resolver(_FLOAT_TAG, EXPONENT, list("-+.0123456789"))
    _side.add_implicit_resolver(_INT_TAG, re.compile(r"^\d+$"), list("0"))


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """Parses YAML, with errors that name `origin` and the line."""
    if len(text) > MAX_BYTES:
        raise InputError(
            f"{origin} is over {MAX_BYTES // 2**20} MiB, the limit for a recipe. Is it the data?"
        )
    try:
        text = text if isinstance(text, str) else _decoded(text, origin)
        if pasted := _PASTED_SPACE.search(text):
            line = f"line {text.count(chr(10), 0, pasted.end()) + 1}"
            raise InputError(f"{origin} {line} has a no-break space, as web pages do. Type a plain one.")
        return _unshared(yaml.load(text, _Loader))
    except UnicodeDecodeError as error:
        line = f"line {error.object[: error.start].count(10) + 1}"
        raise InputError(f"{origin} {line} holds bytes that are not text. Save it as UTF-8.") from None
    except (ValueError, KeyError) as error:  # from a scalar's constructor
        raise InputError(f"{origin} has a value that is not of its type ({error!s:.80}). Quote it.") from None
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "".join(f" {fix}" for sign, fix in _ADVICE.items() if sign in str(error.problem))
        raise InputError(f"{origin}{line}: {error.problem}.{advice}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{origin} is not plain text ({error.reason}). Save it as UTF-8.") from None


def _decoded(data: bytes, origin: str) -> str:
    if not is_unicode(encoding := detect_encoding(data)):
        print(f"note: {origin} is not UTF-8 and was read as {encoding}. Save it as UTF-8.", file=sys.stderr)
    return data.decode(encoding)


def _unshared(value: Any) -> Any:
    """An override of one alias must leave the others as they are."""
    if isinstance(value, str):  # JSON writes an emoji as two escapes, which PyYAML leaves apart
        return value.encode("utf-16", "surrogatepass").decode("utf-16")
    if isinstance(value, dict):
        return {_unshared(key): _unshared(item) for key, item in value.items()}
    return [_unshared(item) for item in value] if isinstance(value, list) else value


def dump_yaml(values: dict[str, Any]) -> str:
    """Writes YAML that `parse_yaml` reads back unchanged."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
