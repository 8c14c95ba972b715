"""What differs between the runs behind two results, short of their front ends."""

from featstats_pl.base.differences import Names, differences
from featstats_pl.base.errors import first_few
from featstats_pl.output.identity import module_differences, token_differences
from featstats_pl.output.result import StoredResult

# The settings that decide what counts and how much, with the user's names for them.
_SETTINGS = {"filters": "data", "exclude": "data.exclude", "mixture": "the mixture"}
_IN_DIGESTS = ("filters", "exclude", "group_by")


def _contents(result: StoredResult) -> dict[str, list[str]]:
    """By source, the digests of what was read. A sample and an earlier release have none that can be compared."""
    known = not result.sample and "earlier" not in result.inputs
    return {
        source["name"]: sorted(digest for one in source["containers"] for *_, digest in one["read"] if known)
        for source in result.inputs.get("sources", ())
    }


def _source_differences(first: StoredResult, second: StoredResult, names: Names) -> list[str]:
    ours, theirs = _contents(first), _contents(second)
    only = zip(names, (ours.keys() - theirs.keys(), theirs.keys() - ours.keys()), strict=True)
    found = [f"sources only in {name}: {first_few(sorted(sources))}" for name, sources in only if sources]
    comparable = all(first.settings.get(key) == second.settings.get(key) for key in _IN_DIGESTS)
    changed = [name for name in ours if ours[name] and theirs.get(name) and ours[name] != theirs[name]]
    if comparable and changed:
        found.append(f"sources whose content differs: {first_few(changed)}")
    return found


def data_differences(first: StoredResult, second: StoredResult, names: Names) -> list[str]:
    found = token_differences(first, second, names) + module_differences(first, second, names)
    for setting, key in _SETTINGS.items():
        found += differences(first.settings.get(setting), second.settings.get(setting), key, names).values()
    if first.output and second.output:
        found += differences(first.output, second.output, "the output", names).values()
    found += _source_differences(first, second, names)
    found += [f"{name} is of a sample" for name, one in zip(names, (first, second), strict=True) if one.sample]
    if first.utterances != second.utterances:
        found.append(f"{first.utterances:,} utterances count in {names[0]} but {second.utterances:,} in {names[1]}")
    return found
