"""Running a command on a project built on KAIR, and holding a run and its weights to the project that made them."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import PureWindowsPath
from typing import Any

from kairkit.core.errors import InputError, some
from kairkit.core.project import KEY, changed_code, project_of
from kairkit.core.project_import import project_open
from kairkit.run.failures import failures_explained

logger = logging.getLogger("train")


@contextmanager
def with_project(opt: Mapping[str, Any]) -> Iterator[None]:
    """Around all that builds or runs a task or a dataset. Without a project it does nothing."""
    if (folder := project_of(opt)) is None:
        yield
        return
    from kairkit.core.cuda_stand_in import standing_in_for_cuda
    from kairkit.core.devices import devices_of_process

    device = devices_of_process(opt.get("gpu_ids"), opt.get("device"))[0]
    with project_open(folder), failures_explained(), standing_in_for_cuda(device):
        yield


def compare_projects(then: Mapping[str, Any], now: Mapping[str, Any], code: Mapping[str, str], run: str) -> list[str]:
    """On a resume, from the options of both starts and the earlier one's `code`. Returns the files that changed.

    A project may move, or be edited. One that has both another name and other code is another project.
    """
    folder, afresh = project_of(now), "or give the new run another `task`."
    if not then.get(KEY):
        if folder:
            raise InputError(f"{run} holds a run that was trained without --project. Leave that out, {afresh}")
        return []
    if folder is None:
        raise InputError(f"{run} holds a run of the project {then[KEY]}. Name its folder with --project, {afresh}")
    files = changed_code(code, folder)
    if files and PureWindowsPath(then[KEY]).name != folder.name:  # it splits at either kind of slash
        raise InputError(
            f"{run} holds a run of the project {then[KEY]}, and {folder} has other code in {some(files)}. "
            f"Name that project, {afresh}"
        )
    if files:
        logger.warning(f"The project's code has changed since the checkpoint, in {some(files)}.")
    return files
