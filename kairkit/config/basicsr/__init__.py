"""The option files of BasicSR, Real-ESRGAN, HAT and NAFNet, translated into ours. No other code knows their keys."""

from kairkit.config.basicsr.folders import ours_in_place_of, refuse_its_run
from kairkit.config.basicsr.run import recognises, translate

__all__ = ["ours_in_place_of", "recognises", "refuse_its_run", "translate"]
