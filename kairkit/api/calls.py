"""`train`, `load`, `test` and `export`. Without arguments, those that are commands read the command line."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from kairkit.api.arguments import Changes, OptionSource, assignments_of, is_one_path, options_of, path_of, paths_of
from kairkit.api.guest import visit
from kairkit.api.model import Model
from kairkit.api.results import Scores, TrainResult
from kairkit.core.errors import InputError, did_you_mean
from kairkit.core.files import StrPath
from kairkit.run.project import with_project

if TYPE_CHECKING:  # in a checkout the scripts lie beside the package
    import main_export
    import main_test
    import main_train
else:
    from kairkit import main_export, main_test, main_train

Format = Literal["fused", "int8", "onnx", "published", "safetensors"]

_ABSENT: Any = object()  # a variable that is None by mistake must not start a command

logger = logging.getLogger("train")


@overload
def train() -> int: ...
@overload
def train(options: OptionSource, changes: Changes | None = None, *, project: StrPath | None = None) -> TrainResult: ...
def train(
    options: OptionSource = _ABSENT, changes: Changes | None = None, *, project: StrPath | None = None
) -> TrainResult | int:
    """Train, or resume the run that these options began.

    Args:
        options: An option file, or a dict of options. A class or a function may stand in place of its name.
        changes: As for `--set`, such as `{"train.total_iter": 1000}`.
        project: As for `--project`: the folder of a project built on KAIR. The other calls take it too.
    """
    if options is _ABSENT and changes is project is None:
        return main_train.main()
    if options is _ABSENT or options is None:
        raise InputError("options: is required: a path or a dict.")
    with visit():
        from kairkit.api.training import train_and_report

        return train_and_report(options, changes, project)


def load(
    weights: StrPath | None = None,
    options: OptionSource | None = None,
    changes: Changes | None = None,
    *,
    project: StrPath | None = None,
) -> Model:
    """A trained model, as a function of an image.

    Args:
        weights: Any file that `main_test.py --model_path` takes. By default the newest of the run in `options`.
        options: Needed if the weights do not describe themselves, or were trained with code of your own.
        changes: Such as `{"test.tile": 256, "test.x8": True}`.
    """
    with visit(), options_of(options, project) as source:
        given = (*source, path_of(weights, "weights"), assignments_of(changes))
        with with_project(opt := main_test.checked_options(*given, scoring=False)):
            return Model(main_test.load_for_input(opt))


@overload
def test() -> int: ...
@overload
def test(
    options: OptionSource | None = None,
    changes: Changes | None = None,
    *,
    weights: StrPath | None = None,
    output: StrPath | None = None,
    project: StrPath | None = None,
) -> Scores: ...
@overload
def test(
    options: OptionSource | None = None,
    changes: Changes | None = None,
    *,
    weights: list[Any] | tuple[StrPath, ...] | None = None,
    all_steps: bool = False,
    output: StrPath | None = None,
    project: StrPath | None = None,
) -> list[Scores]: ...
def test(
    options: OptionSource | None = _ABSENT,
    changes: Changes | None = None,
    *,
    weights: StrPath | Iterable[StrPath] | None = None,
    all_steps: bool = False,
    output: StrPath | None = None,
    project: StrPath | None = None,
) -> Scores | list[Scores] | int:
    """Score a model on the test sets of `options`.

    Args:
        weights: By default the run's newest. A list of them gives a list of scores.
        all_steps: Give a list of scores, for G and E of every step that the run has saved.
        output: A folder for the model's pictures.
    """
    if options is _ABSENT and changes is weights is output is project is None and not all_steps:
        return main_test.main()
    with visit(), options_of(None if options is _ABSENT else options, project) as source:
        from kairkit.analysis.score.weights import require_all_scored, score_all

        paths = [] if weights is None else paths_of(weights, "weights")
        opts = main_test.options_of_each(*source, paths, all_steps, assignments_of(changes))
        board = list(score_all(opts, path_of(output, "output")))
        require_all_scored(board)
    scores = list(map(Scores.of, board))
    return scores[0] if is_one_path(weights) or (weights is None and not all_steps) else scores


vars(test)["__test__"] = False  # or pytest would collect it from the files that import it


@overload
def export() -> int: ...
@overload
def export(
    *,
    format: Format,
    output: StrPath | None = None,
    options: OptionSource,
    changes: Changes | None = None,
    project: StrPath | None = None,
) -> Path: ...
@overload
def export(
    weights: StrPath | None,
    format: Format,
    output: StrPath | None = None,
    *,
    options: OptionSource | None = None,
    changes: Changes | None = None,
    project: StrPath | None = None,
) -> Path: ...
def export(
    weights: StrPath | None = _ABSENT,
    format: Format | None = None,
    output: StrPath | None = None,
    *,
    options: OptionSource | None = None,
    changes: Changes | None = None,
    project: StrPath | None = None,
) -> Path | int:
    """Write a model for deployment, check it against its source, and return the file.

    Args:
        weights: None for the newest of the run in `options`.
        output: By default beside the weights.
        options: As for `load`. `int8` also takes its calibration images from them.
    """
    if weights is _ABSENT and format is output is options is changes is project is None:
        return main_export.main()
    if format not in list(main_export.ENDINGS):
        hint = did_you_mean(str(format), main_export.ENDINGS)
        raise InputError(f"format: should be one of {', '.join(main_export.ENDINGS)}, not {format!r}.{hint}")
    with visit(), options_of(options, project) as given:
        source = path_of(None if weights is _ABSENT else weights, "weights")
        opt = main_export.checked_options(*given, source, assignments_of(changes))
        target = main_export.choose_output(Path(opt["path"]["pretrained_netG"]), str(format), path_of(output, "output"))
        with with_project(opt):
            main_export.export(opt, str(format), target, say=logger.info)
    return target.absolute()
