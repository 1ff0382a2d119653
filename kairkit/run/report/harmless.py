"""Nothing that the report needs may end a run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kairkit.core.errors import RunError

logger = logging.getLogger("train")


class Harmless:
    """`with harmless():` swallows every failure, and warns of the first."""

    def __init__(self, consequence: str) -> None:
        self._consequence, self._warned = consequence, False

    @contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # not even a bug here is worth a training
            if not self._warned:
                self._warned = True
                cause = error if isinstance(error, RunError) else f"{error!r}."
                with suppress(RunError):  # on a full disk the log fails too
                    logger.warning(f"{self._consequence}: {cause} The run is not affected.")
