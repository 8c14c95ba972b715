"""centroids.safetensors, which records the front end that its centroids were fitted on."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from featstats_pl.base.arrays import Float32
from featstats_pl.base.errors import ConfigError
from featstats_pl.frontends.centroids import Centroids
from featstats_pl.frontends.identity import value_differences
from featstats_pl.frontends.probe import Probe
from featstats_pl.io.staging import SHARD_INDEXES, with_its_parts
from featstats_pl.sources.locate import Source
from featstats_pl.sources.paths import walk

CENTROIDS_FILE = "centroids.safetensors"
FORMAT_VERSION = 3
_RECORD = "featstats_pl"  # one key, since safetensors writes several in any order
_CONVERT = "safetensors.numpy.save_file({'centroids': model.cluster_centers_}, 'centroids.safetensors')"


class Origin(NamedTuple):
    """What made some features."""

    frontend: dict[str, Any]
    probe: Probe | None
    code: str | None  # the digest of the user's own

    @classmethod
    def of(cls, frontend: dict[str, Any], probe: Probe | None, code: dict[str, str], output: str | None) -> "Origin":
        frontend = json.loads(json.dumps(frontend, default=str))
        if output and isinstance(frontend.get("layer"), list):  # a layer is the same beside others as alone
            frontend["layer"] = int(output.removeprefix("layer"))
        elif output:
            frontend["output_name"] = output
        return cls(frontend, probe, code.get("frontend"))

    def differences(self, other: "Origin", names: tuple[str, str]) -> list[str]:
        found = value_differences((self.frontend, other.frontend), (self.probe, other.probe), names)
        if not found and self.code and other.code and self.code != other.code:
            return [f"your code for frontend is not the same in {names[0]} and {names[1]}"]
        return found


def _folders_read(source: Source) -> Iterator[str]:
    for place in source.places:
        yield from map(os.path.dirname, walk(place, source.kind.suffixes) if os.path.isdir(place) else [place])


def _record_of_dump(folder: Path) -> tuple[dict[str, Any], str | None] | None:
    """(the stats.json that came with the shards in `folder`, which of its outputs they are)."""
    if not os.path.isdir(folder):  # of a URL or a command
        return None
    for top, output in ((folder, None), (folder.parent, folder.name)):
        for home in with_its_parts(top):
            if home != top and not any(folder.glob(f"*{home.name}.*")):  # this part's shard is not here
                continue
            with suppress(OSError, ValueError, KeyError, TypeError):  # another tool's
                record = json.loads((home / "stats.json").read_bytes())
                # A later `fit` may have replaced it, but only with one of the same front end.
                is_dump = record["command"] == "dump" or (home / SHARD_INDEXES).is_dir()
                if is_dump and (output is None or output in record["outputs"]):
                    return record, output or record["settings"].get("output")
    return None


def origins_of_dumps(sources: Iterable[Source]) -> dict[str, Origin]:
    """By folder, for those of the stored features that a front end dumped. Of others, only the width is known."""
    folders = dict.fromkeys(folder or "." for source in sources for folder in _folders_read(source))
    dumps = {folder: dump for folder in folders if (dump := _record_of_dump(Path(os.path.abspath(folder))))}
    of_ids = [folder for folder, (record, _) in dumps.items() if record["settings"].get("tokens")]
    if of_ids and len(of_ids) == len(folders):  # one among others may be this run's own output
        raise ConfigError(f"Centroids need values, but {of_ids[0]} is a dump of ids. Dump features or latents.")
    return {
        folder: Origin.of(record["frontend"], record.get("probe"), record.get("code", {}), output)
        for folder, (record, output) in dumps.items()
        if record["frontend"]
    }


def centroid_file(values: Float32, origin: Origin | None) -> bytes:
    record = {"format_version": FORMAT_VERSION, "origin": origin and origin._asdict()}
    return save({"centroids": values}, {_RECORD: json.dumps(record, sort_keys=True)})


def load_centroids(place: str, used_on: dict[str, Origin]) -> Centroids:
    """From the file or its folder. `used_on` is what makes the frames that they will label, by its name in messages."""
    path = Path(place, CENTROIDS_FILE) if os.path.isdir(place) else Path(place)
    if not path.is_file():
        raise ConfigError(f"centroids: there is no file {path}. `featstats kmeans` writes it.")
    try:
        with safe_open(path, "numpy") as file:
            values = file.get_tensor("centroids").astype(np.float32)
            record = json.loads((file.metadata() or {}).get(_RECORD, "{}"))
    except (SafetensorError, OSError, ValueError, TypeError) as error:
        raise ConfigError(
            f"centroids: {path} is not a safetensors file with a tensor `centroids` ({error}). "
            f"Convert a model of scikit-learn with {_CONVERT}."
        ) from None
    if record.get("format_version", 0) > FORMAT_VERSION:
        raise ConfigError(f"centroids: {path} was written by a newer release. Upgrade featstats_pl to read it.")
    if values.ndim != 2 or not values.size or not np.isfinite(values).all():
        raise ConfigError(f"centroids: {path} should hold finite values [clusters, D], but has {list(values.shape)}.")
    for name, origin in used_on.items() if record.get("origin") else ():
        if changes := Origin(**record["origin"]).differences(origin, (str(path), name)):
            raise ConfigError(
                f"The centroids were fitted on another front end: {'; '.join(changes[:4])}. "
                "Use that front end, or run `featstats kmeans` with this one."
            )
    return Centroids(values)
