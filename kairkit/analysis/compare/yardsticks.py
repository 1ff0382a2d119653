"""Whether runs were scored alike: on the same files, made into the same samples, by the same protocol."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from kairkit import bridge
from kairkit.analysis.compare.stored_runs import StoredRun
from kairkit.config.options import dict_to_nonedict, differences
from kairkit.config.user_code import references_in
from kairkit.core.errors import InputError, some
from kairkit.core.project import project_of
from kairkit.metrics.protocol import TestOptions, border_of
from kairkit.run.best import scoring_options
from kairkit.stream.identity import files_of, places_of, seen_from

_OF_ONE_METRIC = re.compile(r"; (lpips|niqe) with [^;]*")  # named only where it is taken, and also among the options


class Yardstick:
    """One test set of a run."""

    def __init__(self, run: StoredRun, name: str) -> None:
        self.run, self.name, self._block = run, name, run.options["datasets"].get(name) or {}
        journal = run.journal
        decides = journal.metric is not None and run.test_set_of(journal.metric) == name
        self._noted = journal.test_sets.get(name) or (decides and journal.test_set) or {}
        known = None if project_of(run.options) else bridge.DATASETS.built_in(self._block.get("dataset_type"))
        self._kind = known and bridge.DATASETS.resolve(known)
        self._blank = journal.blank if decides else []
        self.protocol = run.report.get("protocol", "") if name in run.test_sets[:1] else ""

    @cached_property
    def dataset(self) -> Any:
        """The set as it is now. None if it is not at hand, or needs the user's code, which a file's word never runs."""
        if self._block and not project_of(self.run.options) and not any(references_in(self._block)):
            meta = json.loads(self.run.state.get("meta", "{}"))
            opt = dict_to_nonedict({**self.run.options, "datasets": {self.name: self.block}, "meta": meta})
            with suppress(InputError):
                return bridge.build_dataset(opt, self.name, survey=False)
        return None

    @property
    def block(self) -> dict[str, Any]:
        """With its paths as the run saw them, or else as they are seen from here."""
        then = seen_from(str(self.run.working_folder), self._block)
        return then if all(map(os.path.exists, places_of(then))) else self._block

    @cached_property
    def files_now(self) -> dict[str, Any] | None:
        return self.dataset and files_of(self.dataset, self.block)

    @property
    def files(self) -> dict[str, Any] | None:
        """Format 1 noted none, so those that now lie in their place stand for them."""
        return self._noted.get("files") or self.files_now

    @cached_property
    def conditions(self) -> dict[str, Any]:
        """Spelt in one way, so that a default and the same value in writing do not differ."""
        opt = {**self.run.options, "datasets": {self.name: self._block}}
        noted = self._noted.get("options") or scoring_options(self._kind, self.name, opt, {})
        dataset = dict(noted["dataset"])
        if name := self._kind and bridge.DATASETS.built_in(dataset.get("dataset_type")):
            entries = bridge.DATASETS.entries
            dataset["dataset_type"] = next(first for first in entries if entries[first] == entries[name])
            dataset = getattr(bridge.DATASETS.resolve(name), "in_testing", dict)(dataset)
        test = {k: v for k, v in noted["test"].items() if v != self._default(f"test.{k}") and k[:1] not in "_$"}
        return {"dataset": dataset, "test": test}

    def has_the_files_of(self, other: "Yardstick") -> bool:
        if self.files and other.files:
            return self.files == other.files
        return places_of(self._block) == places_of(other._block)

    def difference(self, other: "Yardstick") -> str:
        """Empty if scores on both can be compared."""
        if not self.has_the_files_of(other):
            counts = [f"{files['count']:,}" for files in (self.files, other.files) if files]
            count = f" ({counts[0]} samples, not {counts[1]})" if len(set(counts)) == 2 else ""
            return f"datasets.{self.name} has other files{count}"
        if changes := list(differences(self.conditions, other.conditions)):
            texts = (f"{key} is {self._shown(key, own)}, not {other._shown(key, usual)}" for key, own, usual in changes)
            return some((re.sub(r"^dataset\b", lambda _: f"datasets.{self.name}", text) for text in texts), 3)
        protocols = {_OF_ONE_METRIC.sub("", yardstick.protocol) for yardstick in (self, other)}
        if len(protocols - {""}) == 2:
            return f'its protocol is "{self.protocol}"'
        inherited = [yardstick._noted.get("options", {}).get("meta") for yardstick in (self, other)]
        if all(inherited) and (keys := [key for key, _, _ in differences(*inherited)]):
            return f"its test samples differ in {some(keys)}"
        return "" if bool(self._blank) == bool(other._blank) else "only some of these runs leave blank images out"

    def _default(self, key: str) -> Any:
        if key == "test.border":
            return border_of(TestOptions(), self.run.options)
        options = TestOptions if key.startswith("test.") else getattr(self._kind, "Options", None)
        field = options and options.model_fields.get(key.rpartition(".")[2])
        return field.default if field and not field.is_required() else None

    def _shown(self, key: str, value: Any) -> str:
        value = self._default(key) if value is None else value
        return "unset" if value is None else json.dumps(value, ensure_ascii=False)


class Yardsticks:
    """Those of several runs. What most of them were scored by is the usual one."""

    def __init__(self, runs: Sequence[StoredRun]) -> None:
        self._runs = runs
        self._made: dict[tuple[StoredRun, str], Yardstick] = {}

    def of(self, run: StoredRun, figure: str) -> Yardstick:
        key = run, run.test_set_of(figure)
        if key not in self._made:
            self._made[key] = Yardstick(*key)
        return self._made[key]

    def usual(self, figure: str) -> Yardstick:
        scored = [self.of(run, figure) for run in self._runs if run.scores(figure)] or [self.of(self._runs[0], figure)]
        # One of which less is known would be like two that differ from each other.
        known = [stick for stick in scored if stick.files] or scored
        known = [stick for stick in known if stick.protocol] or known
        return max(known, key=lambda stick: sum(not other.difference(stick) for other in scored))

    def unusual(self, figure: str) -> Mapping[StoredRun, str]:
        """The runs that have this figure by another yardstick, each with the difference."""
        usual = self.usual(figure)
        found = {run: self.of(run, figure).difference(usual) for run in self._runs if run.scores(figure)}
        return {run: difference for run, difference in found.items() if difference}
