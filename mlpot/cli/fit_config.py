"""Reading the options and configs of `mlpot fit`, so that nothing that a user wrote is dropped or misread."""

import json
import os
import traceback
import warnings
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import jsonargparse
import yaml
from jsonargparse import ArgumentParser, Namespace

from mlpot.errors import InputError, MLPotError

PARSER_MODE = "mlpot"
# These take several words, and may be given again.
_WORD_LISTS = (
    *(f"--data.{name}" for name in ("train", "replay", "validation", "test")),
    "--model.freeze",
    "--model.region_tags",
)
# These may be given again, which jsonargparse spells with a plus.
_OBJECT_LISTS = ("--model.terms", "--trainer.callbacks", "--trainer.plugins")
# A second of these could be meant as an addition or as a correction.
_WHOLE_LISTS = ("--data.elements", "--model.region", "--trainer.logger")
_YAML = "tag:yaml.org,2002:"


class _RepeatedKey(MLPotError):
    """No ValueError, which the parser would take for a reason to try the text as another type."""


def parse(parser: ArgumentParser, arguments: list[str]) -> Namespace:
    """For a parser of `PARSER_MODE`."""
    try:
        config = parser.parse_args(_with_lists(arguments))
    except _RepeatedKey as error:
        raise InputError(f"{_file_being_read(error)}, {error}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{_file_being_read(error)} is not {error.encoding.upper()} text (byte "
            f"{error.object[error.start]:#04x} in line {line}): save it as UTF-8"
        ) from error
    return _with_home(config)


def config_files(value: Any) -> Iterator[Path]:
    """Those that a parsed config was read from, whether whole or a section at a time."""
    if isinstance(value, jsonargparse.typing.Path):
        yield Path(value.absolute)
    elif isinstance(value, Namespace | dict | list):
        for item in value if isinstance(value, list) else value.values():
            yield from config_files(item)


def _file_being_read(error: Exception) -> str:
    """The parser opens files at any depth, and tells neither its loader nor the error which one it is in."""
    values = (
        value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values()
    )
    files = [value.relative for value in values if isinstance(value, jsonargparse.typing.Path)]
    return str(files[-1]) if files else "an option's value"


def _with_lists(arguments: list[str]) -> list[str]:
    """With all values of an option that takes several in the form that the parser wants."""
    joined, rest = [], arguments
    given: dict[str, list[Any]] = {}
    while rest:
        word, *rest = rest
        option, equals, attached = word.partition("=")
        name = option.removesuffix("+")
        if name in _WORD_LISTS and (name == option or name in given):
            option = name
            words = [attached] if equals else list(takewhile(lambda each: not each.startswith("-"), rest))
            rest = rest if equals else rest[len(words) :]
            is_as_typed = option not in given and len(words) == 1 and option != "--model.freeze"
            items = [*given.get(option, ()), *(item for each in words for item in _items(each))]
            given[option] = [] if words == ["null"] else list(dict.fromkeys(items))
            as_list = [json.dumps(given[option], ensure_ascii=False)]
            joined += [option, *(words if is_as_typed or not (words and given[option]) else as_list)]
            continue
        value = attached if equals else "".join(rest[:1])
        if option in given and option in _WHOLE_LISTS:
            warnings.warn(f"{option} is given more than once, and only the last counts", stacklevel=1)
        elif option in given and value not in ("null", "[]"):
            word = f"{option}+{equals}{attached}"
        if name in (*_OBJECT_LISTS, *_WHOLE_LISTS):
            given[name] = []
        joined.append(word)
    return joined


def _items(word: str) -> list[str]:
    """A word is one item, unless it is a list in brackets. A pattern such as [ab]*.xyz is not."""
    try:
        items = yaml.load(word, yaml.BaseLoader) if word.startswith("[") else None
    except yaml.YAMLError:
        items = None
    return list(map(str, items)) if isinstance(items, list) else [word]


def _with_home(value: Any) -> Any:
    """A shell expands ~ in a command, but nothing does in a config."""
    if isinstance(value, Namespace):
        return Namespace(**_with_home(vars(value)))
    if isinstance(value, dict):
        return {key: _with_home(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_home(item) for item in value]
    return type(value)(os.path.expanduser(value)) if type(value) is str or isinstance(value, Path) else value


def _load(text: str) -> Any:
    """As jsonargparse does, but that no key may come twice, and 1:00:00:00 is no number in base 60."""
    root = yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    times = [
        node
        for node in _checked_nodes(root, (), {}, set())
        if node.tag in (f"{_YAML}int", f"{_YAML}float") and ":" in node.value
    ]
    for node in times:
        node.tag = f"{_YAML}str"
    return jsonargparse.get_loader("yaml")(yaml.serialize(root) if times else text)


def _checked_nodes(
    node: yaml.Node | None, path: tuple[Any, ...], lines: dict[tuple[Any, ...], int], seen: set[int]
) -> Iterator[yaml.Node]:
    """All in `node`, each once however many aliases it has. `lines` gets the line of each key's path."""
    if node is None or id(node) in seen:
        return
    seen.add(id(node))
    yield node
    for index, item in enumerate(node.value if isinstance(node, yaml.CollectionNode) else ()):
        inner = (*path, index)
        if isinstance(node, yaml.MappingNode):
            key, item = item
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_YAML}merge":
                # The parser takes `model.cutoff` for `cutoff` within `model`.
                parts = key.value.split(".")
                inner = (*path, *(parts if all(map(str.isidentifier, parts)) else [key.value]))
                line = key.start_mark.line + 1
                if inner in lines:
                    raise _RepeatedKey(
                        f"line {line}: `{key.value}` was already given in line {lines[inner]}, and one of "
                        "the two would be dropped: join them"
                    )
                for end in range(len(path), len(inner)):
                    lines.setdefault(inner[: end + 1], line)
        yield from _checked_nodes(item, inner, lines, seen)


jsonargparse.set_loader(PARSER_MODE, _load, (yaml.YAMLError,))
