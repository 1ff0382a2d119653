"""For code that was written before NumPy 1.24 and 2.0 dropped some second names."""


def restore_dropped_names() -> None:
    """Each means what it always did."""
    import numpy as np

    builtins = {kind.__name__: kind for kind in (int, float, complex, object, str)}
    vars(np).update(builtins, float_=np.float64, Inf=np.inf, NaN=np.nan)
