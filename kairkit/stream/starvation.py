"""Noticing that a run waits for images which the cache has no room for."""

import logging
import time
from collections.abc import Iterator
from typing import Any

from kairkit.core.cache import cache_budget
from kairkit.stream.workers import Result

_LEAST_SHARE = 0.2
_LEAST_SECONDS = 0.5

logger = logging.getLogger("train")


def watch_for_starvation(results: Iterator[Result], workers: int, period: int, remedy: str) -> Iterator[Any]:
    """The results' values. Decodes come in bursts, so a run is judged once in a `period` of results.

    The time counts from the first result that did not fit, so starting the workers and filling the cache do not.
    """
    for result in results:
        began = time.perf_counter()
        yield result.value
        if result.uncached_seconds:
            break
    asked, waited, decoding = time.perf_counter(), 0.0, 0.0
    for count, result in enumerate(results, 1):
        now = time.perf_counter()
        waited += now - asked
        decoding += result.uncached_seconds / (workers or 1)
        if count % period == 0 and min(waited, decoding) > max(_LEAST_SHARE * (now - began), _LEAST_SECONDS):
            logger.warning(
                f"The run waits for data {waited / (now - began):.0%} of the time: the training set does not fit the "
                f"cache (KAIRKIT_CACHE_GB is {cache_budget() / 1e9:g}), so images are decoded again and again. {remedy}"
            )
            yield result.value
            break
        yield result.value
        asked = time.perf_counter()
    yield from (result.value for result in results)
