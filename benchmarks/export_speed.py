"""int8 against float ONNX, on one thread in CPU time, and what int8 costs.

python benchmarks/export_speed.py dncnn --weights dncnn_25.pth --calibration McMaster --test Set12
python benchmarks/export_speed.py resnet50 --photos coco/images
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

CALIBRATION_PHOTOS = 64
TIMING_ROUNDS = 11


def export_int8(folder: Path, weights: str, options: dict[str, Any]) -> Path:
    """The export itself prints size and speed, and with a test set the cost."""
    import main_export

    opt, output = folder / "opt.json", folder / "int8.onnx"
    opt.write_text(json.dumps(options | {"export": {"timing_rounds": TIMING_ROUNDS}}))
    flags = ["--opt", str(opt), "--model_path", weights, "--format", "int8", "--output", str(output)]
    if status := main_export.main(flags):
        raise SystemExit(status)
    return output


def dncnn(folder: Path, arguments: argparse.Namespace) -> None:
    datasets = {"train": {"dataroot_H": arguments.calibration}, "test": {"dataroot_H": arguments.test}}
    recipe = ROOT / "options" / "denoising" / "dncnn.json"
    export_int8(folder, arguments.weights, {"extends": str(recipe), "datasets": datasets})


def resnet50(folder: Path, arguments: argparse.Namespace) -> None:
    """The photos need no labels: the first calibrate, and on the others int8's top class is compared with float's."""
    import shutil

    import torch
    from huggingface_hub import hf_hub_download

    from kairkit.media.imageio import read_image
    from kairkit.media.preparation import preparation_of, prepare
    from kairkit.nn.onnx import OnnxNetwork
    from kairkit.weights.files import load_weights
    from models.network_classifier import Classifier

    photos = sorted(Path(arguments.photos).glob("*.jpg"))
    if len(photos) <= CALIBRATION_PHOTOS:
        raise SystemExit(f"{arguments.photos} should hold more than {CALIBRATION_PHOTOS} .jpg files.")
    for index, photo in enumerate(photos[:CALIBRATION_PHOTOS]):
        (any_class := folder / "train" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, any_class)
    options = {
        "model": "classify",
        "datasets": {"train": {"dataset_type": "classes", "dataroot": str(folder / "train")}},
        "netG": {"net_type": "classifier", "backbone": "resnet50", "num_classes": 1000},
    }
    weights = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    quantised, exact = OnnxNetwork(export_int8(folder, weights, options)), Classifier("resnet50").eval()
    load_weights(exact, weights)
    images = (prepare(read_image(photo), preparation_of({}))[None] for photo in photos[CALIBRATION_PHOTOS:])
    with torch.no_grad():
        ranked = torch.cat([exact(image).topk(5).indices == quantised(image).argmax() for image in images])
    print(f"Of {len(ranked)} other photos, int8's class is float's on {int(ranked[:, 0].sum())},", end=" ")
    print(f"and among float's first five on {int(ranked.sum())}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for measure, flags in ((dncnn, ("--weights", "--calibration", "--test")), (resnet50, ("--photos",))):
        command = commands.add_parser(measure.__name__)
        command.set_defaults(measure=measure)
        for flag in flags:
            command.add_argument(flag, required=True)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments.measure(Path(folder), arguments)


if __name__ == "__main__":
    main()
