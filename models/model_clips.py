"""Clip classification: one action for a short video, from the frozen features of some of its frames."""

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from kairkit.config.registry import Registry
from kairkit.config.schema import Block, Options
from kairkit.core.backends import to_device
from kairkit.core.errors import InputError
from kairkit.core.files import atomic_write, patiently, require_replaceable
from kairkit.core.folders import suffix_of
from kairkit.inference.answers import Label
from kairkit.inference.request import Request
from kairkit.media import held
from kairkit.media.arrays import to_uint8
from kairkit.media.clips import FOLDER, NAME, ClipFinder, SamplingOptions, list_clips
from kairkit.media.csv_files import read_csv
from kairkit.media.video import choose_frames

from .model_labelling import ModelLabelling
from .network_clips import Recurrent
from .parts.clip_features import ClipFeatures, send
from .parts.predictions import label_files, label_of
from .select_network import define_G, network_declarations

HEADS = Registry(
    "clip head",
    {"cnn": "kairkit.models.network_clips:MeanOverTime", "rnn": "kairkit.models.network_clips:Recurrent"},
    network_declarations,
)

_CHOICES = ("frame_step", "flip", "frames", "length")  # the entries of a batch that only the host reads

logger = logging.getLogger("train")


class ClipListOptions(Options):
    clip_list: str | None = None
    """With `--input`: a CSV file that names the clips to label. It needs no labels. `predictions.txt` in the output
    folder then has one class number for each row."""


class ModelClips(ModelLabelling):
    declarations = (*ModelLabelling.declarations, Block(("test",), ClipListOptions))
    generators = HEADS
    test_batch_size = 16

    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt)
        meta = opt.get("meta") or {}
        if not meta.get("sampling"):
            raise InputError('The model "clips" needs the dataset_type "clips", or weights that were trained on one.')
        self.classes, self.preparation = meta["classes"], meta["preparation"]
        self.sampling = SamplingOptions.read(meta["sampling"])
        self.netG = self.model_to_device(define_G(opt, HEADS))

    @classmethod
    def meta_without_data(cls, opt: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        stated, guessed = super().meta_without_data(opt)
        sampling = SamplingOptions.read({}).inherited_by(opt["datasets"].get("train") or {})
        return stated | {"sampling": sampling.model_dump()}, guessed

    def whole_network(self) -> tuple[nn.Module, tuple[Tensor, ...]]:
        """G from frames to logits, and an example of its arguments. Its own `forward` begins after the backbone."""
        size = self.preparation["image_size"]
        clip = torch.rand(1, self.sampling.segments, 3, size, size, generator=torch.Generator().manual_seed(0))
        return _FromFrames(self), (clip,)

    def clip_features(self) -> ClipFeatures:
        """Of the weights as they are now: a file may have been loaded, or E may stand in for G."""
        network = self.get_bare_model(self.netG)
        return ClipFeatures(network.get_submodule("backbone"), vars(network)["spec"].get("backbone"), self.preparation)

    def feed_data(self, data: Mapping[str, Any], need_H: bool = True) -> None:
        super().feed_data(data, need_H)
        if type(self) is ModelClips:  # a subclass may count on the whole batch being on the device
            self.batch.update({key: data[key] for key in _CHOICES if key in data})

    def classify(self, clips: Sequence[Tensor]) -> Tensor:
        """Logits from each clip's T x C features, where T may differ."""
        lengths = torch.tensor([len(clip) for clip in clips])
        if type(self.get_bare_model(self.netG)) is not Recurrent:  # which packs, and so reads them on the host
            lengths = to_device(lengths, self.device)
        if not all(clip.is_cpu for clip in clips):
            clips = [send(clip, self.device) for clip in clips]
        return self.netG(send(pad_sequence(list(clips), batch_first=True), self.device), lengths)

    def compute_logits(self) -> Tensor:
        features_of = self.clip_features()
        choices = zip(self.batch["path"], *(self.batch[key].tolist() for key in _CHOICES))
        if type(self) is ModelClips and self.netG.training:
            return self.classify(
                [features_of.rows(path, step, flip, frames[:n]) for path, step, flip, frames, n in choices]
            )
        return self.classify(
            [torch.from_numpy(features_of(path, step, flip)[frames[:n]]) for path, step, flip, frames, n in choices]
        )

    def describe_protocol(self) -> str:
        sampling = self.sampling.inherited_by(self.opt["datasets"].get("test") or {})
        size = self.preparation["image_size"]
        return f"middle frames of {sampling.segments} segments, centre crop of {size}; in percent"

    def predict(self, request: Request) -> int:
        """Label a video, a folder of frames, or every clip under a folder."""
        clip_list = ClipListOptions.read(self.opt.get("test"), where="test").clip_list
        if clip_list:
            clips = read_csv(clip_list, (NAME,), ClipFinder(request.input).find, optional=(FOLDER,))
        else:
            clips = list_clips(request.input)
        numbers_file = _numbers_file(request.output) if clip_list else None
        features_of, numbers = self.clip_features(), []

        def read(clip: str) -> Tensor:
            return self._chosen(features_of(clip, self.sampling.frame_step))

        def classify(features: list[Tensor]) -> Tensor:
            logits = self.classify(features)
            numbers.extend(logits.argmax(1).tolist())
            return logits

        with self.evaluating():
            failed = label_files(clips, read, classify, request, self.classes)
        if numbers_file and failed:
            patiently(Path.unlink, numbers_file, missing_ok=True)
            logger.error(f"There is no {numbers_file}, since its lines would not match the rows of {clip_list}.")
        elif numbers_file:
            with atomic_write(numbers_file) as file:
                file.write("".join(f"{number}\n" for number in numbers).encode())
        return failed

    def in_memory_predictor(self) -> Callable[..., Any]:
        features_of, step = self.clip_features(), self.sampling.frame_step

        def label(clip: Any) -> Label:
            if isinstance(clip, str | os.PathLike):
                features = features_of(os.path.expanduser(clip), step)
            else:
                frames = held.frames_of(clip)[::step]
                features = features_of.of_frames(to_uint8(held.to_rgb(frame)) for frame in frames)
            return label_of(self.classify([self._chosen(features)])[0], self.classes)

        return held.batched(label, axes=5)

    def _chosen(self, features: np.ndarray) -> Tensor:
        return torch.from_numpy(features[choose_frames(len(features), self.sampling.segments)])


class _FromFrames(nn.Module):
    def __init__(self, task: ModelClips) -> None:
        super().__init__()
        self.network, self.classify = task.get_bare_model(task.netG), task.classify

    def forward(self, clips: Tensor) -> Tensor:
        return self.classify([self.network.get_submodule("backbone")(frames) for frames in clips])


def _numbers_file(output: str | None) -> Path:
    """Only earlier predictions are ever replaced."""
    if output is None or suffix_of(output) == ".csv":
        raise InputError("test.clip_list needs --output, the folder for predictions.txt.")
    path = Path(output, "predictions.txt")
    return require_replaceable(path, "predictions", lambda file: re.fullmatch(rb"(\d+\n)*", file.read_bytes()))
