"""What options and data say of the training set, for foreign weights, which do not say it themselves."""

from collections.abc import Mapping
from typing import Any

from kairkit.config.options import dict_to_nonedict
from kairkit.core.errors import InputError
from kairkit.core.project import project_of

from .select_dataset import DATASETS


def training_meta(opt: Mapping[str, Any]) -> dict[str, Any]:
    """Empty unless it is a built-in dataset with `meta_of(block)`, which must work without the training files."""
    block = opt["datasets"].get("train") or {}
    name = DATASETS.built_in(block.get("dataset_type"))
    if not name or project_of(opt):  # a user's training code need not be at hand in a test
        return {}
    meta_of = getattr(DATASETS.resolve(name), "meta_of", None)
    try:
        return dict_to_nonedict(meta_of(block) if meta_of else {})
    except InputError as error:
        raise InputError(f"{opt['opt_path']}: datasets.train: {error}") from error


def complete_meta(opt: dict[str, Any], dataset: object) -> None:
    """Take from a dataset at hand whatever `opt["meta"]` still lacks."""
    opt["meta"] = dict_to_nonedict({**(getattr(dataset, "meta", None) or {}), **(opt["meta"] or {})})
