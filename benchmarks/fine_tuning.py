"""The fine-tuning recipe on a few images of some classes, against a class-weighted linear probe on its backbone.

python benchmarks/fine_tuning.py cifar10 cat=200 dog=40 ship=12

The folder has `train` and `val`, with a folder for each class. Training takes the first files of each, and testing all.
"""

import argparse
import json
import shutil
import time
from pathlib import Path

import runs
import torch
import torch.nn.functional as F
from measure import scratch, table
from torch import Tensor

import main_train
from data.select_dataset import define_Dataset
from models.backbones import build_backbone

PENALTIES = (1, 10, 100, 1000)


def copy_classes(source: Path, target: Path, counts: dict[str, int]) -> None:
    for name, count in counts.items():
        shutil.copytree(source / "val" / name, target / "val" / name)
        (target / "train" / name).mkdir(parents=True)
        for file in sorted((source / "train" / name).iterdir())[:count]:
            shutil.copy(file, target / "train" / name)


def best_probe(folder: Path, backbone: str, size: int) -> float:
    """Top-1 of the best of several, with raw and with standardised features. The test set chooses, in their favour."""
    network, sets = build_backbone(backbone).eval(), []
    for part in ("train", "val"):
        images = define_Dataset({"dataset_type": "classes", "dataroot": str(folder / part), "image_size": size})
        with torch.no_grad():
            features = torch.cat([network(batch["L"]) for batch in torch.utils.data.DataLoader(images, 32)])
        sets.append((features, torch.tensor(images.targets)))
    (train, labels), (test, truth) = sets
    scores = []
    for mean, std in ((0, 1), (train.mean(0), train.std(0) + 1e-6)):
        for penalty in PENALTIES:
            guesses = logistic_regression((train - mean) / std, labels, penalty)((test - mean) / std).argmax(1)
            scores.append(100 * (guesses == truth).float().mean().item())
    return max(scores)


def logistic_regression(features: Tensor, labels: Tensor, penalty: float) -> torch.nn.Linear:
    counts = labels.bincount()
    layer = torch.nn.Linear(features.shape[1], len(counts))
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=300, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy(layer(features), labels, weight=1 / counts)
        value += penalty / 2 * layer.weight.square().sum() / len(labels)
        value.backward()
        return value.detach()

    optimizer.step(loss)
    return layer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("classes", nargs="+", metavar="NAME=COUNT")
    parser.add_argument("--backbone", default="timm/resnet18.a1_in1k")
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    counts = {name: int(count) for name, _, count in (text.partition("=") for text in arguments.classes)}
    row = table("Top-1, %", "Method", "Top-1", "Macro-F1", "CPU seconds")
    with scratch() as root:
        copy_classes(arguments.folder, root, counts)
        torch.manual_seed(0)
        row("The best probe", f"{best_probe(root, arguments.backbone, arguments.size):.1f}", "", "")
        changes = {"datasets.train.dataroot": f"{root}/train", "datasets.test.dataroot": f"{root}/val"}
        changes |= {"datasets.train.image_size": arguments.size, "netG.backbone.name": arguments.backbone}
        changes |= {"path.root": str(root), "datasets.train.dataloader_num_workers": 0}  # so that loading is timed too
        for seed in arguments.seeds:
            recipe = runs.Recipe("classify/finetune", changes | {"task": f"seed_{seed}", "train.manual_seed": seed})
            start = time.process_time()
            runs.run_command(main_train, *recipe.flags)
            last = json.loads(Path(root, f"seed_{seed}", "metrics.jsonl").read_text().splitlines()[-1])
            seconds = time.process_time() - start
            row(f"The recipe, seed {seed}", f"{last['top1']:.1f}", f"{last['macro_f1']:.1f}", f"{seconds:.0f}")


if __name__ == "__main__":
    main()
