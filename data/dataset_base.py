"""What every dataset that reads files shares: the cache, unreadable files, notices and the checks."""

import logging
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
import PIL
import pydantic
from torch.utils.data import Dataset

from kairkit.config.run_options import DataRangeOption
from kairkit.config.schema import Options
from kairkit.core.cache import cached_array, file_key
from kairkit.core.errors import InputError
from kairkit.media.arrays import to_float
from kairkit.media.color import rgb2ycbcr
from kairkit.media.depth import SAMPLE_KEY, DataRange, Depth, Unsuited
from kairkit.media.imageio import file_of, image_size, read_image, stored_type
from kairkit.media.listing import is_first_edition, list_images, pages_of_files
from kairkit.media.lmdb import stored_in

Sample = dict[str, Any]
Size = tuple[int, int]
"""Height and width."""

_T = TypeVar("_T")

_NOTICES = 10
_DIM = 2**14
_WORTH_CACHING_BYTES = 16_384  # a smaller image is decoded about as fast as its entry is mapped
# Raise the number when `read_image` comes to give other pixels.
_DECODER = f"image 2, Pillow {PIL.__version__}"

logger = logging.getLogger("train")


def _as_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_text(item) for item in value]
    return str(value) if isinstance(value, Path) else value


Roots = Annotated[str | list[str], pydantic.BeforeValidator(_as_text)]
"""One folder or several."""


class UnreadableFile(InputError):
    """A file that cannot be decoded: the one fault that `skip_unreadable` passes over."""


def decode_image(path: str, n_channels: int | None = 3, data_range: DataRange = None, luma: bool = False) -> np.ndarray:
    """`read_image` through the cache, or with `luma` the unrounded Y of its colours. The array is read-only."""

    def decode() -> np.ndarray:
        image = reading(read_image, path, 3 if luma else n_channels, data_range)
        return rgb2ycbcr(to_float(image))[..., None] if luma else image

    name, holder = file_of(path), stored_in(file_of(path))
    try:
        key = f"{_DECODER}|{'Y' if luma else n_channels}|{data_range}|{getattr(path, 'number', 0)}|{file_key(holder)}"
        key += "" if holder == name else f"|{name}"
    except OSError as error:
        raise UnreadableFile(f"Cannot read {path}: {error.strerror}.") from None
    return cached_array(key, decode, min_bytes=_WORTH_CACHING_BYTES)


class FileOptions(Options):
    unused_keys = frozenset({"scale", "n_channels", "use_flip", "use_rot"})

    phase: str = "test"
    """`train` gives random training samples, and anything else test samples. Taken from the block's name."""
    data_range: DataRangeOption = None
    """White, or [black, white], in files of more than 8 bits. Taken from the top level."""
    skip_unreadable: bool = False
    """Name a file that cannot be decoded and go on without it, instead of stopping."""

    @property
    def training(self) -> bool:
        return self.phase == "train"


class LumaOptions(Options):
    luma: bool = False
    """With `n_channels` 1: read the unrounded Y of YCbCr, from 16 to 235, in place of grey."""

    @pydantic.model_validator(mode="after")
    def _has_one_channel(self) -> "LumaOptions":
        if self.luma and getattr(self, "n_channels", 1) != 1:
            raise ValueError("luma: gives one channel, so n_channels must be 1")
        return self


class FileDataset(Dataset[Sample], ABC):
    """A list of items, each made of one or more files.

    A subclass lists its items and keeps those of `usable_items()`. It defines `n_items`, `files` and `make_sample`,
    and `inspect` if sizes can be wrong. Training samples draw from the global generators alone.
    """

    Options: ClassVar[type[FileOptions]] = FileOptions
    n_channels: int | None = 3
    """Images are read with this many channels. None keeps what the file has."""
    cuts_patches: ClassVar[bool] = False
    """Whether a training sample is a random part of its item, so that `dataloader_reuse` may take many."""
    indices_per_image = 1
    """So many indices in a row are cut from the same item."""
    n_surveyed = 1000
    """The items whose headers are read at the start."""
    _depth_is_unseen = True
    _kept: Mapping[int, list[np.ndarray] | None] = {}

    def __init__(self, opt: Mapping[str, Any]) -> None:
        self.opt = opt
        self.options: Any = self.Options.read(opt, where=f"datasets.{opt.get('phase') or 'test'}")
        self.training: bool = self.options.training
        self._noticed: set[str] = set()
        declared = (kind.model_fields["data_range"].description for kind in (self.Options, FileOptions))
        self._data_range = self.options.data_range if len(set(declared)) == 1 else None  # else it is a subclass's own
        self._scores_at_8_bits = is_first_edition()

    @property
    @abstractmethod
    def n_items(self) -> int: ...

    @abstractmethod
    def files(self, item: int) -> Sequence[str]:
        """The paths that an item is made of."""

    @abstractmethod
    def make_sample(self, item: int, images: list[np.ndarray]) -> Sample:
        """A sample from the item's decoded files, which are read-only."""

    def files_to_decode(self, item: int) -> Sequence[str]:
        """Those that `make_sample` gets, if a sample also takes files of other items."""
        return self.files(item)

    def inspect(self, item: int, sizes: list[Size]) -> str | None:
        """Raise InputError if an item of these sizes cannot be used. Return a notice if it needs one."""
        return None

    @property
    def read_channels(self) -> int | None:
        return self.n_channels

    def decode(self, path: str) -> np.ndarray:
        """A file's contents, height and width first. Raises UnreadableFile."""
        luma = isinstance(self.options, LumaOptions) and self.options.luma
        return decode_image(path, self.read_channels, self._data_range, luma)

    def decode_all(self, paths: Sequence[str]) -> list[np.ndarray]:
        return [self.decode(path) for path in paths]

    def measure(self, path: str) -> Size:
        """A file's size, from its header."""
        return reading(image_size, path, self.read_channels)

    def pages_of(self, paths: Sequence[str]) -> list[Sequence[str]]:
        """For each file its pages. A `decode` from outside kairkit may open what it gets, so it gets whole files."""
        if not type(self).decode.__module__.startswith(f"{__package__}."):
            return [(path,) for path in paths]
        return pages_of_files(paths, self.read_channels)

    def list_pages(self, roots: str | Sequence[str]) -> list[str]:
        """The images under `roots`, each page of a stack as one."""
        return self.all_pages(list_images(roots))

    def all_pages(self, paths: Sequence[str]) -> list[str]:
        return [page for pages in self.pages_of(paths) for page in pages]

    def depth_of(self, path: str, image: np.ndarray) -> Sample:
        """What a test sample needs in order to be scored and saved at the depth of this file, decoded as `image`."""
        if self.training or self._scores_at_8_bits or image.dtype == np.uint8:
            return {}
        dtype = image.dtype
        if dtype.kind == "f":
            with suppress(InputError):  # a format of the subclass's own
                dtype = stored_type(path, self.read_channels)
        return {} if dtype == np.uint8 else {SAMPLE_KEY: Depth.of(dtype, self._data_range).text}

    def __len__(self) -> int:
        return self.n_items

    def __getitem__(self, index: int) -> Sample:
        return self.make_sample(*self.load(range(self.n_items)[index]))

    def item_of(self, index: int) -> int:
        return index % self.n_items

    def keep_decoded(self, indices: Iterable[int]) -> None:
        """From now on, these samples' files stay in memory once they are decoded, and no others."""
        self._kept = {item: self._kept.get(item) for item in map(self.item_of, indices)}

    def decode_ahead(self, index: int) -> None:
        with suppress(InputError):  # its sample will meet the fault again, in its turn
            self._decode_files(self.item_of(index))

    def load(self, item: int) -> tuple[int, list[np.ndarray]]:
        """The item and its decoded files. In training, `skip_unreadable` may put a random other item in its place."""
        images = self._decode_item(item, skip=self.training)
        if images is None:
            item, images = self._stand_in()
        if notice := self.inspect(item, [image.shape[:2] for image in images]):
            self._notice(notice)
        if self._depth_is_unseen and images and images[0].dtype == np.uint16:
            self._depth_is_unseen = False
            if (greatest := int(images[0].max())) < _DIM:
                self._notice(
                    f"{self.files(item)[0]} has 16 bits and no value above {greatest:,}. If all your data is so dark, "
                    "set data_range to its white, such as 4095 for 12 bits."
                )
        return item, images

    def usable_items(self) -> Sequence[int]:
        """The items to keep. A test set that skips files must know them now, so that each other counts once."""
        items = range(self.n_items)
        if self.training or not self.options.skip_unreadable:
            return items
        usable = [item for item in items if self._decode_item(item, skip=True) is not None]
        if not usable:
            raise self._nothing_readable()
        return usable

    def surveyed_items(self) -> Iterable[int]:
        return even_spread(range(self.n_items), self.n_surveyed)

    def survey(self) -> None:
        """Stop at the faults that headers show. Of a large set only an even spread is read, to start quickly."""
        faults = self._faults(self.surveyed_items(), self.measure, self._notice)
        if len(faults) > _NOTICES:
            faults[_NOTICES:] = [f"And {len(faults) - _NOTICES:,} more. --check lists them all."]
        if faults:
            raise InputError("\n".join(faults))

    def check(self) -> list[str]:
        """Decode every file. Returns a line for each fault that would stop a run, and logs every notice."""
        return self._faults(range(self.n_items), lambda path: self.decode(path).shape[:2], logger.warning)

    def _faults(self, items: Iterable[int], size_of: Callable[[str], Size], notify: Callable[[str], None]) -> list[str]:
        faults = []
        for item in items:
            paths, sizes = self.files(item), []
            for path in paths:
                try:
                    sizes.append(size_of(path))
                except UnreadableFile as error:
                    if self.options.skip_unreadable:
                        notify(_skipping(error))
                    else:
                        faults.append(_stopping(error))
                except Unsuited as error:
                    faults.append(str(error))
            try:
                if len(sizes) == len(paths) and (notice := self.inspect(item, sizes)):
                    notify(notice)
            except InputError as error:
                faults.append(str(error))
        return list(dict.fromkeys(faults))

    def _decode_files(self, item: int) -> list[np.ndarray]:
        if item not in self._kept:
            return self.decode_all(self.files_to_decode(item))
        if (images := self._kept[item]) is None:
            images = [_read_only(image) for image in self.decode_all(self.files_to_decode(item))]
            self._kept = {**self._kept, item: images}
        return list(images)

    def _decode_item(self, item: int, skip: bool) -> list[np.ndarray] | None:
        return self._unless_unreadable(lambda: self._decode_files(item), skip)

    def _unless_unreadable(self, read: Callable[[], _T], skip: bool = True) -> _T | None:
        try:
            return read()
        except UnreadableFile as error:
            if not self.options.skip_unreadable:
                raise InputError(_stopping(error)) from None
            if not skip:
                raise
            self._notice(_skipping(error), always=True)
            return None

    def _stand_in(self) -> tuple[int, list[np.ndarray]]:
        # One draw from the sample's own stream, so the choice is the same in any worker.
        first = random.randrange(self.n_items)
        for offset in range(self.n_items):
            item = (first + offset) % self.n_items
            if (images := self._decode_item(item, skip=True)) is not None:
                return item, images
        raise self._nothing_readable()

    def _nothing_readable(self) -> InputError:
        return InputError(f"No file of this dataset can be read; the first is {self.files(0)[0]}. Check the folder.")

    def _notice(self, text: str, always: bool = False) -> None:
        """Log a text once, and only so many of them."""
        if text not in self._noticed and (always or len(self._noticed) < _NOTICES):
            self._noticed.add(text)
            logger.warning(text)
            if len(self._noticed) == _NOTICES:
                logger.warning("More files may need such a notice. --check lists them all.")


def even_spread(values: Sequence[_T], most: int) -> Sequence[_T]:
    return values[:: -(-len(values) // most) or 1]


def reading(read: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return read(*arguments)
    except Unsuited:  # the options are at fault, and skipping would leave out a part of the data
        raise
    except InputError as error:
        raise UnreadableFile(str(error)) from None


def _read_only(image: np.ndarray) -> np.ndarray:
    """A subclass's own `decode` may give arrays that one sample could otherwise change for the next."""
    view = image.view()
    view.flags.writeable = False
    return view


def _stopping(error: UnreadableFile) -> str:
    return f'{error} To go on without it, set "skip_unreadable": true in its dataset block.'


def _skipping(error: UnreadableFile) -> str:
    return f"Skipped: {error}"
