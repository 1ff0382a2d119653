"""What a restoring network accepts and returns, stated as data in its `limits` attribute."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    in_channels: int | None = None
    """Channels of the input tensor, extra planes such as a noise map included."""
    out_channels: int | None = None
    scale: int | None = None
    """Output size over input size. None if the caller chooses it, or it is not known."""
    multiple: int = 1
    """Height and width must be multiples of this."""
    minimum: int = 1
    """The smallest height and width."""
    grid: int = 1
    """The network strides or cuts windows with this period, so tiles must start on multiples of it."""
    reach: int | None = None
    """Radius of the receptive field in input pixels. None if it is unbounded or not known."""


@dataclass(frozen=True)
class ClipLimits(Limits):
    """Of a network that takes clips, N x T x C x h x w."""

    frames: Limits = Limits()
    """`multiple`, `minimum`, `grid` and `reach` along time."""
    window: tuple[int, int, int] = (1, 1, 1)
    """Frames, rows and columns. The papers' protocol mirrors what it runs whole to multiples of these."""
    interpolates_from: int | None = None
    """The network takes exactly so many frames, and gives only the one that lies midway between them."""

    def __post_init__(self) -> None:
        if not isinstance(self.frames, Limits):
            raise ValueError(
                f"ClipLimits takes frames=Limits(multiple=..., minimum=..., reach=...), not {self.frames!r}"
            )


def limits_of(network: object) -> Limits:
    """A bare network's limits. One that states none is taken to accept any size."""
    limits = getattr(network, "limits", None)
    return limits if isinstance(limits, Limits) else Limits()
