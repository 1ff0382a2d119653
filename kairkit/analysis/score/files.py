"""From a folder of results and one of targets to the images that are scored, and the files that are left over."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kairkit.analysis.score.pairing import (
    Pairing,
    beside_targets,
    is_usual,
    pair_results,
    picture_name,
    scales_in,
    split_folder,
)
from kairkit.core.errors import InputError, some
from kairkit.media.imageio import file_of, image_size, open_image
from kairkit.media.listing import pages_of_files
from kairkit.media.naming import NamedFile, named_files

_PAGE_MARK = re.compile(r"#\d+(?:_e)?$", re.IGNORECASE)
_MOST_NAMED = 20

logger = logging.getLogger("train")


class Sample(NamedTuple):
    name: str
    result: str
    target: str | None


@dataclass(frozen=True)
class Matched:
    source: str
    samples: list[Sample]
    n_channels: int
    missing: list[str] = field(default_factory=list)
    """The targets that are not scored, with the ambiguous ones."""
    ambiguous: list[dict[str, Any]] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)

    def faults(self) -> Iterator[str]:
        doubtful = {entry["target"] for entry in self.ambiguous}
        if lacking := [name for name in self.missing if name not in doubtful]:
            yield f"Targets without a result: {some(lacking, _MOST_NAMED)}."
        if self.ambiguous:
            rivals = (f"{entry['target']} ({some(entry['results'])})" for entry in self.ambiguous)
            yield (
                f"Ambiguous, as a target has several results or shares one: {some(rivals, _MOST_NAMED)}. "
                "Choose with --suffix, or name a subfolder."
            )
        if self.strays:
            yield f"Results without a target: {some(self.strays, _MOST_NAMED)}."


def list_alone(source: str, n_channels: int | None, suffix: str | None, is_compared: bool) -> Matched:
    """Results without targets. If they are compared with other folders', they go by names that those share."""
    files = [file for file in named_files(source) if file.stem.lower().endswith((suffix or "").lower())]
    if not files:
        raise InputError(f"No image in {source} has a name that ends in {suffix}.")
    n_channels = n_channels or _bands_of(files)
    pages = _as_pages(files, n_channels)
    samples = [Sample(picture_name(page) if is_compared else _name(page), page.path, None) for page in pages]
    return Matched(source, samples, n_channels)


def match(source: str, root: str, n_channels: int | None, suffix: str | None, scale: int) -> Matched:
    results, targets = _separated(source, root, suffix)
    if os.path.isfile(source) and os.path.isfile(root):
        pairing = Pairing({targets[0]: results[0]})
    else:
        pairing = pair_results(results, targets, suffix)
    if pairing.missing and (pages := [file for file in pairing.strays if _PAGE_MARK.search(file.stem)]):
        n_channels = n_channels or _bands_of(pages)  # `main_test.py --output` writes a file for each page
        lacking = set(pairing.missing)
        targets = [*(file for file in targets if file not in lacking), *_as_pages(pairing.missing, n_channels)]
        pairing = pair_results(results, targets, suffix)
    n_channels = n_channels or _bands_of([*pairing.pairs.values()])
    matched = Matched(
        source,
        list(_samples(pairing, n_channels)),
        n_channels,
        [_name(target) for target in targets if target not in pairing.pairs],
        [{"target": _name(target), "results": [*map(_name, own)]} for target, own in pairing.ambiguous.items()],
        [*map(_name, pairing.strays)],
    )
    if not matched.samples:
        rule = "A result is named as its target, with any suffix. If that is a number or the like, give --suffix."
        lines = [f"Nothing in {source} pairs with {root}.", *matched.faults(), *[rule] * (not matched.ambiguous)]
        raise InputError("\n  ".join(lines))
    _announce_suffixes(source, [f"{own}{suffix or ''}" for own, _ in pairing.suffixes.most_common()], scale)
    return matched


def _separated(source: str, root: str, suffix: str | None) -> tuple[list[NamedFile], list[NamedFile]]:
    """The results and the targets, where one folder may lie in the other or be the other."""
    results, targets = named_files(source), named_files(root)
    real_source, real_root = Path(os.path.realpath(source)), Path(os.path.realpath(root))
    if os.path.samefile(source, root):
        if sides := split_folder(targets, suffix):
            logger.info(f"{source} holds both sides. The results are {some(map(_name, sides[0]), 3)}.")
            return sides
        logger.warning(f"{source} is both the results and the targets, so each image is scored against itself.")
        return results, targets
    if real_root in real_source.parents:
        targets = _outside(real_source, targets) or targets
    elif real_source in real_root.parents:
        results = _outside(real_root, results) or results
    if others := dict.fromkeys(beside_targets(targets)):
        logger.info(f"Passed over in {root}, as each lies beside its target: {some(map(_name, others), 3)}.")
    return results, [file for file in targets if file not in others]


def _outside(inner: Path, files: Sequence[NamedFile]) -> list[NamedFile]:
    return [file for file in files if not Path(os.path.realpath(file.path)).is_relative_to(inner)]


def _bands_of(results: Sequence[NamedFile]) -> int:
    """Those of the results, as a network's `n_channels` would be. One colour image makes all of them RGB."""
    bands = set()
    for file in results:
        with suppress(InputError), open_image(file.path) as image:  # a damaged one is named when it is read
            bands.add(image.series[0].bands - image.series[0].has_alpha)
        if 3 in bands:
            return 3
    return max(bands, default=3)


def _as_pages(files: Sequence[NamedFile], n_channels: int) -> list[NamedFile]:
    stacks = pages_of_files([file.path for file in files], n_channels)
    return [_page_of(file, page) for file, pages in zip(files, stacks) for page in pages]


def _page_of(file: NamedFile, page: str) -> NamedFile:
    return file._replace(path=page, stem=unicodedata.normalize("NFC", Path(page).stem))


def _samples(pairing: Pairing, n_channels: int) -> Iterator[Sample]:
    """Stacks are paired page by page."""
    whole = [file.path for pair in pairing.pairs.items() for file in pair if file.path == file_of(file.path)]
    pages = dict(zip(whole, pages_of_files(whole, n_channels)))
    for target, result in pairing.pairs.items():
        pages_H, pages_E = (pages.get(file.path, [file.path]) for file in (target, result))
        if len(pages_H) != len(pages_E):
            for own in (pages_H, pages_E):
                image_size(own[0], n_channels)  # a file that does not open has one page, and a better message
            raise InputError(
                f"{result.path} has {len(pages_E):,} pages and its target {target.path} has {len(pages_H):,}, "
                f"with n_channels {n_channels}. Stacks are scored page by page, so they need as many."
            )
        yield from (Sample(_name(target._replace(path=H)), E, H) for H, E in zip(pages_H, pages_E))


def _name(file: NamedFile) -> str:
    return "/".join((*file.folders, os.path.basename(file.path)))


def _announce_suffixes(source: str, suffixes: Sequence[str], scale: int) -> None:
    if len(suffixes) > 1:
        shown = some(f'"{suffix}"' for suffix in suffixes)
        logger.warning(f"{source}: the results have several suffixes, {shown}. Are they all of one method?")
    elif suffixes and not is_usual(suffixes[0]):
        logger.info(f'{source}: "{suffixes[0]}" is taken for the suffix that the tool adds to each name.')
    if (named := scales_in(" ".join(suffixes))) and scale not in named:
        logger.warning(f"{source}: the names say x{min(named)}, but the scale is {scale}. Give --scale {min(named)}?")
