"""Which files a restoration dataset takes, from folders or from a list, and how it reads and turns them."""

import logging
import os
from collections.abc import Sequence

from kairkit.config.schema import Options
from kairkit.core.errors import InputError, some
from kairkit.media.listing import READ_SUFFIXES, list_images
from kairkit.media.lists import Entry, read_list
from kairkit.media.lmdb import stored_in

from .dataset_base import FileOptions, Roots
from .pairing import PairBy, list_pairs, side_of

# The modes of `augment_img`, by `use_hflip` and `use_rot`.
MODES = {(False, False): (0,), (True, False): (0, 4), (False, True): (0, 1, 2, 3), (True, True): tuple(range(8))}

logger = logging.getLogger("train")


class SourceOptions(FileOptions):
    meta_info: str | None = None
    """A text file that lists the images to take, each by its path under the root. A line may also name a pair, as
    `target, input`."""
    subfolders: bool = True
    """Without such a list, search the root's subfolders too."""


class FlipOptions(Options):
    use_hflip: bool | None = None
    """Flip half of the training samples left to right. By default they take all eight orientations."""
    use_rot: bool = True
    """Flip half of them top to bottom, and transpose half. It counts only beside `use_hflip`, as KAIR ignores it."""

    @property
    def flip_modes(self) -> Sequence[int]:
        return MODES[(True, True) if self.use_hflip is None else (self.use_hflip, self.use_rot)]


def list_singles(roots: Roots, options: SourceOptions, side: int = 0) -> list[str]:
    """The files of one side. Of listed pairs, `side` 0 takes the targets and -1 the inputs."""
    if not options.meta_info:
        return list_images(roots, options.subfolders)
    entries = read_list(options.meta_info, READ_SUFFIXES)
    return _found(roots, entries, [[entry.paths[side]] for entry in entries], options)


def list_both(
    roots_H: Roots, roots_L: Roots, options: SourceOptions, pair_by: PairBy, template: str | None
) -> tuple[list[str], list[str]]:
    """The targets, and the input of each."""
    if not options.meta_info:
        return list_pairs(roots_H, roots_L, pair_by, template, options.subfolders)
    entries = read_list(options.meta_info, READ_SUFFIXES)
    targets = _found(roots_H, entries, [entry.paths[:1] for entry in entries], options)
    inputs = _found(roots_L, entries, [_input_names(entry, template or "{}") for entry in entries], options)
    target_of: dict[str, str] = {}
    for entry, target, source in zip(entries, targets, inputs):
        if len(entry.paths) == 1 and (other := target_of.setdefault(source, target)) != target:
            raise InputError(
                f"{options.meta_info}, line {entry.line}: {target} and {other} would both get the input {source}. "
                "Name each pair on its line, as `target, input`."
            )
    if all(os.path.abspath(target) == os.path.abspath(source) for target, source in zip(targets, inputs)):
        logger.warning(f"{options.meta_info} gives the same files for both sides, so each image is its own input.")
    if [side_of(os.path.splitext(path)[0]) for path in entries[0].paths] == ["L", "H"]:
        logger.warning(f"{options.meta_info} seems to name each input first, but the first counts as the target.")
    return targets, inputs


def _input_names(entry: Entry, template: str) -> Sequence[str]:
    """Unless it is listed, an input lies directly in its root, or else in its target's subfolder."""
    if len(entry.paths) > 1:
        return entry.paths[1:]
    folder, name = os.path.split(entry.paths[0])
    stem, ending = os.path.splitext(name)
    name = template.replace("{}", stem) + ending
    return [name, os.path.join(folder, name)] if folder and not os.path.isabs(folder) else [name]


def _found(roots: Roots, entries: Sequence[Entry], names: Sequence[Sequence[str]], options: SourceOptions) -> list[str]:
    """For each entry the first of its names that a root has."""
    roots = [roots] if isinstance(roots, str) else roots
    paths, missing = [], []
    for entry, candidates in zip(entries, names):
        places = [os.path.join(root, name) for name in candidates for root in roots]
        found = next((place for place in places if os.path.isfile(stored_in(place))), None)
        paths.append(found or places[0])
        missing += [f"{places[0]} (line {entry.line})"] * (found is None)
    if missing and not options.skip_unreadable:
        raise InputError(
            f"{len(missing):,} of the {len(entries):,} images of {options.meta_info} are not there: {some(missing, 3)}."
        )
    return paths
