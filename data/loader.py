"""From the `datasets` section to datasets and their loaders."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kairkit.config.registry import Choice, Declaration
from kairkit.config.schema import Block
from kairkit.core.errors import InputError
from kairkit.core.project import project_of
from kairkit.core.seed import seed_generators
from kairkit.stream.loaders import Batch, LoaderOptions, TestLoader, TrainLoader

from .holdout import completed_block
from .project_dataset import ProjectDataset
from .select_dataset import DATASETS, define_Dataset
from .video_overlap import warn_of_shared_clips

__all__ = [
    "Batch",
    "LoaderOptions",
    "TestLoader",
    "TrainLoader",
    "build_dataset",
    "check_datasets",
    "dataset_declarations",
    "testing_sets",
]


def dataset_declarations(names: Iterable[str]) -> Iterator[Declaration]:
    for name in names:
        yield Block(("datasets", name), LoaderOptions)
        yield Choice(("datasets", name), "dataset_type", DATASETS)


def build_dataset(opt: Mapping[str, Any], name: str, seed: int = 0, *, survey: bool = True) -> Any:
    """The dataset of `datasets.<name>`. A test set is handed the training set's `meta`."""
    block = completed_block(opt["datasets"], name)
    seed_generators(seed, "dataset", name)
    try:
        if folder := project_of(opt):
            dataset: Any = ProjectDataset(block, folder)
        else:
            dataset = define_Dataset(type(block)(block, meta=opt["meta"]) if opt.get("meta") else block, survey=survey)
    except InputError as error:
        raise InputError(f"{opt['opt_path']}: datasets.{name}: {error}{_advice_on_roots(name, block)}") from error
    if len(dataset) == 0:
        raise InputError(f"{opt['opt_path']}: datasets.{name}: this dataset has no samples.")
    return dataset


def _advice_on_roots(name: str, block: Mapping[str, Any]) -> str:
    """The key to set, if the folder that it names is not there. A recipe inherits it, so the file may not show it."""
    roots = {key: root for key, root in block.items() if key.startswith("dataroot") and isinstance(root, str) and root}
    missing = [f"datasets.{name}.{key}" for key, root in roots.items() if not os.path.exists(os.path.expanduser(root))]
    return f" Set {' and '.join(missing)}." if missing else ""


def testing_sets(opt: Mapping[str, Any]) -> dict[str, TestLoader]:
    """A loader for every dataset that is not for training."""
    blocks = {name: block for name, block in opt["datasets"].items() if block["phase"] != "train"}
    loaders = {name: TestLoader(build_dataset(opt, name), block) for name, block in blocks.items()}
    if opt.get("is_train"):
        warn_of_shared_clips(opt["datasets"], {name: loader.dataset for name, loader in loaders.items()})
    return loaders


def check_datasets(opt: Mapping[str, Any]) -> None:
    """Decode every file of every dataset that can check itself, and report all faults together."""
    faults, opt = [], dict(opt)
    for name in sorted(opt["datasets"], key=lambda name: name != "train"):
        try:
            dataset = build_dataset(opt, name, survey=False)
            faults += [f"datasets.{name}: {fault}" for fault in getattr(dataset, "check", list)()]
        except InputError as error:
            faults.append(str(error))
        else:
            opt["meta"] = opt.get("meta") or getattr(dataset, "meta", None)
    if faults:
        raise InputError("\n".join(faults))
