"""Which result belongs to which target. A tool keeps its input's name and adds a suffix, mostly the same to each.

Unlike a dataset's two folders, these need not pair up completely, so each doubt leaves a file unpaired.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from kairkit.media.naming import MARKER, SIDE_WORDS, TARGET_WORDS, NamedFile, without_markers

_RESULT_WORDS = "e|sr|out|output|result|rlt|pred|restored|denoised|deblurred|enhanced|upscaled|swinir"
_GAP = r"[-_. ]"
_SCALE = re.compile(r"(?:x|srf_)(\d\d?)(?!\d)|(?<![a-z\d])(\d\d?)x(?![a-z\d])")
_WORD = rf"(?:{MARKER}|srf_\d|(?:{_RESULT_WORDS})(?![a-z]))"
_USUAL = re.compile(rf"(?:~\d+(?=_e$))?(?:{_GAP}*{_WORD})*")
_NO_NEW_WORD = re.compile(rf"(?:[\W_]|(?<!\d)\d+(?!\d)|{_WORD})*")
_NUMBER_FIRST = re.compile(r"[\W_]*\d(?!\d?x(?![a-z\d]))")
_SUFFIX_START = re.compile(rf"{_GAP}|~|x\d\d?(?!\d)|$")
_TARGETS_MARK = re.compile(rf"(?:{_GAP}+(?:{TARGET_WORDS}|srf_\d|\d\d?x)|{_GAP}*x\d\d?)$")
_SAYS_TARGET = re.compile(rf"{_GAP}(?:{TARGET_WORDS})(?:{_GAP}?x\d\d?)?$")
_ANY_SIDE = re.compile(rf"(?<![a-z])(?:{SIDE_WORDS}|{_RESULT_WORDS})(?![a-z]){_GAP}?")
_JOINED_CAPITALS = re.compile(r"(?<=[a-z\d])(?=(?:SR|HR|LR|GT)(?![A-Za-wyz]))")
_OUR_NAMESAKE = re.compile(r"~(\d+)(?=_e$)")  # `main_test.py --output` numbers the files of one name

Folders = tuple[str, ...]


@dataclass(frozen=True)
class Pairing:
    pairs: dict[NamedFile, NamedFile]
    """Each target's result, in the targets' order."""
    missing: list[NamedFile] = field(default_factory=list)
    """Targets without a result."""
    ambiguous: dict[NamedFile, list[NamedFile]] = field(default_factory=dict)
    """Targets with several results, or with one that may be another target's."""
    strays: list[NamedFile] = field(default_factory=list)
    """Results without a target."""
    suffixes: Counter[str] = field(default_factory=Counter)
    """What the paired results add to their targets' names, in lower case."""


class _Claim(NamedTuple):
    """One way to read a result's name."""

    targets: tuple[NamedFile, ...]
    """Several if the name does not tell them apart."""
    suffix: str


def pair_results(results: Sequence[NamedFile], targets: Sequence[NamedFile], suffix: str | None = None) -> Pairing:
    """With `suffix`, only the results that end in it count. An empty one asks for the targets' own names."""
    if suffix is not None:
        results = [file._replace(stem=file.stem[: len(file.stem) - len(suffix)]) for file in ending_in(suffix, results)]
    for reading in (_folded, _without_sides):
        claims = _claims(results, targets, reading)
        if suffix is not None:
            between = _USUAL if suffix else re.compile("")
            claims = {file: [claim for claim in own if between.fullmatch(claim.suffix)] for file, own in claims.items()}
        if any(claims.values()):
            break
    return _settled(claims, targets)


def split_folder(files: Sequence[NamedFile], suffix: str | None) -> tuple[list[NamedFile], list[NamedFile]] | None:
    """The results and the targets of a folder that holds both, if the names tell them apart."""
    if suffix:
        results = set(ending_in(suffix, files))
    elif not (results := set(beside_targets(files))):
        chosen = _chosen(_claims(files, files, _folded, itself=False), len(files))
        results = chosen.keys() - {target for claim in chosen.values() for target in claim.targets}
    others = [file for file in files if file not in results]
    inputs = set(beside_targets(others))
    sides = [file for file in files if file in results], [file for file in others if file not in inputs]
    # `cat_dog.png` beside `cat.png` and `bird.png` is a picture of its own.
    return sides if all(sides) and 2 * len(pair_results(*sides, suffix).missing) < len(sides[1]) else None


def beside_targets(files: Sequence[NamedFile]) -> list[NamedFile]:
    """The other files, if some are named as targets and all the rest belong to those, as `a_LR` does to `a_HR`."""
    marked = {file for file in files if _SAYS_TARGET.search(_folded(file.stem))}
    others = [file for file in files if file not in marked]
    return others if marked and all(_claims(others, [*marked], _folded).values()) else []


def is_usual(suffix: str) -> bool:
    """Whether it has only scales, and words that tools are known to add."""
    return bool(_USUAL.fullmatch(suffix))


def scales_in(text: str) -> set[int]:
    return {int(before or after) for before, after in _SCALE.findall(text)}


def picture_name(file: NamedFile) -> str:
    """Without the usual suffixes, for a result that has no target to be named after."""
    name = _folded(file.stem)
    end = next(cut for cut in _cuts(name) if is_usual(name[cut:]))
    return "/".join((*file.folders, name[:end]))


def ending_in(suffix: str, files: Sequence[NamedFile]) -> list[NamedFile]:
    return [file for file in files if file.stem.lower().endswith(unicodedata.normalize("NFC", suffix).lower())]


def _folded(stem: str) -> str:
    return _JOINED_CAPITALS.sub("_", stem).lower()


def _without_sides(stem: str) -> str:
    """For names that tell their side at the start or in the middle, as `norain-1` and `rain-1_out` do."""
    return _ANY_SIDE.sub("", _folded(stem)).rstrip("-_. ") or _folded(stem)


def _cuts(name: str) -> list[int]:
    """Where a suffix may begin: never inside a word or a number."""
    return [0] if not name else [match.start() for match in _SUFFIX_START.finditer(name) if match.start()]


def _claims(
    results: Sequence[NamedFile], targets: Sequence[NamedFile], reading: Callable[[str], str], itself: bool = True
) -> dict[NamedFile, list[_Claim]]:
    """For each result the targets whose names begin its own, the longest first."""
    places, is_flat = _Places(targets), not any(file.folders for file in results)

    @cache
    def by_name(place: tuple[str, Folders]) -> Mapping[str, list[tuple[str, NamedFile]]]:
        found = defaultdict(list)
        for target in places.targets[place]:
            for name, mark in _shortenings(reading(target.stem)):
                found[name].append((mark, target))
        return found

    def of_result(result: NamedFile) -> Iterator[_Claim]:
        name, known = reading(result.stem), by_name(places.find(result.folders, is_flat))
        seen: set[NamedFile] = set()
        for cut in reversed(_cuts(name)):
            suffix = name[cut:]
            fitting = [
                (len(mark), not result.stem.startswith(target.stem), target)
                for mark, target in known.get(name[:cut], ())
                if target not in seen and _scales_agree(mark, suffix) and (itself or (suffix and not mark))
            ]
            seen.update(target for *_, target in fitting)
            if fitting:
                best = min(fit[:2] for fit in fitting)
                yield _Claim(tuple(fit[2] for fit in fitting if fit[:2] == best), suffix)

    return {result: list(of_result(result)) for result in results}


def _shortenings(name: str) -> Iterator[tuple[str, str]]:
    """A target's name, then with ever more of its marks cut off, each with what was cut."""
    end = len(name)
    yield name, ""
    while (mark := _TARGETS_MARK.search(name[:end])) and (end := mark.start()):
        yield name[:end], name[end:]


def _scales_agree(mark: str, suffix: str) -> bool:
    ours, theirs = scales_in(mark), scales_in(suffix)
    return not ours or not theirs or bool(ours & theirs)


class _Places:
    """The targets that a subfolder of results may belong to. Either side may lie in further folders."""

    def __init__(self, targets: Sequence[NamedFile]) -> None:
        self.targets: dict[tuple[str, Folders], list[NamedFile]] = defaultdict(list)
        for target in targets:
            bare = _bare(target.folders)
            ends = [("end", bare[start:]) for start in range(len(bare) + 1)]
            for place in (("same", target.folders), ("bare", bare), *ends):
                self.targets[place].append(target)

    def find(self, folders: Folders, is_flat: bool) -> tuple[str, Folders]:
        if is_flat:
            return "end", ()
        bare = _bare(folders)
        inner = [("bare", bare[start:]) for start in range(1, len(bare) + 1)]
        places = ("same", folders), ("bare", bare), ("end", bare), *inner
        return next((place for place in places if self.targets.get(place)), places[0])


def _bare(folders: Folders) -> Folders:
    return tuple(filter(None, (without_markers(re.sub(r"(?i)(^|[-_. ])sr$", "", folder)) for folder in folders)))


def _is_number(suffix: str) -> bool:
    """`_2` and `_2_SR` are the ends of other pictures' names."""
    return not is_usual(suffix) and bool(_NO_NEW_WORD.fullmatch(suffix))


def _settled(claims: Mapping[NamedFile, list[_Claim]], targets: Sequence[NamedFile]) -> Pairing:
    chosen = _chosen(claims, len(targets))
    support = _support([[claim] for claim in chosen.values()])
    names = [_folded(result.stem) for result in claims]

    @cache
    def is_anothers(suffix: str) -> bool:
        """Whether the suffix is more likely the rest of a longer name, as `_dog_SR` is among files with `_SR`."""
        if is_usual(suffix):
            return False
        if len(names) > 1 and all(name.endswith(suffix) for name in names):
            return False
        least = support[suffix] + (support[suffix] > 1)
        extends = any(support[suffix[cut:]] >= least for cut in range(1, len(suffix)))
        return extends or (bool(_NUMBER_FIRST.match(suffix)) and support[suffix] < 2)

    @cache
    def is_sure(suffix: str) -> bool:
        is_alone = support[suffix] == 1 and support[""] > 0
        return is_usual(suffix) or (support[suffix] == max(support.values()) and not is_alone)

    rivals = defaultdict(list)
    for result, claim in chosen.items():
        if not is_anothers(claim.suffix):
            for target in claim.targets:
                rivals[target].append(result)
    pairs, missing, ambiguous = {}, [], {}
    for target in targets:
        if not any(is_sure(chosen[result].suffix) for result in rivals[target]):
            missing.append(target)
        elif len(rivals[target]) == 1 == len(chosen[rivals[target][0]].targets):
            pairs[target] = rivals[target][0]
        else:
            ambiguous[target] = rivals[target]
    used = set(pairs.values()).union(*ambiguous.values())
    suffixes = Counter(_OUR_NAMESAKE.sub("", chosen[result].suffix) for result in pairs.values())
    return Pairing(pairs, missing, ambiguous, [result for result in claims if result not in used], suffixes)


def _support(claims: Sequence[Sequence[_Claim]]) -> Counter[str]:
    """For each suffix the number of targets that it is found with."""
    return Counter(suffix for _, suffix in {(claim.targets[0], claim.suffix) for own in claims for claim in own})


def _chosen(claims: Mapping[NamedFile, list[_Claim]], n_targets: int) -> dict[NamedFile, _Claim]:
    """The longest name wins, unless a shorter one leaves a suffix that more files have."""
    support, chosen = _support(list(claims.values())), {}
    for result, own in claims.items():
        if not (plausible := [claim for claim in own if not _is_number(claim.suffix)]):
            continue
        best = max(plausible, key=lambda claim: support[claim.suffix])
        if best != own[0] and support[best.suffix] < n_targets:
            if own[0] not in plausible:
                continue
            best = _Claim(own[0].targets + best.targets, own[0].suffix)
        chosen[result] = best
    return chosen | _numbered_namesakes(chosen)


def _numbered_namesakes(chosen: Mapping[NamedFile, _Claim]) -> dict[NamedFile, _Claim]:
    """`0_E` and `0~2_E` are of `a/0` and `b/0`, provided that there is one for each."""
    groups = defaultdict(list)
    for result, claim in chosen.items():
        if len(claim.targets) > 1 and claim.suffix.endswith("_e"):
            number = _OUR_NAMESAKE.search(claim.suffix)
            groups[claim.targets].append((int(number[1]) if number else 1, result))
    return {
        result: _Claim((targets[number - 1],), chosen[result].suffix)
        for targets, group in groups.items()
        if sorted(number for number, _ in group) == list(range(1, len(targets) + 1))
        for number, result in group
    }
