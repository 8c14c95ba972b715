"""The stored features of Lhotse's cuts, or an array in a custom field."""

import os
from collections.abc import Iterator
from functools import lru_cache

from featstats_pl.base.errors import ConfigError
from featstats_pl.sources.entry import BadLine, Entry, Request, integer, number, string, to_samples
from featstats_pl.sources.manifests.kaldi import pairs
from featstats_pl.sources.manifests.lhotse import Shar, custom_field, is_composed, labelled_cuts, objects
from featstats_pl.sources.resolver import Resolver
from featstats_pl.sources.rows.json_records import Record
from featstats_pl.sources.stores.lhotse_calls import stripped
from featstats_pl.sources.stores.lhotse_stores import LHOTSE_STORES, CustomSpan, Span


def _frames_in(seconds: float, hop: int, rate: float) -> int:
    """Rounded as Lhotse's compute_num_frames does."""
    return (round(seconds * rate) + hop // 2) // hop


def _lead(cut: Record, stored: Record, path: str, line: int) -> float:
    """Seconds from the start of what is stored to the cut's."""
    lead = number(cut.get("start"), "start", path, line) - number(stored.get("start", 0), "start", path, line)
    if lead < -0.001:
        raise BadLine(path, line, "the cut starts before its features do")
    return max(lead, 0)


def _span(cut: Record, features: Record, key: str, entry: Entry, path: str) -> Span:
    line = entry.line
    rate = number(features.get("sampling_rate"), "sampling_rate", path, line, lowest=1)
    hop = round(number(features.get("frame_shift"), "frame_shift", path, line, lowest=1 / rate) * rate)
    return key, _frames_in(_lead(cut, features, path, line), hop, rate), _frames_in(entry.duration or 0, hop, rate)


def _custom_span(cut: Record, field: Record, array: Record, key: str, entry: Entry, path: str) -> CustomSpan:
    line, written = entry.line, array.get("shape")
    shape = [integer(size, "shape", path, line) for size in (written if written and type(written) is list else [None])]
    if array is field:
        return key, 0, 0, None, shape[0]
    axis = int(number(field.get("temporal_dim"), "temporal_dim", path, line, lowest=-len(shape))) % len(shape)
    rate = 1 / number(field.get("frame_shift"), "frame_shift", path, line, lowest=1e-9)
    first = min(to_samples(_lead(cut, field, path, line), rate), shape[axis])
    return key, first, min(to_samples(entry.duration or 0, rate), shape[axis] - first), axis, shape[0]


class _Stores:
    def __init__(self, manifest: str, request: Request) -> None:
        self.manifest, self.resolve = manifest, Resolver(manifest, request.source)
        self._moved_to_root = lru_cache(maxsize=4096)(self._under_root)
        self._script = lru_cache(maxsize=16)(lambda path: {key: address for _, key, address in pairs(path)})

    def _under_root(self, store: str) -> str | None:
        root = self.resolve.root
        names = (store.lstrip("/"), os.path.basename(store.rstrip("/"))) if root else ()
        return next(filter(os.path.exists, (os.path.abspath(os.path.join(root or "", name)) for name in names)), None)

    def _in_ark(self, store: str, key: str, line: int) -> tuple[str, str]:
        """(the archive, the offset). The store is such an address, or a script file that holds one for the key."""
        if store.endswith(".scp"):
            store = self._script(self.resolve.file(self._moved_to_root(store) or store, line)).get(key, "")
        path, _, offset = store.rpartition(":")
        if not offset.isdigit():
            raise BadLine(self.manifest, line, f"its Kaldi store gives no file.ark:offset for {key}")
        return path, offset

    def find(self, stored: Record, line: int) -> tuple[str, str, str]:
        """(the kind of store, the file, the key)."""
        kind = string(stored.get("storage_type"), "storage_type", self.manifest, line)
        if kind == "shar":
            raise BadLine(self.manifest, line, "keep a Shar manifest beside its tar files, under its own name")
        if kind not in LHOTSE_STORES:
            raise BadLine(self.manifest, line, f"{kind} is not one of the stores {', '.join(LHOTSE_STORES)}")
        store, key = (string(stored.get(name), name, self.manifest, line) for name in ("storage_path", "storage_key"))
        if kind == "kaldiio":
            store, key = self._in_ark(store, key, line)
        store = self._moved_to_root(store) or store
        if LHOTSE_STORES[kind].is_folder:
            store = os.path.join(store, key.lstrip("/") if kind == "lilcom_url" else key)
        return kind, self.resolve.file(store, line), key


def _for_lhotse(cut: Record, entry: Entry, stores: _Stores) -> None:
    def visit(part: Record) -> None:
        if "storage_type" in part:
            kind, path, _ = stores.find(part, entry.line)
            if not os.path.isabs(path) or kind == "kaldiio":
                raise BadLine(
                    stores.manifest, entry.line, "the features of a mixed or padded cut must be local, and in no ark"
                )
            entry.path = entry.path or path
            if LHOTSE_STORES[kind].is_folder:
                path, part["storage_key"] = os.path.split(path)
            part["storage_path"] = path

    entry.store, entry.key = "lhotse_features", stripped(cut, "recording", visit)
    entry.path = entry.path or entry.id


def lhotse_feature_entries(manifest: str, request: Request) -> Iterator[Entry]:
    """Of cuts, or of a FeatureSet."""
    stores, shar, found = _Stores(manifest, request), Shar(manifest, request, "features"), None
    for cut, entry in labelled_cuts(manifest, request, shar):
        line = entry.line
        field = custom_field(cut, request, manifest, line)
        stored = (cut if "storage_type" in cut else cut.get("features")) if field is None else field.get("array", field)
        found = found or bool(stored or shar.exists or field is None)
        if shar.exists:  # its member holds just the cut's own span
            shar.point(entry).store = "shar"
            if field and stored:
                (array,) = objects([stored], "the array", manifest, line)
                entry.key = _custom_span(cut, field, array, "", entry, manifest)
        elif is_composed(cut):
            _for_lhotse(cut, entry, stores)
        elif stored is None or field == {}:
            entry.store, entry.path = "absent", entry.id
        else:
            (array,) = objects([stored], "features", manifest, line)
            entry.store, entry.path, key = stores.find(array, line)
            span = _custom_span(cut, field, array, key, entry, manifest) if field else None
            entry.key = span or _span(cut, array, key, entry, manifest)
        yield entry
    if found is False:
        raise ConfigError(f"No cut in {manifest} has a custom field '{request.source.key}'. Check the source's key.")
