"""KAIR's `utils_regularizers`: nudges to a layer's weights, for use as `network.apply(regularizer_orth)`."""

from kairkit.optim.regularizers import regularizer_clip, regularizer_orth, regularizer_orth2

__all__ = ["regularizer_clip", "regularizer_orth", "regularizer_orth2"]
