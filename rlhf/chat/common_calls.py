"""Finds tool calls in the formats that many models write, whatever their template says.

    Hermes, Qwen   <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
    Qwen3-Coder    <tool_call><function=f><parameter=a>1</parameter></function></tool_call>
    Llama 3        <|python_tag|>{"name": "f", "parameters": {"a": 1}}
    Mistral        [TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]   or   [TOOL_CALLS]f[ARGS]{"a": 1}
    pythonic       [f(a=1)]

A call without a marker counts only if it is the whole answer. A model in training writes anything at all,
so the reply is cut into blocks in one pass, and no reader sees more than its own block.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

Call = tuple[str, dict[str, Any]]
Found = list[Call | str]  # a string is the feedback on a call that is not made
Parameters = dict[str, dict[str, Any]]  # the schemas of each tool's parameters
Finder = Callable[[str, Parameters], list[tuple[int, int, Found]]]  # the spans of a text that hold calls

_THOUGHTS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
_CLOSERS = {
    "<tool_call>": "</tool_call>",
    "<function=": "</function>",
    "<|python_start|>": "<|python_end|>",
    "<|tool_call_start|>": "<|tool_call_end|>",
    "<|python_tag|>": "<|eom_id|>",
    "[TOOL_CALLS]": "</s>",
}
_OPENER = re.compile("|".join(map(re.escape, [*_THOUGHTS, *_CLOSERS])))
_NAMED = re.compile(r"([\w.-]++)(?:\[CALL_ID\]\w*+)?(?:\[ARGS\]|(?=\{))\s*+")
_PYTHONIC = re.compile(r"\[\s*+([\w.-]++)\(")
_JSON_NAME = re.compile(r'\[?\s*+\{\s*+(?:"type":\s*+"function",\s*+)?"name":\s*+"([^"]*+)"')
_NEXT_OBJECT = re.compile(r"[\s;,]*+(?=\{)")
UNREADABLE = (ValueError, TypeError, SyntaxError, OverflowError, RecursionError, MemoryError)
JSON = json.JSONDecoder(strict=False)  # models put real line breaks into strings of code
_MAX_DEPTH = 32  # arguments are later copied and rendered by recursive code


def take_calls(text: str, tools: list[dict[str, Any]], find: Finder) -> tuple[str, list[Call], list[str]]:
    """The text without its well-formed calls, those calls, and a sentence on each of the others."""
    functions = [tool.get("function", tool) for tool in tools]
    known = {each["name"]: (each.get("parameters") or {}).get("properties") or {} for each in functions}
    kept: list[str] = []
    calls: list[Call] = []
    problems: list[str] = []
    position = 0
    for start, end, found in find(text, known) if known else ():
        checked = [each if isinstance(each, str) else _checked(each, known) for each in found]
        if made := [each for each in checked if not isinstance(each, str)]:
            kept.append(text[position:start])
            position = end
        calls += made
        problems += [each for each in checked if isinstance(each, str)]
    return "".join(kept) + text[position:], calls, problems


def find_common_calls(text: str, known: Parameters) -> list[tuple[int, int, Found]]:
    """The spans of the text that hold calls, each with its calls. Reasoning holds none."""
    spans = []
    position = 0
    answered = False  # whether anything but reasoning has been passed
    while match := _OPENER.search(text, position):
        opener = match.group()
        answered = answered or bool(text[position : match.start()].strip()) or opener not in _THOUGHTS
        if opener in _THOUGHTS:
            closing = text.find(_THOUGHTS[opener], match.end())
            position = len(text) if closing < 0 else closing + len(_THOUGHTS[opener])
            continue
        closer = _CLOSERS[opener]
        end = re.compile(f"{re.escape(closer)}|(?={re.escape(opener)})|\\Z").search(text, match.end())
        assert end is not None
        position = end.end()
        body = text[match.start() : position] if opener == "<function=" else text[match.end() : end.start()]
        found, rest = _read_marked(body.strip(), known)
        # Where no closer follows, text after a call is the rest of the reply.
        keeps_rest = rest and not end.group()
        spans.append(
            (match.start(), match.end() + len(body.rstrip()) - len(rest) if keeps_rest else position, found)
        )
    return spans if answered else [(position, len(text), _read_unmarked(text[position:].strip(), known))]


def _read_marked(body: str, known: Parameters) -> tuple[Found, str]:
    if body.startswith("<function="):
        return [_read_xml(each, known) for each in body.split("<function=")[1:]], ""
    if _PYTHONIC.match(body):
        return _read_pythonic(body), ""
    try:
        if named := _NAMED.match(body):
            arguments, end = JSON.raw_decode(body, named.end())
            return [(named[1], arguments)], body[end:]
        values, rest = _json_values(body)
    except UNREADABLE as error:
        return [not_json(error)], ""
    if rest.lstrip().startswith(("}", "]")):
        return ["The tool call is not valid JSON: it closes more brackets than it opens."], ""
    return [_call_of(value) for value in values] or ["The list of tool calls is empty."], rest


def _read_unmarked(body: str, known: Parameters) -> Found:
    """Here a final answer may look like a call, so it takes a known name or a call's exact shape."""
    if opening := _PYTHONIC.match(body):
        found = _read_pythonic(body)
        return found if opening[1] in known or not any(isinstance(each, str) for each in found) else []
    meant = (opening := _JSON_NAME.match(body)) is not None and opening[1] in known
    try:
        values, rest = _json_values(body)
    except UNREADABLE as error:
        return [not_json(error)] if meant else []
    if rest:
        return ["The tool call is followed by other text, but must be the whole reply."] if meant else []
    shapes = ({"name", "parameters"}, {"name", "arguments"})
    if all(isinstance(value, dict) and value.keys() - {"type", "id"} in shapes for value in values):
        return [_call_of(value) for value in values]
    return []


def _json_values(body: str) -> tuple[list[Any], str]:
    """The items of a list, or objects in a row, and the text after them."""
    value, end = JSON.raw_decode(body)
    values = value if isinstance(value, list) else [value]
    while gap := _NEXT_OBJECT.match(body, end):
        value, end = JSON.raw_decode(body, gap.end())
        values.append(value)
    return values, body[end:]


def not_json(error: BaseException) -> str:
    """The feedback on a call whose JSON gave that error."""
    if not isinstance(error, json.JSONDecodeError):
        return "The tool call is too large to be read."
    return f"The tool call is not valid JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}."


def _call_of(value: Any) -> Call | str:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return 'A tool call must be a JSON object with "name" and "arguments".'
    arguments: Any = value.get("arguments", value.get("parameters"))
    if arguments is None and value.keys() - {"name", "type", "id", "arguments", "parameters"}:
        return 'The arguments of a tool call belong in an object under "arguments".'
    if isinstance(arguments, str):
        with suppress(*UNREADABLE):
            arguments = JSON.decode(arguments)
    return value["name"], {} if arguments is None else arguments


def _read_xml(block: str, known: Parameters) -> Call | str:
    """`block` is what follows `<function=`."""
    name, _, body = block.partition(">")
    body, closed, _ = body.partition("</function>")
    if not closed:
        return "The tool call does not end with </function>."
    before, *parameters = body.split("<parameter=")
    if before.strip():  # Llama 3.1 puts JSON between the same tags
        return _call_of({"name": name.strip(), "arguments": body})
    arguments = {}
    for parameter in parameters:
        key, _, value = parameter.partition(">")
        value, closed, _ = value.rpartition("</parameter>")
        if not closed:
            return "A parameter of the tool call does not end with </parameter>."
        schema = known.get(name.strip(), {}).get(key.strip())
        arguments[key.strip()] = typed(value.removeprefix("\n").removesuffix("\n"), schema)
    return name.strip(), arguments


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    stated = schema.get("type")
    types = list(stated) if isinstance(stated, list) else [stated]
    for key in ("anyOf", "oneOf"):
        if isinstance(schema.get(key), list):
            types += [each for option in schema[key] for each in _types(option)]
    return types


def typed(value: str, schema: Any) -> Any:
    """The value that a text stands for. One that does not fit its type stays text, for the tool to refuse."""
    if "string" in (types := _types(schema)):
        return None if "null" in types and value in ("null", "None") else value
    with suppress(*UNREADABLE):
        return JSON.decode(value)
    with suppress(*UNREADABLE):  # the template itself writes True and None
        return python_value(value.strip())
    return value


def python_value(source: str) -> Any:
    """The value of a Python literal."""
    return ast.literal_eval(_expression(source))


def _read_pythonic(body: str) -> Found:
    with suppress(*UNREADABLE):
        if isinstance(tree := _expression(body), ast.List):
            return [_python_call(node) for node in tree.elts]
    return ["The tool calls are not a valid list of the form [tool(name=value)]."]


def _python_call(node: ast.expr) -> Call | str:
    if isinstance(node, ast.Call) and not node.args and all(each.arg for each in node.keywords):
        with suppress(*UNREADABLE):
            arguments = {str(each.arg): ast.literal_eval(each.value) for each in node.keywords}
            return ast.unparse(node.func), arguments
    return "A tool call must have the form tool(name=value), with every value named and a literal."


def _expression(source: str) -> ast.expr:
    with warnings.catch_warnings(action="ignore"):  # such as an unknown escape in a string
        return ast.parse(source, mode="eval").body


def _checked(call: Call, known: Parameters) -> Call | str:
    name, arguments = call
    if name not in known:
        return f"There is no tool named {name[:60]!r}; the tools are {', '.join(known)}."
    if not isinstance(arguments, dict):
        return f"The arguments of {name} must be a JSON object."
    with suppress(*UNREADABLE):
        # Encoding refuses half a surrogate pair, on which a tokenizer would fail.
        plain = json.loads(json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode())
        if _is_shallow(plain, _MAX_DEPTH):
            return name, plain
    return f"The arguments of {name} must be plain JSON values, at most {_MAX_DEPTH} levels deep."


def _is_shallow(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_shallow(item, levels - 1) for item in items)
