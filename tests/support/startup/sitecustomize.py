"""Run by every Python that a test starts. The collector's passes over torch take a quarter of a short process."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
