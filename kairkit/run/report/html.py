"""`report.html`: a run on one page that needs no other file. The page's own code is in `page/`."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from kairkit.core.errors import RunError
from kairkit.core.files import discard_partials, patiently
from kairkit.run.evaluation import Result
from kairkit.run.journal import Journal
from kairkit.run.report.curves import Curves
from kairkit.run.report.document import write_page
from kairkit.run.report.gallery import Visuals, gallery
from kairkit.run.report.records import METRICS
from kairkit.run.task import Task

NAME = "report.html"
_FORMAT = 1  # of the page's data, which the next start reads back
_PICTURE_BYTES = 1_500_000
_LONGEST_OPTION = 1000

logger = logging.getLogger("train")


class Report:
    """Touches no file until the first `write`, and turns every failure into a warning."""

    def __init__(self, opt: Mapping[str, Any], task: Task, journal: Journal, step: int, total: int | None) -> None:
        self.path = Path(opt["path"]["task"], NAME)
        self._opt, self._task, self._journal = opt, task, journal
        self._first_step, self._total = step, total
        self._test_sets = [name for name, block in opt["datasets"].items() if block and block.get("phase") != "train"]
        self._curves = Curves(self.path.with_name(METRICS))
        self._galleries: dict[str, dict[str, Any]] = {}
        self._speed: Mapping[str, float] = {}
        self._protocol = ""
        self._taken_over = self._warned = False

    def show(self, step: int, test_set: str, samples: Mapping[str, Visuals], result: Result) -> None:
        """Replace a test set's pictures and tables."""
        with self._harmless():
            if test_set == self._test_sets[0]:
                self._protocol = result.protocol_of(self._task)
            budget = _PICTURE_BYTES // len(self._test_sets)
            self._galleries[test_set] = {"name": test_set, "step": step, **gallery(samples, result, budget)}

    def write(self, step: int, state: str, speed: Mapping[str, float], error: str = "") -> None:
        with self._harmless():
            if not self._taken_over:
                self._take_over()
            if speed.get("steps_per_second"):
                self._speed = speed
            self._curves.catch_up()
            data = {
                "format": _FORMAT,
                "name": self._opt["task"],
                "model": self._opt.get("model"),
                "written": datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %z"),
                "state": state,
                "error": error,
                "step": max(step, self._curves.last_step),
                "total": self._total,
                "speed": self._speed,
                "metric": self._journal.metric,
                "best": list(self._best()),
                "protocol": (self._protocol or self._task.describe_protocol()) if self._test_sets else "",
                "scores": list(self._curves.scores()),
                "training": self._curves.training(),
                "galleries": [self._galleries[name] for name in self._test_sets if name in self._galleries],
                "options": list(_option_groups(self._opt)),
            }
            write_page(self.path, data, ("gallery.js", "page.js"))

    def _best(self) -> Iterator[dict[str, Any]]:
        for label in "GE":
            if record := self._journal.best(label):
                yield {"label": label, "step": record["step"], "value": record[label]}

    def _take_over(self) -> None:
        """The pictures and the speed of earlier starts are nowhere but in their page."""
        self._taken_over = True
        discard_partials(self.path.parent)
        with suppress(OSError, ValueError, KeyError, TypeError):  # no page, or a damaged one
            earlier = read_data(self.path)
            if earlier["format"] == _FORMAT and self._first_step:
                standing = {shown["name"]: shown for shown in earlier["galleries"] if shown["step"] <= self._first_step}
                self._galleries, self._speed = standing | self._galleries, earlier["speed"]
                self._protocol = self._protocol or (earlier["protocol"] if standing else "")

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # not even a bug here is worth a training
            if not self._warned:
                self._warned = True
                cause = error if isinstance(error, RunError) else f"{error!r}."
                with suppress(RunError):  # on a full disk the log fails too
                    logger.warning(f"The report is not up to date: {cause} The run is not affected.")


def read_data(path: Path) -> dict[str, Any]:
    """All that a report shows."""
    page = patiently(Path.read_text, path, "utf-8")
    found = re.search(r'<script id="data" type="application/json">([^<]*)</script>', page)
    if found is None:
        raise ValueError(f"{path} is not a run report.")
    return json.loads(found[1])


def may_be_finished(folder: Path) -> bool:
    """Whether the run's last start came to its end, of which the report is the last word, unless it was removed."""
    if not patiently(Path.exists, folder / NAME):
        return patiently(Path.exists, folder / METRICS)
    with suppress(OSError, ValueError, KeyError, TypeError):  # no page, or a damaged one
        return str(read_data(folder / NAME)["state"]).startswith("Finished")
    return False


def _option_groups(section: Mapping[str, Any], name: str = "") -> Iterator[dict[str, Any]]:
    """The options that are set, as texts, in a group for each section."""
    rows = []
    for key, value in section.items():
        if value is not None and not isinstance(value, Mapping):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            rows.append([key, text if len(text) <= _LONGEST_OPTION else f"{text[:_LONGEST_OPTION]}…"])
    if rows:
        yield {"name": name, "rows": rows}
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _option_groups(value, f"{name}.{key}" if name else key)
