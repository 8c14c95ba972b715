"""A command's config: from a file, from a stored result, or from paths and flags alone."""

import glob
import json
import logging
import os
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from featstats_pl.base.errors import ConfigError
from featstats_pl.config.load import LEFT_OUT, load_config
from featstats_pl.config.schema import Config
from featstats_pl.output.result import STATS_FILE, StoredResult

log = logging.getLogger(__name__)


def _is_override(word: str) -> bool:
    return bool(re.match(r"\s*[\w.\[\]-]*\s*=", word)) and not os.path.exists(word)


def _override(key: str, value: Any) -> str:
    """Names stay text, whatever characters they hold."""
    return f"{key}={json.dumps(value, ensure_ascii=False)}".replace("${", r"\\${")


def _as_sources(paths: list[str]) -> list[dict[str, Any]]:
    """A source for each path, but one for all the files of a kind that a shell's glob has listed."""
    from featstats_pl.sources.suffixes import DATA_SUFFIXES

    def kind_of(path: str) -> str:
        kinds = (name for name, suffixes in DATA_SUFFIXES.items() if path.lower().endswith(suffixes))
        return next(kinds, f"/{path}")

    by_kind: dict[str, list[str]] = {}
    for path in paths:
        by_kind.setdefault(kind_of(path), []).append(path)
    return [{"path": members} for members in by_kind.values()]


def _holds_data(root: Path, config: dict[str, Any]) -> bool:
    """Whether anything that the config names by a relative path is there."""
    paths = [path for source in config["data"].get("sources", ()) for path in source["path"]]
    paths = [re.sub(r"\{.*?\}|_OP_.*?_CL_", "*", path) for path in paths if not os.path.isabs(path)]
    if class_path := config["data"].get("class_path"):
        paths.append(f"{class_path.partition('.')[0]}*")
    return any(next(glob.iglob(path, root_dir=root), None) for path in paths)


def _project_now(made_in: Path, output: Path, lies_in: Path, config: dict[str, Any]) -> Path:
    """Where the working directory is today, if it was copied or moved with the result, then at `output`, in it."""
    above = [lies_in, *lies_in.parents]
    alike = [root for root in above if lies_in.is_relative_to(root / output)]
    if made_in in alike:
        return made_in
    # The result's folder may have been renamed. Its own files, such as ESPnet's train/, are not the data.
    for root in (*alike, *(lies_in.parent if lies_in.is_file() else lies_in).parents):
        if _holds_data(root, config):
            return root
    # It may also have been copied alone, as into a model's folder, and be checked from its project.
    return alike[0] if alike and made_in != Path.cwd() else made_in


def _recorded(result: StoredResult, name: str | Path, *, move: bool) -> dict[str, Any]:
    """Its paths are relative to where it ran. With `move`, this process goes there."""
    if result.config is None:
        raise ConfigError(f"{name} does not record the config that made it. Give --config, or the data's path.")
    config = result.config
    if LEFT_OUT not in config:
        from featstats_pl.migrations.recorded_config import with_left_out

        config = with_left_out(config)
    there = Path(result.working_directory or ".").absolute()
    output = Path(os.path.normpath(there / config.get("output", {}).get("dir", "stats")))
    if output.is_relative_to(there):
        output = output.relative_to(there)
        config = {**config, "output": {**config.get("output", {}), "dir": str(output)}}  # never the original's
        there = _project_now(there, output, Path(os.path.abspath(name)), config)
    if there.is_dir() and not there.samefile("."):
        if not move:
            raise ConfigError(f"The paths that {name} records are relative to {there}. Run the command from there.")
        log.info("The paths that %s records are taken from %s.", name, there)
        os.chdir(there)
    return config


def config_of(arguments: Namespace, checked: StoredResult | None = None) -> Config:
    """`checked` is the result that `check` was given, whose own config is the default."""
    paths = [word for word in arguments.words if not _is_override(word)]
    given, flags = arguments.config, []
    if given and (os.path.isdir(given) or os.path.basename(given) == STATS_FILE):
        given = _recorded(StoredResult.load(given), given, move=False)
    elif not given and checked and (checked.config or not paths):
        paths = [os.path.abspath(path) if os.path.exists(path) else path for path in paths]
        given = _recorded(checked, arguments.folder, move=True)
    elif not given and not paths and not any(word.startswith(("data", "from_")) for word in arguments.words):
        raise ConfigError(f"Name the data or a config, as in: featstats {arguments.command} corpus/ --preset caiman")
    if paths:
        flags.append(_override("data.sources", _as_sources(paths)))
    if getattr(arguments, "output", None):
        flags.append(_override("output.dir", arguments.output))
    overrides = [*flags, *filter(_is_override, arguments.words)]
    if arguments.preset:
        # A file's own options stay if they are a preset's. A recorded config has all of another preset's filled in.
        keeps = isinstance(given, str) and not _has_another_form(given)
        preset = (
            _override("frontend.preset", arguments.preset)
            if keeps
            else _override("frontend", {"preset": arguments.preset})
        )
        overrides.insert(0, preset)
    return load_config(given or {}, overrides)


def _has_another_form(file: str) -> bool:
    from featstats_pl.io.yaml_files import load_yaml

    document = load_yaml(file) if os.path.isfile(file) else None
    frontend = document.get("frontend") if isinstance(document, dict) else None
    return isinstance(frontend, dict) and bool(frontend.keys() & {"model", "class_path"})
