"""Whether a result has the size of its target, and if not why."""

from collections.abc import Iterator

from kairkit.core.errors import InputError

Size = tuple[int, int]

_SCALES = (2, 3, 4, 8)
_WINDOWS = (12, 16, 32, 64)


def scored_size(result: str, size_E: Size, target: str, size_H: Size, scale: int) -> Size:
    """The target's height and width, cut to a multiple of the scale. The result may also be uncut."""
    size = _cropped(size_H, scale)
    if 0 in size:
        raise InputError(f"{target} is {_spelt(size_H)}, too small for scale {scale}.")
    if size_E not in (size, size_H):
        cropped = f", or {_spelt(size)} at scale {scale}" * (size != size_H)
        causes = " ".join(_causes(size_E, size_H, scale)) or "Is it cropped, resized or another picture?"
        raise InputError(
            f"{result} is {_spelt(size_E)}, but its target {target} is {_spelt(size_H)}{cropped}. {causes}"
        )
    return size


def _causes(size_E: Size, size_H: Size, scale: int) -> Iterator[str]:
    scales = [factor for factor in _SCALES if size_E == _cropped(size_H, factor)]
    if scales:
        flags = " or ".join(f"--scale {factor}" for factor in scales)
        yield f"That is the target cut to a multiple of a scale: give {flags} if it is super-resolution."
    elif window := next((side for side in _WINDOWS if size_E == _cropped(size_H, side)), None):
        yield f"That is the target cut to a multiple of {window}: if the tool did so, cut the targets likewise."
    wholes = [_cropped(size_H, factor) for factor in ((scale, 1) if scale > 1 else (1, *_SCALES))]
    lacks = [height - size_E[0] for height, width in wholes if height - size_E[0] == width - size_E[1]]
    shrunk, grown = _factor(size_E, size_H), _factor(size_H, size_E)
    if shrunk:
        yield f"It is {shrunk} times smaller: are these the inputs, and not the results?"
    elif grown:
        yield f"It is {grown} times larger: are the targets the small inputs, or the two folders swapped?"
    elif size_E[::-1] in (size_H, wholes[0]):
        yield "It is turned by a quarter: did the tool drop the file's EXIF orientation?"
    elif lack := next((lack for lack in lacks if lack > 0 and lack % 2 == 0), None):
        yield f"A border of {lack // 2} may be shaved off already: save the results whole, as scoring shaves them."
    elif size_E[0] >= size_H[0] and size_E[1] >= size_H[1]:
        yield "The tool may have left its padding on, or had inputs whose size was rounded up."


def _factor(small: Size, large: Size) -> int | None:
    factor = round(large[0] / small[0])
    return factor if factor > 1 and all(abs(b - a * factor) < factor for a, b in zip(small, large)) else None


def _cropped(size: Size, multiple: int) -> Size:
    return size[0] - size[0] % multiple, size[1] - size[1] % multiple


def _spelt(size: Size) -> str:
    return f"{size[1]}x{size[0]}"
