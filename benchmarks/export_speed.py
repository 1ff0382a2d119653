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


def export(folder: Path, weights: str, kind: str, options: dict[str, Any]) -> Path:
    import main_export

    opt, output = folder / "opt.json", folder / f"{kind}{main_export.ENDINGS[kind]}"
    opt.write_text(json.dumps(options))
    if status := main_export.main(
        ["--opt", str(opt), "--model_path", weights, "--format", kind, "--output", str(output)]
    ):
        raise SystemExit(status)
    return output


def dncnn(folder: Path, arguments: argparse.Namespace) -> None:
    datasets = {"train": {"dataroot_H": arguments.calibration}, "test": {"dataroot_H": arguments.test}}
    recipe = ROOT / "options" / "denoising" / "dncnn.json"
    export(folder, arguments.weights, "int8", {"extends": str(recipe), "datasets": datasets})


def resnet50(folder: Path, arguments: argparse.Namespace) -> None:
    """The photos need no labels: the first calibrate, and on the others int8's top class is compared with float's."""
    import shutil

    from huggingface_hub import hf_hub_download

    from utils.utils_imageio import read_image
    from utils.utils_onnx import OnnxNetwork
    from utils.utils_transforms import preparation_of, prepare

    photos = sorted(Path(arguments.photos).glob("*.jpg"))
    if len(photos) <= CALIBRATION_PHOTOS:
        raise SystemExit(f"{arguments.photos} should hold more than {CALIBRATION_PHOTOS} .jpg files.")
    (one_class := folder / "train" / "photo").mkdir(parents=True)
    for photo in photos[:CALIBRATION_PHOTOS]:
        shutil.copy(photo, one_class)
    options = {
        "model": "classify",
        "datasets": {"train": {"dataset_type": "classes", "dataroot": str(one_class.parent)}},
        "netG": {"net_type": "classifier", "backbone": "resnet50", "num_classes": 1000},
    }
    weights = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    exact, quantised = (OnnxNetwork(export(folder, weights, kind, options)) for kind in ("onnx", "int8"))
    images = (prepare(read_image(photo), preparation_of({}))[None] for photo in photos[CALIBRATION_PHOTOS:])
    same = [bool(exact(image).argmax() == quantised(image).argmax()) for image in images]
    print(f"Same top class as float on {sum(same)} of {len(same)} other photos ({100 * sum(same) / len(same):.1f}%).")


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
