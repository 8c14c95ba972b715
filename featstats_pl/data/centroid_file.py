"""centroids.safetensors, which records the front end that its centroids were fitted on."""

import json
import os
from collections.abc import Iterable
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
from featstats_pl.sources.locate import Source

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


def origins_of_dumps(sources: Iterable[Source]) -> dict[str, Origin]:
    """By folder, for those of the stored features that lie beside the result of a dump."""
    places = (place for source in sources for place in source.places)
    found = {}
    for folder in dict.fromkeys(place if os.path.isdir(place) else os.path.dirname(place) for place in places):
        try:
            record = json.loads(Path(folder, "stats.json").read_bytes())
            if record["command"] == "dump" and record["frontend"]:
                recorded = record.get("probe"), record.get("code", {}), record["settings"].get("output")
                found[folder or "."] = Origin.of(record["frontend"], *recorded)
        except (OSError, ValueError, KeyError, TypeError):
            continue  # another tool's features, of which only the width is known
    return found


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
