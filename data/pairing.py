"""Which input belongs to which target, and whether their sizes agree."""

import logging
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain
from typing import Literal

from kairkit.core.errors import InputError, some
from kairkit.core.folders import suffix_of
from kairkit.media.imageio import file_of, image_size
from kairkit.media.naming import NamedFile, named_files, without_last_marker, without_markers, without_scale
from kairkit.media.naming import side_of as side_of

PairBy = Literal["name", "position"]

logger = logging.getLogger("train")


def list_pairs(
    roots_H: str | Sequence[str],
    roots_L: str | Sequence[str],
    pair_by: PairBy = "name",
    template: str | None = None,
    subfolders: bool = True,
) -> tuple[list[str], list[str]]:
    """The targets in their usual order, and the input of each. Without a template, every file must have one partner."""
    targets, inputs = named_files(roots_H, subfolders), named_files(roots_L, subfolders)
    if template:
        return _match_template(targets, inputs, template)
    targets, inputs = _separate(targets, inputs)
    if pair_by == "name":
        inputs = _match_names(targets, inputs)
    elif len(targets) != len(inputs):
        raise InputError(
            f"dataroot_H ({roots_H}) has {len(targets):,} images and dataroot_L ({roots_L}) has {len(inputs):,}. "
            'Pairing by position needs as many in each; "pair_by": "name" lists those without a partner.'
        )
    return [file.path for file in targets], [file.path for file in inputs]


def pair_names(targets: Sequence[str], inputs: Sequence[str]) -> list[str] | None:
    """For names without endings, such as `day/city`: the inputs in the targets' order, if each has one partner."""
    sides = (
        [NamedFile(name, 0, tuple(name.split("/")[:-1]), name.split("/")[-1]) for name in names]
        for names in (targets, inputs)
    )
    try:
        return [file.path for file in _match_names(*sides)]
    except InputError:
        return None


def pair_pages(targets: Sequence[Sequence[str]], inputs: Sequence[Sequence[str]]) -> tuple[list[str], list[str]]:
    """From the pages of each pair of files, the pairs of pages."""
    for target, source in zip(targets, inputs):
        if len(target) != len(source):
            for pages in (target, source):
                image_size(pages[0])  # a file that does not open has one page, and a better message
            raise InputError(
                f"{file_of(target[0])} has {len(target):,} pages and its input {file_of(source[0])} has "
                f"{len(source):,}. Stacks are paired page by page, so they need as many."
            )
    return [*chain(*targets)], [*chain(*inputs)]


def common_size(
    path_H: str, size_H: tuple[int, int], path_L: str, size_L: tuple[int, int], scale: int, trim: bool = False
) -> tuple[int, int]:
    """The size of the part of L that H covers. Refuses sizes that differ from the scale by more than rounding.

    With `trim`, H may be larger by any amount that does not make another whole scale.
    """
    if not (_agree(size_H, size_L, scale) or (trim and _only_larger(size_H, size_L, scale))):
        raise InputError(
            f"{path_H} is {size_H[1]}x{size_H[0]} and its input {path_L} is {size_L[1]}x{size_L[0]}, "
            f"which does not fit scale {scale}. {_diagnose(size_H, size_L)}"
        )
    return min(size_L[0], size_H[0] // scale), min(size_L[1], size_H[1] // scale)


def _agree(size_H: tuple[int, int], size_L: tuple[int, int], scale: int) -> bool:
    def side_agrees(high: int, low: int) -> bool:
        cut_to_12 = scale > 1 and low * scale == high - high % 12  # benchmark sets do this to serve x2, x3 and x4
        rounded = abs(high - low * scale) <= max(scale - 1, 3)
        return (cut_to_12 or rounded) and (round(high / low) == scale or abs(high - low * scale) < scale)

    return all(map(side_agrees, size_H, size_L))


def _only_larger(size_H: tuple[int, int], size_L: tuple[int, int], scale: int) -> bool:
    covers = all(high >= low * scale for high, low in zip(size_H, size_L))
    return covers and not _agree(size_H, size_L, round(size_H[0] / size_L[0]))


def _diagnose(size_H: tuple[int, int], size_L: tuple[int, int]) -> str:
    scale, inverse = round(size_H[0] / size_L[0]), round(size_L[0] / size_H[0])
    if scale == 1 and _agree(size_H, size_L, 1):
        return 'The sizes imply scale 1: set "scale": 1 and dataset_type "plain", or name the folder of smaller inputs.'
    if scale > 1 and _agree(size_H, size_L, scale):
        return f'The sizes imply scale {scale}: set "scale": {scale} and dataset_type "sr", or name another dataroot_L.'
    if inverse > 1 and _agree(size_L, size_H, inverse):
        return f"The input is {inverse} times as large as its target: are dataroot_H and dataroot_L swapped?"
    return "The sizes imply no whole scale: is one of the two turned, cropped or another picture?"


def _separate(targets: list[NamedFile], inputs: list[NamedFile]) -> tuple[list[NamedFile], list[NamedFile]]:
    """Give each file one side where the two roots overlap. Otherwise it would pair with itself."""
    places_H, places_L = ([os.path.abspath(file.path) for file in files] for files in (targets, inputs))
    shared = set(places_H) & set(places_L)
    if not shared:
        return targets, inputs
    only_H = [file for file, place in zip(targets, places_H) if place not in shared]
    only_L = [file for file, place in zip(inputs, places_L) if place not in shared]
    if only_H or only_L:  # one folder lies inside the other
        return only_H or targets, only_L or inputs

    sides = [side_of("/".join((*file.folders, file.stem))) for file in targets]
    if len(set(sides)) == 1:
        logger.warning("dataroot_H and dataroot_L hold the same files, so each image is its own input.")
        return targets, inputs
    unmarked = "L" if "L" not in sides else "H" if "H" not in sides else None  # a.png beside a_noisy.png is clean
    if unmarked is None and None in sides:
        unknown = some(file.path for file, side in zip(targets, sides) if side is None)
        raise InputError(
            f"dataroot_H and dataroot_L are one folder, and these names do not say whether the file is a target "
            f"(such as a_gt.png) or an input (a_noisy.png): {unknown}. Rename them, or use two folders."
        )
    return (
        [file for file, side in zip(targets, sides) if (side or unmarked) == "H"],
        [file for file, side in zip(targets, sides) if (side or unmarked) == "L"],
    )


def _as_is(name: str) -> str:
    return name


def _readings(
    targets: list[NamedFile], inputs: list[NamedFile]
) -> Iterator[tuple[Sequence[Hashable], Sequence[Hashable]]]:
    """A key for each target and each input, under ever looser readings of their names."""
    rules: list[tuple[Callable[[str], str], Callable[[str], str]]] = [
        (_as_is, _as_is),
        (str.lower, without_scale),
        (str.lower, without_last_marker),
        (without_last_marker, without_last_marker),
        (without_markers, without_markers),
    ]
    for rule_H, rule_L in rules:
        keys_H, keys_L = _keys(targets, rule_H), _keys(inputs, rule_L)
        for start in range(3):  # with root and folders, with folders, by name alone
            yield [key[start:] for key in keys_H], [key[start:] for key in keys_L]


def _keys(files: list[NamedFile], rule: Callable[[str], str]) -> list[tuple[int, tuple[str, ...], str]]:
    folders = {parts: tuple(filter(None, map(rule, parts))) for parts in {file.folders for file in files}}
    return [(file.root, folders[file.folders], rule(file.stem)) for file in files]


def _match_names(targets: list[NamedFile], inputs: list[NamedFile]) -> list[NamedFile]:
    """The inputs in the targets' order. One reading must pair all files, so no leftovers are joined by chance."""
    best: tuple[int, Sequence[Hashable], Sequence[Hashable]] = (-1, [], [])
    for keys_H, keys_L in _readings(targets, inputs):
        by_key = dict(zip(keys_L, inputs))
        matched = len(by_key.keys() & set(keys_H))
        if matched == len(targets) == len(inputs):
            return [by_key[key] for key in keys_H]
        if matched > best[0]:
            best = matched, keys_H, keys_L
    _, keys_H, keys_L = best
    lines = [
        "dataroot_H and dataroot_L do not pair up by name.",
        *_unpaired("dataroot_H", targets, keys_H, set(keys_L)),
        *_unpaired("dataroot_L", inputs, keys_L, set(keys_H)),
        "Add, remove or rename files so that each has one partner. If the names are unrelated and the two folders "
        'sort alike, set "pair_by": "position", which is how KAIR pairs them.',
    ]
    raise InputError("\n".join(lines))


def _match_template(targets: list[NamedFile], inputs: list[NamedFile], template: str) -> tuple[list[str], list[str]]:
    """An input lies in its target's subfolder. Of several endings, the target's own counts."""
    by_name = defaultdict(list)
    for file in inputs:
        by_name[file.folders, file.stem].append(file)
    pairs, template = {}, unicodedata.normalize("NFC", template)
    for target in targets:
        found = by_name[target.folders, template.replace("{}", target.stem)]
        found = [file for file in found if file.root == target.root] or found
        pairs[target.path] = [file for file in found if suffix_of(file.path) == suffix_of(target.path)] or found
    if template != "{}":  # both sides may share a folder
        taken = {os.path.abspath(file.path) for found in pairs.values() for file in found}
        pairs = {path: found for path, found in pairs.items() if os.path.abspath(path) not in taken}
    if unpaired := [path for path, found in pairs.items() if len(found) != 1]:
        raise InputError(
            f'By filename_tmpl "{template}", dataroot_L has no input, or several, for {some(unpaired)}. '
            f"It holds {some((file.path for file in inputs), 2)}."
        )
    return list(pairs), [file.path for (file,) in pairs.values()]


def _unpaired(side: str, files: list[NamedFile], keys: Sequence[Hashable], others: set[Hashable]) -> Iterator[str]:
    counts = Counter(keys)
    if orphans := [file.path for file, key in zip(files, keys) if key not in others]:
        yield f"  In {side} without a partner: {some(orphans, 20)}"
    rivals = sorted((str(key), file.path) for file, key in zip(files, keys) if key in others and counts[key] > 1)
    if rivals:
        yield f"  In {side} with the same partner: {some((path for _, path in rivals), 20)}"
