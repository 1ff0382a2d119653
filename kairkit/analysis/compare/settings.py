"""How runs differ in what they were made from, and which of them differ only in their seed."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kairkit.analysis.compare.stored_runs import StoredRun
from kairkit.run.resume import DERIVED_KEY
from kairkit.stream.identity import places_of

SEED = "train.manual_seed"
_FILES = "training files"
# Comments, and copies of the top level's keys.
_SAYS_NOTHING = re.compile(r"(.*\.)?[_$].*|recursive|netG\.scale|datasets\.[^.]+\.(phase|scale|n_channels|data_range)")
_NO_BEARING = re.compile(
    r"gpu_ids|train\.(checkpoint_(print|save)|keep_(last|best)|save_images|\w+_optimizer_reuse)"
    r"|datasets\.[^.]+\.(name|results_dir|dataloader_(num_workers|start_method))"
)

Settings = dict[str, Any]


def settings_of(options: Mapping[str, Any]) -> Settings:
    """By their dotted keys, the options that are set."""
    return {k: v for k, v in _flat(options) if not (DERIVED_KEY.fullmatch(k) or _SAYS_NOTHING.fullmatch(k))}


def differing(runs: Sequence[StoredRun]) -> dict[StoredRun, Settings]:
    """For each run the same keys: the options that not all share, and code or data that differ by themselves."""
    options = {run: {**settings_of(run.options), SEED: run.journal.seed} for run in runs}
    keys = [key for key in _keys(options) if len({_text(own.get(key)) for own in options.values()}) > 1]
    origins = {run: _origins(run) for run in runs}
    for key in _keys(origins):
        explaining = [name for name in keys if key == _FILES and name.startswith("datasets.train.") and _bears(name)]
        seen = {(origins[r][key], _text([options[r].get(k) for k in explaining])) for r in runs if key in origins[r]}
        keys += [key] * (len(seen) > len({explanation for _, explanation in seen}))
    keys.sort(key=lambda key: key == SEED)
    return {run: {key: {**options[run], **origins[run]}.get(key) for key in keys} for run in runs}


def is_repeated(one: StoredRun, other: StoredRun, settings: Mapping[StoredRun, Settings]) -> bool:
    """Whether both are of one experiment, wherever its training files lie. Their test sets' files are not judged."""
    has_same_files = _origins(one).get(_FILES, "") == _origins(other).get(_FILES)

    def counts(key: str) -> bool:
        is_place = key.startswith("datasets.") and places_of({key.rpartition(".")[2]: settings[one][key]})
        return key != SEED and _bears(key) and not (is_place and (has_same_files or key.split(".")[1] != "train"))

    same = all(_text(settings[one][key]) == _text(settings[other][key]) for key in filter(counts, settings[one]))
    return same and changed_on_the_way(one) == changed_on_the_way(other)


def changed_on_the_way(run: StoredRun) -> list[str]:
    """The options that were otherwise at an earlier start. A run that was made longer is still the same."""
    starts = dict(enumerate(map(settings_of, run.starts)))
    keys = (key for key in _keys(starts) if _bears(key) and not re.fullmatch(r"train\.(total_\w+|early_stop)", key))
    return [key for key in keys if len({_text(start.get(key)) for start in starts.values()}) > 1]


def _bears(key: str) -> bool:
    return not _NO_BEARING.fullmatch(key)


def _origins(run: StoredRun) -> Settings:
    """Format 1 noted none."""
    origins = run.state.get("origins", {})
    code = {**origins.get("code", {}), **origins.get("project", {})}
    files = {_FILES: f"{files['count']:,} ({files['digest'][:7]})"} if (files := origins.get("files")) else {}
    return {**{f"code in {name}": digest[:7] for name, digest in code.items()}, **files}


def _flat(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def _keys(settings: Mapping[Any, Settings]) -> list[str]:
    return list(dict.fromkeys(key for own in settings.values() for key in own))


def _text(value: Any) -> str:
    """The same for 25 and 25.0."""
    return json.dumps(json.loads(json.dumps(value), parse_int=float))
