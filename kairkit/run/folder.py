"""A run and its folder: the lock, the log, the seed, and saving and resuming."""

import json
import logging
import secrets
from collections.abc import Mapping
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from kairkit.config import options
from kairkit.config.run_options import LoopOptions
from kairkit.config.user_code import names_own_task
from kairkit.core import ranks
from kairkit.core.cache import announce_cache
from kairkit.core.errors import InputError, some
from kairkit.core.files import make_folder
from kairkit.core.logs import FILE_ONLY, log_to_file
from kairkit.core.project import project_of
from kairkit.core.signals import StopRequest
from kairkit.engine.logged import logged_numbers
from kairkit.media.listing import first_edition
from kairkit.run.checkpoints import Checkpoint, Checkpoints
from kairkit.run.claim import Claim
from kairkit.run.journal import NAME, Journal
from kairkit.run.origins import announce_changes, changed_code, describe_origins, position_of, weights_at_start
from kairkit.run.project import compare_projects
from kairkit.run.report.html import Report, may_be_finished
from kairkit.run.report.records import Records
from kairkit.run.resume import changed_options, compare_architectures, compare_options
from kairkit.run.task import Task
from kairkit.run.waiting import put_in_place
from kairkit.stream.loaders import TrainLoader
from kairkit.weights.addresses import STARTING_WEIGHTS

_LISTING = 2  # the edition of `kairkit.media.listing` that a new run keeps to
_FILE_KEYS = ("pretrained", "init_from")

logger = logging.getLogger("train")


class Run:
    """Every rank has one and calls the same methods. Only rank 0 touches the folder."""

    def __init__(self, opt: dict[str, Any]) -> None:
        self.opt = opt
        self.options = LoopOptions.read(opt["train"])
        self.folder, self.models = Path(opt["path"]["task"]), Path(opt["path"]["models"])
        self.checkpoints = Checkpoints(self.models)
        self.records: Records | None = None
        self.report: Report | None = None
        self.last_step: int | None = None
        self.speed: Mapping[str, float] = {}
        self._stop = StopRequest()
        self._claim = Claim(self.folder)
        self._loader: TrainLoader | None = None
        self._has_log = False

    def __enter__(self) -> "Run":
        with ExitStack() as stack:
            self._stack = stack
            stack.enter_context(self._stop)
            self.journal, self._checkpoint = ranks.on_main(self._open_folder)
            self.seed = self.opt["train"]["manual_seed"] = self.journal.seed
            self.step = self._saved = self._checkpoint.step if self._checkpoint else 0
            self.written_options = json.loads(json.dumps(self.opt, default=str))  # before the run adds its own keys
            self._state = self._checkpoint.state() if self._checkpoint else None
            self.options_then = then = json.loads(self._state["options"]) if self._state else self.written_options
            code = (self._state or {}).get("origins", {}).get("project", {})
            edited = compare_projects(then, self.written_options, code, str(self.folder))
            self._settings_changed = compare_options(then, self.written_options, str(self.folder))
            self.changed_keys = [key for key, _, _ in changed_options(then, self.written_options)]
            self.changed_keys += [f"code in {path}" for path in edited]
            self._listing = self._state.get("listing", 1) if self._state else _LISTING
            stack.enter_context(first_edition(self._listing == 1))
            self.position = position_of(self._state, then) if self._state else None
            for validation in self.journal.validations:  # format 1 noted none
                validation.setdefault("interval", LoopOptions.read(then["train"]).checkpoint_test)
            self.opt["rank"], self.opt["world_size"] = ranks.get_dist_info()
            self._point_at_checkpoint()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            if isinstance(error, Exception):  # the curves of a run that diverged are the ones most wanted
                self.write_report(self._saved, "Failed", str(error) or repr(error))
        finally:
            self._stack.__exit__(kind, error, traceback)

    def _open_folder(self) -> tuple[Journal, Checkpoint | None]:
        try:
            make_folder(self.models)
            self._stack.enter_context(self._claim)
            if not may_be_finished(self.folder):  # else there may be nothing to do, and nothing is written
                self._open_log()
        except OSError as error:
            raise InputError(f"path.root: cannot write in {self.folder}: {error.strerror}.") from None
        self.catch_up()
        journal = Journal.read(self.models)
        self._lost_journal = journal is None
        kair_step = self.checkpoints.kair_step(journal)
        checkpoint = self.checkpoints.take_up(journal)
        if journal is None and checkpoint and (state := checkpoint.state()):
            journal = Journal.of(json.loads(state["journal"]))
        step = checkpoint.step if checkpoint else 0
        journal = journal or Journal(secrets.randbelow(2**31), min(kair_step, step))
        if self.options.manual_seed is not None:
            journal.seed = self.options.manual_seed
        journal.fall_back(step)
        return journal, checkpoint

    def _open_log(self) -> None:
        if not self._has_log:
            self._stack.enter_context(log_to_file(self.folder / "train.log"))
            self._has_log = True

    def require_folder(self) -> None:
        """On rank 0, before anything is written by its name."""
        self._claim.require()

    def catch_up(self) -> None:
        """On rank 0: replace the files that another program held when their turn came."""
        if self._claim.holds():
            put_in_place(self.models)
            put_in_place(self.checkpoints.best)

    @property
    def meta(self) -> dict[str, Any]:
        return json.loads(json.dumps(self.opt.get("meta") or {}))

    def _point_at_checkpoint(self) -> None:
        """As in KAIR, a task's `load` finds the checkpoint's networks under the `pretrained` keys."""
        if self._checkpoint is None:
            return
        paths = self.opt["path"]
        for key in filter(paths.get, STARTING_WEIGHTS):
            logger.info(f"This run has a checkpoint, which wins over {key} ({paths[key]}).")
        for key in [key for key in paths if key.startswith(("pretrained_optimizer", "pretrained_netE"))]:
            paths[key] = None
        for label, path in self._checkpoint.files.items():
            if label != "state" and not label.startswith("optimizer"):
                paths[f"pretrained_net{label}"] = str(path)
            elif not self._state and self.opt["train"].get(f"{label.removeprefix('optimizer')}_optimizer_reuse"):
                paths[f"pretrained_{label}"] = str(path)

    def start(self, task: Task, loader: TrainLoader | None = None) -> None:
        """Take the task through `init_train`, and then to where the run left off."""
        self._loader, self.last_step = loader, self.opt["train"]["total_iter"]
        self._origins = ranks.on_main(lambda: describe_origins(self.written_options, loader))
        if self._state is not None:
            self._resume(task, self._state)
        elif self._checkpoint is not None:
            self._init_train(task)
            task.state.restore_kair(self._checkpoint.files)
            logger.info(f"Resuming from KAIR's step {self.step:,}, as far as its files go: the data order starts anew.")
        else:
            built = task.state.fingerprint_of_G()
            self._init_train(task)
            source = weights_at_start(task, self.opt["path"], built not in (None, task.state.fingerprint_of_G()))
            logger.info(f"Starting a fresh run in {self.folder}, from {source}.")
        self._state = None
        task.reach_step(self.step)
        task.improvements = self.journal.improvements(self.options.checkpoint_test)
        ranks.on_main(lambda: None if self._is_over() and not self._has_log else self.begin_writing(task))

    def _init_train(self, task: Task) -> None:
        with task.state.preparing() if names_own_task(self.opt) else nullcontext():
            task.init_train()
        task.state.mark_start()

    def _resume(self, task: Task, state: Mapping[str, Any]) -> None:
        compare_architectures(state["architecture"], task.state.architecture(), str(self.folder))
        if json.loads(state["meta"]).get("classes") != self.meta.get("classes"):
            raise InputError(f"{self.folder} holds a run on other classes. Give the new run another `task`.")
        announce_changes(state.get("origins", {}), self._origins)
        self.changed_keys += [f"code in {name}" for name in changed_code(state.get("origins", {}), self._origins)]
        if state.get("folded_since_start"):  # `load` would fold G before `init_train` has made its copies of it
            self.opt["path"].update(dict.fromkeys(("pretrained_netE", *STARTING_WEIGHTS)))
        task.state.resuming = True
        self._init_train(task)
        task.state.restore(state, keep_settings=self._settings_changed)
        if (others := task.state.other_constants(state)) and self.changed_keys:
            logger.info(f"Changed since the checkpoint, perhaps by the changes above: {some(others)}.")
        elif others:
            logger.warning(
                f"The task has made {some(others)} otherwise than at its last start. Training never changed that, so "
                "no checkpoint holds it. If training depends on it, this resume is not exact."
            )
        logger.info(f"Resuming from step {self.step:,}.")
        if self._has_lost_steering(Journal.of(json.loads(state["journal"]))):
            self.journal.fall_back(self.step - 1)  # so it is validated again

    def _has_lost_steering(self, at_save: Journal) -> bool:
        """Whether this step's validation changed the task, after the save, for steps that are still to come."""
        steered = any(v["step"] == self.step and v.get("steered") for v in self.journal.validations)
        is_due = self.every(self.options.checkpoint_test, self.step)
        return steered and is_due and not at_save.has_validated(self.step) and not self._is_over()

    def _is_over(self) -> bool:
        return self._checkpoint is not None and (self.is_at_its_end(self.step) or self.stalled())

    def begin_writing(self, task: Task) -> None:
        """On rank 0, once there is something to do."""
        if self.records is not None:
            return
        self.require_folder()
        self._open_log()
        for key, path in self.opt["path"].items():  # KAIR makes these folders, and users' subclasses count on it
            if isinstance(path, str) and path and not Path(path).suffix and not any(word in key for word in _FILE_KEYS):
                with suppress(OSError):
                    make_folder(Path(path))
        if self._lost_journal and (place := self.checkpoints.set_best_aside("earlier")):
            logger.warning(
                f"Without {NAME}, the score of the best weights so far is not known. They are kept in {place}."
            )
        options.save(self.written_options)
        self.journal.write(self.models)
        validated = self.journal.has_validated(self.step)
        self.records = self._stack.enter_context(closing(Records(self.folder, self.step, validated)))
        self.report = Report(self.written_options, task, self.journal, self.step, self.last_step)
        for text in (options.dict2str(self.written_options), task.info_network(), task.info_params()):
            logger.info(text or "", extra=FILE_ONLY)
        logger.info(f"Random seed: {self.seed}")
        if not project_of(self.opt):  # its datasets read their files themselves
            announce_cache()
        if self.last_step is None:
            logger.info("Neither total_iter nor total_epoch is set, so this runs until stopped. Ctrl-C saves first.")

    def is_at_its_end(self, step: int) -> bool:
        return self.last_step is not None and step >= self.last_step

    def every(self, interval: int, step: int) -> bool:
        """Whether something with this interval is due. All is due at the last step."""
        return step > 0 and (step == self.last_step or (interval > 0 and step % interval == 0))

    def log(self, task: Task, step: int, epoch: int, speed: Mapping[str, float]) -> None:
        """KAIR's progress line, with the means over ranks."""
        self.speed = speed
        ranks.on_main(self.require_folder)
        logs = ranks.all_gather(logged_numbers(task.current_log(), step, self.options.checkpoint_print or step))
        figures = {name: fmean(log[name] for log in logs if name in log) for name in logs[0]}
        if self.records is None:
            return
        rate, skipped = task.current_learning_rate(), task.stepper.guard.skipped
        values = "".join(f"{name}: {value:.3e} " for name, value in figures.items())
        logger.info(f"<epoch:{epoch:3d}, iter:{step:8,d}, lr:{rate:.3e}> {values}")
        counts = {"epoch": epoch, "skipped": skipped} if skipped else {"epoch": epoch}
        self.records.write(step, "train", {"lr": rate, **figures}, **counts)
        self.records.plot(step, "train", speed)  # kept out of metrics.jsonl, which is the same for equal runs

    def save(self, task: Task, step: int) -> None:
        """Write a checkpoint, unless this step has one."""
        if step == self._saved:
            return
        logger.info("Saving the model.")
        ranks.on_main(self.require_folder)
        before = self.checkpoints.stamps(step) if self.records else {}
        state = task.state.save(step)
        self._saved = self.journal.saved_step = step

        def seal() -> None:
            assert self.records is not None
            self.require_folder()
            self.records.flush()
            notes = {"options": self.written_options, "meta": self.meta, "journal": asdict(self.journal)}
            state.update({name: json.dumps(note) for name, note in notes.items()}, origins=self._origins)
            state["listing"] = self._listing
            if self._loader is not None:
                state["position"] = {k: v for k, v in asdict(self._loader.stream.position(step)).items() if k != "step"}
            written = {name for name, stamp in self.checkpoints.stamps(step).items() if before.get(name) != stamp}
            self.checkpoints.seal(step, state, written | {*state["part_files"].values()})
            self.journal.write(self.models)
            put_in_place(self.checkpoints.best)
            if self.options.keep_last:
                self.checkpoints.prune(self.options.keep_last)

        ranks.on_main(seal)
        self.write_report(step)

    def write_report(self, step: int, state: str = "In progress", error: str = "") -> None:
        if self.report is not None and self._claim.holds():
            self.report.write(step, state, self.speed, error)

    def signalled(self) -> bool:
        """Whether this rank was asked to stop."""
        return bool(self._stop.status)

    def stop_status(self) -> int:
        """The exit status if any rank was asked to stop, else 0. Every rank calls this at the same point."""
        return ranks.largest(self._stop.status)

    def stalled(self) -> bool:
        """Whether early stopping ends the run."""
        patience = self.options.early_stop
        return patience is not None and self.journal.misses(self.options.checkpoint_test) >= patience
