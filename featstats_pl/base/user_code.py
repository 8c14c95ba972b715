"""Identifying the user's own code: its source, that of the user's modules it imports, and the files it is given."""

import ast
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

import xxhash

from featstats_pl.base.digests import digest
from featstats_pl.base.errors import ConfigError
from featstats_pl.base.imports import user_object

_INSTALLED = {"site-packages", "dist-packages"}
_NEVER_THE_USERS = {"featstats_pl", "train_hooks", "torch", "lightning", "pytorch_lightning", *sys.stdlib_module_names}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def _meaning(node: Any) -> Any:
    """The tree without comments, docstrings and layout. Unlike `ast.dump`, it is the same on every Python."""
    if isinstance(node, list):
        return [_meaning(one) for one in node if not (type(one) is ast.Expr and type(one.value) is ast.Constant)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: _meaning(value) for name, value in ast.iter_fields(node) if value is not None and value != []}
    return type(node).__name__, fields


def _file_of(module: str) -> str | None:
    """Without importing it: a module that only a function imports may not be loaded yet."""
    if module in sys.modules:
        return getattr(sys.modules[module], "__file__", None)
    folders = None
    parts = module.split(".")
    for depth, part in enumerate(parts, 1):
        parent = sys.modules.get(".".join(parts[:depth]))
        if depth < len(parts) and hasattr(parent, "__path__"):
            folders = list(parent.__path__)  # type: ignore[union-attr]
            continue
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return None
        folders = list(spec.submodule_search_locations or ())
    return spec.origin if spec else None


def _imported(statements: list[ast.stmt], package: str) -> Iterator[str]:
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield module
                yield from (f"{module}.{alias.name}" for alias in node.names)


def _bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    nodes = list(ast.walk(statement))
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return stored | {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}


def _needed_by(name: str, script: list[ast.stmt]) -> list[ast.stmt]:
    """A training script is edited all the time, mostly in what has nothing to do with its data."""
    names, count = {name, "*"}, 0
    while True:
        needed = [statement for statement in script if _bound_by(statement) & names]
        if len(needed) == count:
            return needed
        count = len(needed)
        names |= {node.id for statement in needed for node in ast.walk(statement) if isinstance(node, ast.Name)}


def _sources(code: Any) -> dict[str, list[ast.stmt]]:
    """By file. An installed library counts only if it is the one that defines the class or function."""
    home = getattr(code, "__module__", None) or ""
    found: dict[str, list[ast.stmt]] = {}
    waiting, seen = [home], {home}
    while waiting:
        module = waiting.pop()
        top = module.partition(".")[0]
        file = None if top in _NEVER_THE_USERS - {"__main__"} else _file_of(module)
        if not file or not file.endswith(".py") or not os.path.isfile(file):
            continue
        if top != home.partition(".")[0] and _INSTALLED & set(Path(file).parts):
            continue
        try:
            statements = ast.parse(Path(file).read_bytes()).body
        except SyntaxError:  # so it is not in use
            continue
        if module == home and top in ("__main__", "__mp_main__"):
            statements = _needed_by(code.__qualname__.partition(".")[0], statements)
        found[file] = statements
        package = module if file.endswith("__init__.py") else module.rpartition(".")[0]
        for other in _imported(statements, package):
            if other not in seen:
                seen.add(other)
                waiting.append(other)
    return found


def _values_in(arguments: Any) -> Iterator[tuple[Any, Any]]:
    """(key, value), at any depth."""
    if isinstance(arguments, Mapping | list):
        for key, value in arguments.items() if isinstance(arguments, Mapping) else enumerate(arguments):
            yield key, value
            yield from _values_in(value)


def _with_nested(code: Any, arguments: Mapping[str, Any]) -> Iterator[Any]:
    if code is not None:
        yield code if hasattr(code, "__qualname__") else type(code)
    for key, value in _values_in(arguments):
        if key in ("class_path", "_target_") and isinstance(value, str):
            with suppress(ConfigError):  # an object's own account of its class need not be importable
                yield user_object(value, key)


def code_files(code: Any, arguments: Mapping[str, Any]) -> list[str]:
    return [file for one in _with_nested(code, arguments) for file in _sources(one)]


def code_digest(code: Any, arguments: Mapping[str, Any]) -> str:
    """Of a class or function, if one is given, and of the classes that its arguments name."""
    parts = []
    for one in _with_nested(code, arguments):
        sources = list(_sources(one).values())
        if not sources and getattr(one, "__module__", None) == "__main__":  # a notebook
            with suppress(OSError, TypeError, SyntaxError):
                sources = [ast.parse(inspect.getsource(one)).body]
        parts += [digest(_meaning(statements)) for statements in sources]
    return digest(sorted(parts))


def named_files(arguments: Mapping[str, Any]) -> Iterator[Path]:
    """Those that an argument names, or that lie in a folder that it names."""
    for _, value in _values_in(arguments):
        if isinstance(value, str) and value.strip("./") and os.path.exists(value):
            if os.path.exists(os.path.join(value, "stats.json")):  # an output folder, whose name is only by chance
                continue
            paths = sorted(Path(value).iterdir()) if os.path.isdir(value) else [Path(value)]
            yield from filter(Path.is_file, paths)


def files_digest(arguments: Mapping[str, Any]) -> str:
    """Of the bytes of the `named_files`, such as a model's weights."""
    hasher = xxhash.xxh3_128()
    for path in named_files(arguments):
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                hasher.update(block)
    return hasher.hexdigest()
