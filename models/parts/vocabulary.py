"""The words that a grounding network knows, and where their vectors come from."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kairkit.config.schema import Options
from kairkit.core.errors import InputError, some
from kairkit.media.words import read_word_vectors, split_words

logger = logging.getLogger("train")


class VectorFileOptions(Options):
    word_vectors: str | None = None
    """A text file in GloVe's format, whose vectors stay fixed. By default the training set's words are learned."""


class VocabularyOptions(Options):
    common_words: NonNegativeInt = 50_000
    """With `path.word_vectors`: besides the training words, keep this many from the file's start in the weights."""


@dataclass(frozen=True)
class Vocabulary:
    words: list[str]
    vector_size: int | None = None
    """The length of vectors that came from a file. None for learned ones."""
    vectors: Tensor | None = None
    """Those vectors, unless weights are about to bring them."""

    @classmethod
    def of(cls, opt: Mapping[str, Any], stored: Mapping[str, Any]) -> "Vocabulary":
        """From `stored`, the `meta` of the weights to be loaded; else from `path.word_vectors`; else from the data."""
        paths, in_data = opt.get("path") or {}, (opt.get("meta") or {}).get("vocabulary")
        if not in_data:
            raise InputError(
                'Grounding needs a vocabulary: from the dataset_type "grounding", or from its own weights.'
            )
        file = VectorFileOptions.read(paths, where="path").word_vectors
        if "vocabulary" in stored:
            if file and not stored["vector_size"]:
                raise InputError(
                    "path.word_vectors: the weights have learned vectors of their own. Leave this key out."
                )
            vocabulary = cls(stored["vocabulary"], stored["vector_size"])
        elif file:
            found = read_word_vectors(file, set(in_data), VocabularyOptions.read(opt.get("train")).common_words)
            vectors = torch.from_numpy(np.stack(list(found.values())))
            vocabulary = cls(list(found), vectors.shape[1], vectors)
        else:
            vocabulary = cls(in_data)
        if unknown := vocabulary.unknown(in_data):
            source = "The weights have" if "vocabulary" in stored else f"{file} has"
            logger.warning(f"{source} no vector for these training words, which count as blanks: {some(unknown)}")
        return vocabulary

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words, 1)}

    def unknown(self, words: Sequence[str]) -> list[str]:
        return [word for word in words if word not in self._numbers]

    def encode(self, phrases: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The words' numbers, N x L with 0 for padding and for an unknown word, and each phrase's length."""
        rows = [torch.tensor([self._numbers.get(word, 0) for word in split_words(phrase)]) for phrase in phrases]
        return pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])
