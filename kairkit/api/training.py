"""Training from a call: in this process, or in ranks whose errors come back to it."""

import multiprocessing
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kairkit.api.arguments import Changes, OptionSource, assignments_of, options_of
from kairkit.api.results import TrainResult
from kairkit.core.errors import InputError, RunError
from kairkit.core.files import StrPath
from kairkit.core.logs import log_to_terminal
from kairkit.core.streams import unread_output_forgiven
from kairkit.run.checkpoints import Checkpoints
from kairkit.run.failures import failures_explained
from kairkit.run.launch import launch, work_as_rank
from kairkit.run.report.records import last_scores
from kairkit.run.trained import newest_weights

if TYPE_CHECKING:
    import main_train
else:
    from kairkit import main_train

_STOPPED = (130, 143)


def train_and_report(options: OptionSource, changes: Changes | None, project: StrPath | None = None) -> TrainResult:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise InputError('A spawned process has run this call again. Put it under `if __name__ == "__main__":`.')
    with options_of(options, project) as (layers, name), tempfile.TemporaryDirectory() as mailbox:
        for assignment in assignments_of(changes):
            layers.add_assignment(assignment)
        opt = main_train.checked_options(layers, str(name))
        status = launch(opt, "pytorch", partial(main_train.train, opt), restart=partial(_as_rank, opt, mailbox))
        if status and status not in _STOPPED:
            kind = InputError if status == 2 else RunError
            letters = sorted(Path(mailbox).glob(f"{status}_*"))
            raise kind(
                letters[0].read_text("utf-8") if letters else f"A process of the run ended with status {status}."
            )
    return _result(opt, finished=not status)


def _as_rank(opt: dict[str, Any], mailbox: str) -> int:
    rank = int(os.environ["RANK"])
    try:
        with unread_output_forgiven(), log_to_terminal(quiet=rank > 0), failures_explained():
            return work_as_rank("pytorch", opt, partial(main_train.train, opt))
    except KeyboardInterrupt:
        return 130
    except (InputError, RunError) as error:
        status = 2 if isinstance(error, InputError) else 1
        Path(mailbox, f"{status}_{rank}").write_text(str(error), "utf-8", "backslashreplace")
        return status


def _result(opt: Mapping[str, Any], finished: bool) -> TrainResult:
    folder, weights = Path(opt["path"]["task"]).absolute(), None
    with suppress(InputError):
        weights = Path(newest_weights(opt)).absolute()
    step = max((found.step for found in Checkpoints(folder / "models").sets()), default=0)
    return TrainResult(folder, step, last_scores(folder), finished, weights)
