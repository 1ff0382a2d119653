"""`profile`."""

import os
from collections.abc import Mapping, Sequence

from kairkit.analysis.profile.request import DEFAULT_SECONDS, Request, is_option_file
from kairkit.analysis.profile.result import Profile as Profile
from kairkit.api.arguments import Changes, OptionSource, assignments_of, options_of, path_of
from kairkit.api.guest import visit
from kairkit.config.recipes import Recipes
from kairkit.core.errors import InputError
from kairkit.core.files import StrPath


def profile(
    source: OptionSource | None = None,
    changes: Changes | None = None,
    *,
    options: OptionSource | None = None,
    weights: StrPath | None = None,
    size: int | Sequence[int] | str | None = None,
    frames: int | None = None,
    seconds: float = DEFAULT_SECONDS,
    project: StrPath | None = None,
) -> Profile:
    """What one untiled pass of a network costs: parameters, multiply-adds, activations, time and peak memory.

    Args:
        source: Either of the next two: a dict, a JSON or YAML file or a recipe's name is `options`, and any other
            file `weights`.
        options: Alone, they need neither weights nor data.
        weights: Any file that `main_test.py --model_path` takes, but for ONNX.
        size: A side, or (height, width). By default the task's own, or 256 for a restorer.
        frames: Of a clip or a burst.
        seconds: No timed pass begins after so long. With 0 there is none.
    """
    with visit():
        from kairkit.analysis.profile.measure import profile_of

        request = Request.of(size, frames, seconds)
        if source is not None:
            path = None if isinstance(source, Mapping) else path_of(source, "source", "a path or a dict")
            path = path and Recipes().file_for(path)
            if path is None or is_option_file(path):
                options, twice = path or source, options
            else:
                weights, twice = path, weights
            if twice is not None:
                raise InputError("source: stands for `options` or `weights`, and the same is given by its name too.")
        model_path = path_of(weights, "weights")
        with options_of(options, project) as (layers, opt_path):
            name = os.path.basename(model_path or opt_path or "")
            return profile_of(name, layers, opt_path, model_path, assignments_of(changes), request)
