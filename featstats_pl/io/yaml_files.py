"""YAML with bounded nesting and aliases, no repeated keys, and numbers read as people mean them."""

import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import yaml

from featstats_pl.base import limits
from featstats_pl.base.errors import FeatstatsError
from featstats_pl.io.text import check_characters, open_text

_NUMBERS = {
    # YAML 1.1 would read 010 as 8, 1:30 as 90, and 1e-5 as text.
    "int": r"[-+]?(0|[1-9][0-9_]*)$",
    "float": r"([-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.(inf|Inf|INF))|\.(nan|NaN|NAN))$",
}
_HINTS = {r"^ *\t": " Indent with spaces, not tabs.", r"^[^\"'#\n]*[^\s\"'#\[{$]\{": " Quote a path that has braces."}


def _problem(problem: str, where: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)


class _YamlLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value if not hasattr(node, "checked") else ():
            if isinstance(key, yaml.ScalarNode) and not key.tag.endswith(":merge"):
                if key.value in seen:
                    raise _problem(f"'{key.value}' is given twice", key)
                seen.add(key.value)
        mapping: dict[Hashable, Any] = super().construct_mapping(node, deep)
        return mapping

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Merging rewrites the node, after which its keys may rightly repeat.
        node.checked = True  # type: ignore[attr-defined]
        super().flatten_mapping(node)


_YamlLoader.yaml_implicit_resolvers = {
    first: [
        (tag, pattern) for tag, pattern in resolvers if not tag.endswith((":int", ":float", ":timestamp", ":value"))
    ]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind, _pattern in _NUMBERS.items():
    _YamlLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(_pattern), list("-+.0123456789"))


def _check_size(text: str) -> None:
    """Walk the events, which takes no recursion and expands nothing, before anything is built."""
    sizes: dict[str | None, int] = {}
    open_nodes: list[tuple[str | None, int]] = []
    nodes = aliased = 0
    for event in yaml.parse(text, _YamlLoader):
        problem = None
        if isinstance(event, yaml.ScalarEvent):
            nodes += 1
            sizes[event.anchor] = 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, nodes))
            nodes += 1
            if len(open_nodes) > limits.YAML_DEPTH:
                problem = f"nested more than {limits.YAML_DEPTH} levels deep"
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor] = nodes - before
        elif isinstance(event, yaml.AliasEvent):
            nodes += sizes.get(event.anchor, 0)
            aliased += sizes.get(event.anchor, 0)
            if event.anchor not in sizes:
                problem = f"the alias *{event.anchor} names no finished anchor (quote a value that starts with *)"
            elif aliased > limits.YAML_ALIAS_NODES:
                problem = f"aliases expand to over {limits.YAML_ALIAS_NODES:,} values"
        if problem:
            raise _problem(problem, event)


@contextmanager
def _named_errors(text: str, name: str) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = next((hint for pattern, hint in _HINTS.items() if re.search(pattern, text, re.MULTILINE)), "")
        raise FeatstatsError(f"{name}:{line}: not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:
        raise FeatstatsError(f"{name}: not valid YAML: {' '.join(str(error).split())}.") from None


def _read(path: str) -> str:
    with open_text(path) as file:
        text = file.read()
    check_characters(text, path, 1)
    return text.rstrip("\x1a")


def parse_yaml(text: str, name: str) -> Any:
    with _named_errors(text, name):
        _check_size(text)
        documents = [document for document in yaml.load_all(text, _YamlLoader) if document is not None]
    if len(documents) > 1:
        raise FeatstatsError(f"{name}: holds {len(documents)} YAML documents. Keep one.")
    return documents[0] if documents else None


def load_yaml(path: str) -> Any:
    return parse_yaml(_read(path), path)


def flat_records(path: str) -> Iterator[tuple[int, dict[str, str]]]:
    """(line, record) for a list of mappings of plain values, many times faster than building the document."""
    text, depth, line = _read(path), 0, 0
    words: list[str] = []
    with _named_errors(text, path):
        for event in yaml.parse(text, _YamlLoader):
            if isinstance(event, yaml.ScalarEvent) and depth == 2:
                words.append(event.value)
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
                if depth:
                    yield line, dict(zip(words[::2], words[1::2], strict=True))
            elif isinstance(event, yaml.NodeEvent):
                if depth > 1 or not isinstance(event, (yaml.SequenceStartEvent, yaml.MappingStartEvent)[depth]):
                    raise _problem("expected a list of entries with plain values", event)
                depth, words, line = depth + 1, [], event.start_mark.line + 1 if event.start_mark else 0
