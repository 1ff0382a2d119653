"""A run's `models` folder: sets of files that are whole or absent. The format is in docs/checkpoints.md."""

import hashlib
import io
import itertools
import logging
import os
import re
import shutil
import struct
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kairkit.core.errors import InputError, RunError, some
from kairkit.core.files import (
    atomic_write,
    checksum,
    discard_partials,
    files_in,
    make_folder,
    open_to_read,
    patiently,
    sync_to_disk,
)
from kairkit.run.journal import Journal
from kairkit.run.waiting import newest_files
from kairkit.weights.tensorfile import load_tensors

STATE_FORMAT = 2

_MEMBER = re.compile(r"([0-9]+)_([A-Za-z0-9]+)\.pth")
_LABEL = re.compile(r"[A-Z]\w*|optimizer\w*|state")
_SEAL_LENGTH = 64  # SHA-256 in hexadecimal

logger = logging.getLogger("train")


@dataclass(frozen=True)
class Checkpoint:
    step: int
    files: Mapping[str, Path]
    """By label: `G`, `E`, `optimizerG`, and `state` unless KAIR wrote the set."""

    def state(self) -> dict[str, Any] | None:
        path = self.files.get("state")
        return None if path is None else patiently(torch.load, path, "cpu", weights_only=True)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder, self.best = folder, folder / "best"

    def sets(self) -> list[Checkpoint]:
        """What lies in the folder, whole or not, the newest first."""
        by_step: dict[int, dict[str, Path]] = defaultdict(dict)
        for path in files_in(self.folder):
            if match := _MEMBER.fullmatch(path.name):
                by_step[int(match[1])][match[2]] = path
        return [Checkpoint(step, by_step[step]) for step in sorted(by_step, reverse=True)]

    def kair_step(self, journal: Journal | None) -> int:
        """Sets up to this step are KAIR's, and have no state file. -1 if there are none."""
        if journal is not None:
            return journal.kair_step
        sets = self.sets()
        first_ours = min((found.step for found in sets if "state" in found.files), default=float("inf"))
        return max((found.step for found in sets if found.step < first_ours), default=-1)

    def newest_whole(
        self, journal: Journal | None, *, networks_only: bool = False
    ) -> tuple[Checkpoint | None, dict[int, str]]:
        """The newest usable set, and by step what is wrong with each newer one. Changes nothing.

        With `networks_only`, as for a test, a set needs neither its optimisers nor its state file.
        """
        kair_step = self.kair_step(journal)
        sets = [found for found in self.sets() if found.step <= kair_step or any(map(_LABEL.fullmatch, found.files))]
        faults: dict[int, str] = {}
        for candidate, before in itertools.zip_longest(sets, sets[1:]):
            is_kairs = "state" not in candidate.files and candidate.step <= kair_step
            if networks_only and "state" not in candidate.files:  # tidied, if that save is known to have completed
                completed = is_kairs or (journal is not None and candidate.step <= journal.saved_step)
                fault = _fault_of_networks(candidate) if completed else self._fault(candidate)
            else:
                fault = _fault_of_kairs(candidate, before) if is_kairs else self._fault(candidate, networks_only)
            if fault is None:
                return candidate, faults
            faults[candidate.step] = fault
        return None, faults

    def take_up(self, journal: Journal | None) -> Checkpoint | None:
        """The set to resume from, with newer remains moved aside. None if no save was ever completed."""
        checkpoint, faults = self.newest_whole(journal)
        completed = self.kair_step(journal) >= 0 or (journal is not None and journal.saved_step > 0)
        if checkpoint is None and (completed or any("state" in found.files for found in self.sets())):
            causes = some((f"step {step}: {fault}" for step, fault in faults.items()), 3) or "they are gone"
            raise InputError(
                f"{self.folder}: this run had checkpoints, but none can be used ({causes}). Put a whole one back, "
                "or start afresh: change `task`, or move this folder away."
            )
        for step, fault in faults.items():
            logger.warning(f"Passing over step {step}: {fault}. Its files are now in {self._move_aside(step)}.")
        if checkpoint and journal and journal.saved_step > max([checkpoint.step, *faults]):
            logger.warning(f"The checkpoint of step {journal.saved_step} is gone from {self.folder}.")
        for folder in {self.folder, *(Path(below) for below, _, _ in os.walk(self.folder))}:
            discard_partials(folder)
        return checkpoint

    def stamps(self, step: int) -> dict[str, tuple[int, ...]]:
        """For each file that is named after this step, something that changes when it is written."""
        found = {path.name: patiently(os.stat, path) for path in self._files_of(step)}
        return {name: (status.st_ino, status.st_size, status.st_mtime_ns) for name, status in found.items()}

    def seal(self, step: int, state: Mapping[str, Any], names: Container[str] | None = None) -> None:
        """Complete a set: write its state file, with the checksums of its other files. By default those are all."""
        files = [path for path in self._files_of(step) if names is None or path.name in names]
        files = [path for path in files if path.name != f"{step}_state.pth"]
        if gone := {*state.get("part_files", {}).values()} - {path.name for path in files}:
            raise RunError(
                f"{some(sorted(gone))} vanished from {self.folder} as it was saved. Earlier sets are untouched."
            )
        for path in files:  # a task's own `save` may not have
            sync_to_disk(path)
        buffer = io.BytesIO()
        torch.save(
            {"format": STATE_FORMAT, "step": step, "files": {p.name: checksum(p) for p in files}, **state}, buffer
        )
        # The file is a zip archive, which ends with the length of its comment. There goes its own checksum.
        content = buffer.getbuffer()
        content[-2:] = struct.pack("<H", _SEAL_LENGTH)
        with atomic_write(self.folder / f"{step}_state.pth") as file:
            file.write(content)
            file.write(hashlib.sha256(content).hexdigest().encode())

    def prune(self, keep: int) -> None:
        """Delete all but the newest `keep` sets. Only files that a state file lists are touched, if still unchanged."""
        for found in self.sets():
            try:
                state = _read_sealed(found.files["state"]) if "state" in found.files else None
                if state is None:
                    continue
                members = {self.folder / Path(name).name: digest for name, digest in _members(state).items()}
                if keep > 0:
                    keep -= all(map(_is_file, members))  # one that lacks a file is nothing to fall back on
                    continue
                for path, digest in members.items():
                    if _is_file(path) and checksum(path) == digest:
                        patiently(Path.unlink, path)
                patiently(Path.unlink, found.files["state"])  # last, so that the next pruning finds what is left
            except OSError as error:
                logger.warning(f"Step {found.step:,} stays until the next pruning: {error.filename}: {error.strerror}.")

    def set_best_aside(self, name: str) -> Path | None:
        """Copy the best weights to a folder of this name. They also stay, until a validation replaces them."""
        name = re.sub(r"[^\w.-]", "_", name)[-100:]
        files = [path for path in newest_files(self.best).values() if path.name.startswith("best_")]
        places = (self.best / (f"{name}_{number}" if number > 1 else name) for number in itertools.count(1))
        place = next(
            place
            for place in places
            if all(not _is_file(place / f.name) or checksum(place / f.name) == checksum(f) for f in files)
        )
        for path in files:
            with open_to_read(path) as source, atomic_write(place / path.name) as copy:
                shutil.copyfileobj(source, copy)
        return place if files else None

    def _fault(self, checkpoint: Checkpoint, networks_only: bool = False) -> str | None:
        if "state" not in checkpoint.files:
            return f"{some(path.name for path in checkpoint.files.values())} came without {checkpoint.step}_state.pth"
        path = checkpoint.files["state"]
        state = _read_sealed(path)
        if state is None or state["step"] != checkpoint.step:
            return f"{path.name} is cut off or altered"
        if state["format"] > STATE_FORMAT:
            raise InputError(f"{path} has format {state['format']}, from a newer kairkit. Upgrade to resume it.")
        tested = {f"{checkpoint.step}_{label}.pth" for label in ("GE" if "E" in checkpoint.files else "G")}
        for name, expected in _members(state).items():
            if networks_only and name not in tested:
                continue
            if not _is_file(self.folder / name):
                return f"{name} is missing"
            if checksum(self.folder / name) != expected:
                return f"{name} is cut off or altered"
        return None

    def _files_of(self, step: int) -> list[Path]:
        return [path for path in files_in(self.folder) if re.match(rf"0*{step}_", path.name)]

    def _move_aside(self, step: int) -> Path:
        state = _read_sealed(path) if _is_file(path := self.folder / f"{step}_state.pth") else None
        damaged, listed = self.folder / "damaged", _members(state) if state else {}
        files = [path for path in self._files_of(step) if path.name in listed or _is_of_a_run(path.name)]
        places = itertools.chain([damaged], (damaged / str(number) for number in itertools.count(2)))
        place = next(place for place in places if not any(_is_file(place / path.name) for path in files))
        make_folder(place)
        for path in files:
            patiently(Path.rename, path, place / path.name)
        return place


def _is_file(path: Path) -> bool:
    return patiently(Path.is_file, path)


def _read_sealed(path: Path) -> dict[str, Any] | None:
    content = patiently(Path.read_bytes, path)
    if hashlib.sha256(memoryview(content)[:-_SEAL_LENGTH]).hexdigest().encode() != content[-_SEAL_LENGTH:]:
        return None
    return torch.load(io.BytesIO(content), "cpu", weights_only=True)


def _members(state: Mapping[str, Any]) -> dict[str, str]:
    """Format 1 listed every file named after the step, the user's own too."""
    return {
        name: digest
        for name, digest in state["files"].items()
        if state["format"] > 1 or name in state["part_files"].values() or _is_of_a_run(name)
    }


def _is_of_a_run(name: str) -> bool:
    """By its name, as against a user's own `100_mine.pth`."""
    return bool((match := _MEMBER.fullmatch(name)) and _LABEL.fullmatch(match[2]))


def _fault_of_networks(checkpoint: Checkpoint) -> str | None:
    networks = {label: path for label, path in checkpoint.files.items() if label in ("G", "E")}
    return _fault_of_kairs(Checkpoint(checkpoint.step, networks), None)


def _fault_of_kairs(checkpoint: Checkpoint, before: Checkpoint | None) -> str | None:
    """KAIR's sets have no list of members. One is whole if it has the kinds of the one before, and all open."""
    expected = set(before.files) - {"state"} if before else set()
    if not any(not label.startswith("optimizer") for label in checkpoint.files):
        expected.add("G")
    if missing := sorted(expected - set(checkpoint.files)):
        return f"{some(f'{checkpoint.step}_{label}.pth' for label in missing)} is missing"
    for path in checkpoint.files.values():
        try:
            load_tensors(path, foreign_objects=True)
        except InputError as error:
            if isinstance(error.__cause__, PermissionError):  # held, which is not damaged
                raise
            return f"{path.name} cannot be read"
    return None
