"""Which members of a shard are utterances, and which members label each. Only their names are looked at."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property

from featstats_pl.base.errors import BadItem, ConfigError, first_few
from featstats_pl.io.tar import MOST_LINK_HOPS, Member
from featstats_pl.io.text import printable
from featstats_pl.sources.addresses import ARRAY_SUFFIXES, needs_front_end
from featstats_pl.sources.entry import Request
from featstats_pl.sources.paths import AUDIO_SUFFIXES
from featstats_pl.sources.stores.padding import MASK_NAMES

SIDECAR_SUFFIXES = (".txt", ".json")  # in order of preference
_ROLE = re.compile(r"[A-Za-z][A-Za-z_-]{0,19}\d{0,2}")  # `clean` or `s1`, and not the end of a key that holds dots
_EVERY_MEMBER = "*"  # as the column
_WHERE_PRESENT = "?"  # ends a column that some samples may lack


def split_suffix(name: str) -> tuple[str, str]:
    key, dot, suffix = name.rpartition(".")
    return key, dot + suffix.lower()


def _shorter_keys(key: str) -> Iterator[str]:
    """a/b.c and a/b, for a/b.c.d."""
    while (dot := key.rfind(".")) > key.rfind("/") + 1:
        yield (key := key[:dot])


def _sample(key: str) -> str:
    """By webdataset's own rule, a key ends at the first dot."""
    return [key, *_shorter_keys(key)][-1]


def utterance_key(name: str, column: str | None, suffixes: tuple[str, ...]) -> str | None:
    """None unless `column` picks the member: `clean.flac`, `clean` and `flac` all pick a.clean.flac."""
    key, suffix = split_suffix(name)
    if column is None or column == _EVERY_MEMBER:
        return key if suffix in suffixes else None
    ending = "." + column.lower().lstrip(".").removesuffix(_WHERE_PRESENT)
    if suffix not in SIDECAR_SUFFIXES and name.lower().endswith(ending):
        return name[: -len(ending)]
    return key[: -len(ending)] if suffix in suffixes and key.lower().endswith(ending) else None


def payload_suffixes(request: Request) -> tuple[str, ...]:
    return ARRAY_SUFFIXES if request.stored else AUDIO_SUFFIXES


class Contents:
    """A shard's members so far. They are known by their number, since joined shards may repeat a name."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.column = request.source.payload_column
        self.suffixes = payload_suffixes(request)
        self.names: list[str] = []
        self.utterances: dict[int, int] = {}  # a member's number: how many before it had its name
        self._repeats: Counter[str] = Counter()
        self._first: dict[str, int] = {}
        self._links: dict[int, str] = {}
        self._sidecars: dict[tuple[str, str], list[int]] = defaultdict(list)  # by key and suffix

    def add(self, member: Member) -> int:
        number, name = len(self.names), member.name
        self.names.append(name)
        self._first.setdefault(name, number)
        if member.link:
            self._links[number] = member.link
        if (parts := split_suffix(name))[1] in SIDECAR_SUFFIXES:
            self._sidecars[parts].append(number)
        elif self.request.stored and not self.column and parts[1] in AUDIO_SUFFIXES:
            raise needs_front_end(f"The archive of {name}")
        elif self.request.stored and not self.request.source.columns and parts[0].rpartition(".")[2] in MASK_NAMES:
            raise ConfigError(
                f"{printable(name)} may mark padding, and is not read. Put each mask in the sample's .json, or in one "
                ".npz with its array. To count every frame, set the source's columns: {mask: none}."
            )
        elif utterance_key(name, self.column, self.suffixes) is not None:
            self.utterances[number] = self._repeats[name]
            self._repeats[name] += 1
        return number

    def target(self, number: int) -> int | None:
        """The member that holds this one's bytes. None for a link that leads nowhere."""
        for _ in range(MOST_LINK_HOPS + 1):
            if number not in self._links:
                return number
            if (name := self._links[number]) not in self._first:
                break
            number = self._first[name]
        return None

    def _with_key(self, key: str, repeat: int) -> list[int]:
        found = (self._sidecars.get((key, suffix)) for suffix in SIDECAR_SUFFIXES)
        return [numbers[min(repeat, len(numbers) - 1)] for numbers in found if numbers]

    def own_sidecars(self, number: int) -> list[int]:
        """Those seen so far that have exactly this utterance's name. No other can come before them."""
        key, repeat = split_suffix(self.names[number])[0], self.utterances[number]
        found = (self._sidecars.get((key, suffix), []) for suffix in SIDECAR_SUFFIXES)
        targets = [self.target(numbers[repeat]) for numbers in found if repeat < len(numbers)]
        return [] if None in targets else [target for target in targets if target is not None]

    @cached_property
    def _audio_keys(self) -> Counter[str]:
        return Counter(key for key, suffix in map(split_suffix, self.names) if suffix in self.suffixes)

    @cached_property
    def _keys_in_sample(self) -> Counter[str]:
        return Counter(map(_sample, self._audio_keys))

    @cached_property
    def _longer_keys(self) -> dict[str, list[str]]:
        """For `a`, the keys of a.normalized.txt and the like, unless they are those of other audio."""
        longer = defaultdict(list)
        for key in sorted({key for key, _ in self._sidecars} - self._audio_keys.keys()):
            for shorter in _shorter_keys(key):
                longer[shorter].append(key)
                if shorter in self._audio_keys:
                    break
        return longer

    def sidecars(self, number: int) -> list[int]:
        """All that may label this utterance, best first. Only once every member has been added."""
        name = self.names[number]
        key, sample = split_suffix(name)[0], utterance_key(name, self.column, self.suffixes) or ""
        if self._keys_in_sample[_sample(key)] == 1:
            sample = _sample(key)
        keys = [key, *_shorter_keys(key), *self._longer_keys.get(key, ()), *self._longer_keys.get(sample, ())]
        found = (self.target(one) for key in keys for one in self._with_key(key, self.utterances[number]))
        return [target for target in dict.fromkeys(found) if target is not None]

    def _sample_with_roles(self, key: str, recurring: set[str]) -> str:
        """`a` for a.clean, whose ending is a role. A number is none: a.1 and a.2 are two samples."""
        has_own_labels = self._with_key(key, 0)
        sample = key
        for shorter in _shorter_keys(key):
            ending = key[len(shorter) + 1 :]
            if ending.partition(".")[0].isdigit():
                break
            if _ROLE.fullmatch(ending) or self._with_key(shorter, 0) or (ending in recurring and not has_own_labels):
                sample = shorter
        return sample

    def _refuse_several_in_a_sample(self, shard_name: str) -> None:
        keys = {name: split_suffix(name)[0] for name in self._repeats}
        endings = Counter(key[len(shorter) + 1 :] for key in set(keys.values()) for shorter in _shorter_keys(key))
        recurring = {ending for ending, count in endings.items() if count > 1}
        samples: dict[str, list[str]] = defaultdict(list)
        for name, key in keys.items():
            sample = self._sample_with_roles(key, recurring)
            samples[sample].append(name[len(sample) + 1 :])
        for sample, members in samples.items():
            if len(members) > 1:
                what = "array" if self.request.stored else "audio"
                problem = f"{shard_name}: the sample {sample} has several {what} members ({first_few(members)})."
                remedy = f"Set the source's column to the one that the model gets, as in column: {members[0]}"
                raise ConfigError(printable(f'{problem} {remedy}, or to "{_EVERY_MEMBER}" to count each.'))

    def _refuse_samples_without(self, column: str, shard_name: str) -> None:
        picked = {utterance_key(name, column, self.suffixes) for name in self._repeats}
        lacking = [key for key in self._audio_keys if picked.isdisjoint([key, *_shorter_keys(key)])]
        if lacking:
            problem = f"{shard_name}: column {column} leaves out the audio of samples without it: {first_few(lacking)}."
            remedy = f'Add the missing members, or set column: "{column}{_WHERE_PRESENT}" to leave such samples out.'
            raise ConfigError(printable(f"{problem} {remedy}"))

    def check(self, shard_name: str) -> None:
        """Once every member has been added: raises unless each sample with audio gives one utterance."""
        if self.names and not self.utterances:
            audio = [name for name in self.names if split_suffix(name)[1] in self.suffixes]
            if endings := {printable(name[len(_sample(name)) + 1 :]): None for name in audio}:
                raise ConfigError(
                    f"{shard_name} has no member that ends in .{self.column}. "
                    f"Set the source's column to one of: {first_few(endings)}."
                )
            suffixes = dict.fromkeys(split_suffix(name)[1] for name in self.names)
            what = "arrays" if self.request.stored else "audio"
            hint = " (for stored features, leave frontend out)" if suffixes.keys() & set(ARRAY_SUFFIXES) else ""
            raise BadItem(f"it holds no {what}, only members that end in {first_few(suffixes)}{hint}")
        column = self.column
        if column != _EVERY_MEMBER:
            self._refuse_several_in_a_sample(shard_name)
            if column and not column.endswith(_WHERE_PRESENT):
                self._refuse_samples_without(column, shard_name)
