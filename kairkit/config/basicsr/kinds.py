"""What each `model_type` does."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    name: str
    is_gan: bool = False
    is_relativistic: bool = False
    degrades: bool = False
    """It makes its inputs as Real-ESRGAN does."""
    pads: bool = False
    """It mirrors a test input to a multiple of the network's `window_size`."""
    is_nafnets: bool = False


KINDS = {
    kind.name: kind
    for kind in (
        Kind("SRModel"),
        Kind("SwinIRModel", pads=True),
        Kind("HATModel", pads=True),
        Kind("SRGANModel", is_gan=True),
        Kind("ESRGANModel", is_gan=True, is_relativistic=True),
        Kind("RealESRNetModel", degrades=True),
        Kind("RealESRGANModel", is_gan=True, degrades=True),
        Kind("RealHATMSEModel", degrades=True, pads=True),
        Kind("RealHATGANModel", is_gan=True, degrades=True, pads=True),
        Kind("ImageRestorationModel", is_nafnets=True),
    )
}
