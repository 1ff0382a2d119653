"""What an image-to-image network accepts and returns, stated as data in its `limits` attribute."""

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


def limits_of(network: object) -> Limits:
    """A bare network's limits. One that states none is taken to accept any size."""
    limits = getattr(network, "limits", None)
    return limits if isinstance(limits, Limits) else Limits()
