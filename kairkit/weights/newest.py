"""Finding the newest weights in a folder."""

import os
import re

from kairkit.core.errors import InputError
from kairkit.core.files import StrPath


def find_last_checkpoint(
    save_dir: StrPath, net_type: str = "G", pretrained_path: str | None = None
) -> tuple[int, str | None]:
    """The step and path of the newest `<step>_<net_type>.pth`, or `(0, pretrained_path)` if there is none."""
    pattern = re.compile(rf"([0-9]+)_{re.escape(net_type)}\.pth")
    names = os.listdir(save_dir) if os.path.isdir(save_dir) else []
    saved = [(int(match[1]), os.path.join(save_dir, name)) for name in names if (match := pattern.fullmatch(name))]
    return max(saved) if saved else (0, pretrained_path)


def encoder_file(path: StrPath) -> StrPath:
    """The file at `path`, or if that is a run's folder, its newest G."""
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist. Train that encoder first, or name another run or file of weights.")
    if not os.path.isdir(path):
        return path
    for folder in (os.path.join(path, "models"), path):
        if newest := find_last_checkpoint(folder)[1]:
            return newest
    raise InputError(f"{path} holds no checkpoint. Name a run's folder once it has saved one, or a file of weights.")
