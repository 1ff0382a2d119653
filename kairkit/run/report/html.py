"""`report.html`: a run on one page that needs no other file. The page's own code is in `page/`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kairkit.core.files import discard_partials, patiently
from kairkit.run.evaluation import Result
from kairkit.run.journal import Journal
from kairkit.run.report.curves import Curves
from kairkit.run.report.document import now, page_data, write_page
from kairkit.run.report.format_1 import from_format_1, with_format_1
from kairkit.run.report.gallery import Gallery, extended, fitted, up_to
from kairkit.run.report.harmless import Harmless
from kairkit.run.report.picks import Picks
from kairkit.run.report.pictures import Visuals
from kairkit.run.report.records import METRICS
from kairkit.run.report.sizes import clipped, size_of, within
from kairkit.run.task import Task

NAME = "report.html"
MOST_BYTES = 10_000_000
_FORMAT = 2  # of the page's data, which the next start reads back
_GALLERY_BYTES = 8_000_000
_OPTION_BYTES = 300_000
_CODE_BYTES = 100_000  # the page around its data
_LONGEST_ERROR = 10_000


class Report:
    """Touches no file until it is shown or written, and turns every failure into a warning."""

    def __init__(self, opt: Mapping[str, Any], task: Task, journal: Journal, step: int, total: int | None) -> None:
        self.path = Path(opt["path"]["task"], NAME)
        self._opt, self._task, self._journal = opt, task, journal
        self._first_step, self._total = step, total
        self._last_standing = step if journal.has_validated(step) else step - 1
        self._test_sets = [name for name, block in opt["datasets"].items() if block and block.get("phase") != "train"]
        self._budget = (_GALLERY_BYTES - size_of([{"name": n} for n in self._test_sets])) // (len(self._test_sets) or 1)
        self._curves = Curves(self.path.with_name(METRICS))
        self._galleries: dict[str, Gallery] = {}
        self._speed: Mapping[str, float] = {}
        self._protocol = ""
        self._taken_over = False
        self._harmless = Harmless("The report is not up to date")

    def show(self, step: int, test_set: str, samples: Mapping[str, Visuals] | Picks, result: Result) -> None:
        """Add a validation of a test set. `result` is G's."""
        with self._harmless():
            self._take_over()
            if test_set == self._test_sets[0]:
                self._protocol = result.protocol_of(self._task)
            earlier = self._galleries.get(test_set)
            self._galleries[test_set] = extended(samples, result, self._budget, step, earlier, self._best_steps())

    def write(self, step: int, state: str, speed: Mapping[str, float], error: str = "") -> None:
        with self._harmless():
            self._take_over()
            if speed.get("steps_per_second"):
                self._speed = speed
            self._curves.catch_up()
            journal = self._journal
            head = {
                "format": _FORMAT,
                "name": clipped(str(self._opt["task"])),
                "model": clipped(str(self._opt.get("model") or "")),
                "written": now(),
                "state": state,
                "error": clipped(error, _LONGEST_ERROR),
                "step": max(step, self._curves.last_step),
                "total": self._total,
                "speed": self._speed,
                "metric": journal.metric and clipped(journal.metric),
                "best": list(self._best()),
                "validations": len(journal.validations) + len(journal.earlier),
                "protocol": clipped(self._protocol or self._task.describe_protocol() or "") if self._test_sets else "",
            }
            parts = self._parts(MOST_BYTES - _CODE_BYTES - size_of(head))
            write_page(self.path, head | parts, ("summary.js", "gallery.js", "page.js"))

    def _parts(self, room: int) -> dict[str, Any]:
        """All that grows with the run or its options, in `room` bytes. `left_out` counts what did not fit."""
        parts = {
            "galleries": [
                {"name": name, **self._galleries[name]} for name in self._test_sets if name in self._galleries
            ],
            "options": list(_option_groups(self._opt)),
            "training": self._curves.training(),
            "scores": list(self._curves.scores()),
        }
        kept = {"options": within(_OPTION_BYTES, parts["options"])}
        room -= size_of(kept["options"])
        kept["galleries"] = within(_GALLERY_BYTES, parts["galleries"])
        room -= size_of(kept["galleries"])
        kept["training"] = within(max(room // 2, room - size_of(parts["scores"])), parts["training"])
        kept["scores"] = within(room - size_of(kept["training"]), parts["scores"])
        return {**kept, "left_out": {name: len(parts[name]) - len(kept[name]) for name in parts}}

    def _best(self) -> Iterator[dict[str, Any]]:
        for label in "GE":
            if record := self._journal.best(label):
                yield {"label": label, "step": record["step"], "value": record[label]}

    def _best_steps(self) -> set[int]:
        return {record["step"] for record in self._best()}

    def _take_over(self) -> None:
        """The pictures and the speed of earlier starts are nowhere but in their page."""
        if self._taken_over:
            return
        self._taken_over = True
        discard_partials(self.path.parent)
        with suppress(Exception):  # no page, or one that is damaged in any way
            earlier = page_data(self.path)
            if earlier["format"] in (1, _FORMAT) and self._first_step:
                self._speed = dict(earlier["speed"])
                for old in (old for old in earlier["galleries"] if old["name"] in self._test_sets):
                    shown = up_to(self._last_standing, from_format_1(old) if earlier["format"] == 1 else old)
                    if shown["steps"] or shown["last"]:
                        self._galleries[old["name"]] = fitted(shown, self._budget, self._best_steps(), {})
                self._protocol = earlier["protocol"] if self._galleries else ""


def read_data(path: Path) -> dict[str, Any]:
    """All that a report shows. Its galleries have the keys of format 1 too."""
    data = page_data(path)
    return data if data["format"] == 1 else data | {"galleries": list(map(with_format_1, data["galleries"]))}


def may_be_finished(folder: Path) -> bool:
    """Whether the run's last start came to its end, of which the report is the last word, unless it was removed."""
    if not patiently(Path.exists, folder / NAME):
        return patiently(Path.exists, folder / METRICS)
    with suppress(OSError, ValueError, KeyError, TypeError):  # no page, or a damaged one
        return str(page_data(folder / NAME)["state"]).startswith("Finished")
    return False


def _option_groups(section: Mapping[str, Any], name: str = "") -> Iterator[dict[str, Any]]:
    """The options that are set, as texts, in a group for each section."""
    rows = []
    for key, value in section.items():
        if value is not None and not isinstance(value, Mapping):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            rows.append([key, clipped(text)])
    if rows:
        yield {"name": name, "rows": rows}
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _option_groups(value, f"{name}.{key}" if name else key)
