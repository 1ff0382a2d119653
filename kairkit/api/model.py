"""A trained model as a function."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kairkit.api.guest import brief_visit
from kairkit.core.errors import InputError

if TYPE_CHECKING:
    from kairkit.bridge import ModelBase


class Model:
    """What `kairkit.load` returns. Call it with an array, a PIL image, a tensor or a path.

    A restorer gives back the same kind and type, with the pixels of `main_test.py --input`; one of video
    takes and gives a clip's frames. A classifier gives a `Label`, an encoder its features, and a grounding model,
    which also takes the phrase, a `Box`.
    """

    def __init__(self, task: ModelBase) -> None:
        self.task = task
        self.weights = Path(task.opt["path"]["pretrained_netG"]).absolute()
        self._turn = threading.Lock()  # a task keeps its batch in its attributes
        self._predict: Callable[..., Any] | None = None
        try:
            self._predict = _predictor(task)
        except InputError as error:  # `task` is of use all the same
            self._refusal = str(error)

    def __call__(self, image: Any, query: str | None = None) -> Any:
        with self._turn, brief_visit(), self.task.evaluating():
            if self._predict is None:
                raise InputError(self._refusal)
            if query is None:
                return self._predict(image)
            if not isinstance(query, str):
                raise InputError(f"query: should be one phrase, not a {type(query).__name__}.")
            if "query" not in inspect.signature(self._predict).parameters:
                raise InputError(f"{type(self.task).__name__} takes no query.")
            return self._predict(image, query=query)

    def __repr__(self) -> str:
        return f"<kairkit.Model: {type(self.task).__name__} from {self.weights}>"


def _predictor(task: ModelBase) -> Callable[..., Any]:
    last = next(kind for kind in type(task).__mro__ if {"predict", "in_memory_predictor"} & vars(kind).keys())
    if "in_memory_predictor" not in vars(last):  # the inherited one would differ from `--input` without a word
        raise InputError(f"{last.__name__} has its own predict() for files. Give it an in_memory_predictor() as well.")
    return task.in_memory_predictor()
