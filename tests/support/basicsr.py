"""Option files in BasicSR's format, and synthetic data laid out as they expect it."""

import copy
from pathlib import Path

import cv2
import lmdb
import yaml

from kairkit.config.options import read_layers
from kairkit.config.yaml_file import read_yaml
from kairkit.weights.files import save_weights
from models.select_network import define_D, define_G
from tests.support.harness import draw_photos

PAIRS = {"type": "PairedImageDataset", "dataroot_gt": "gt", "dataroot_lq": "lq", "io_backend": {"type": "disk"}}
ADAM = {"type": "Adam", "lr": 1e-3, "weight_decay": 0, "betas": [0.9, 0.99]}
TINY = {
    "name": "tiny",
    "model_type": "SRModel",
    "scale": 2,
    "num_gpu": 0,
    "manual_seed": 3,
    "datasets": {
        "train": {**PAIRS, "gt_size": 16, "use_hflip": True, "use_rot": True, "batch_size_per_gpu": 2},
        "val": {"name": "Drawn", **PAIRS},
    },
    "network_g": {"type": "SRVGGNetCompact", "num_feat": 4, "num_conv": 1, "upscale": 2},
    "path": {"pretrain_network_g": None, "strict_load_g": True, "resume_state": None},
    "train": {
        "ema_decay": 0.9,
        "optim_g": ADAM,
        "scheduler": {"type": "MultiStepLR", "milestones": [2], "gamma": 0.5},
        "total_iter": 4,
        "warmup_iter": -1,
        "pixel_opt": {"type": "L1Loss", "loss_weight": 1.0, "reduction": "mean"},
    },
    "val": {"val_freq": 2, "save_img": False, "metrics": {"psnr": {"type": "calculate_psnr", "crop_border": 2}}},
    "logger": {"print_freq": 1, "save_checkpoint_freq": 2, "use_tb_logger": True, "wandb": {"project": None}},
}
ADVERSARY = {
    "network_d": {"type": "UNetDiscriminatorSN", "num_in_ch": 3, "num_feat": 2},
    "train.optim_d": ADAM,
    "train.gan_opt": {"type": "GANLoss", "gan_type": "vanilla", "loss_weight": 0.1},
}
GONE = object()


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data):
        return True


def write_options(path, changes=(), options=TINY):
    """`changes` are by dotted key, and replace whole sections."""
    options = copy.deepcopy(options)
    for key, value in dict(changes).items():
        *above, last = key.split(".")
        section = options
        for name in above:
            section = section[name]
        section.pop(last) if value is GONE else section.update({last: copy.deepcopy(value)})
    path.write_text(yaml.dump(options, Dumper=_Dumper, sort_keys=False, default_flow_style=False), encoding="utf-8")
    return path


def line_of(path, key):
    return f"line {read_yaml(path)[1][tuple(key.split('.'))]}"


def draw_pairs(gt, lq, scale=2, count=3, size=(32, 40), template="{}"):
    draw_photos(gt, count, size)
    lq.mkdir(parents=True, exist_ok=True)
    for path in (gt / f"{number}.png" for number in range(count)):
        small = cv2.resize(cv2.imread(str(path)), (size[1] // scale, size[0] // scale), interpolation=cv2.INTER_AREA)
        cv2.imwrite(str(lq / f"{template.format(path.stem)}.png"), small)


def pack(folder, database, listed=True):
    """The folder's PNG files as BasicSR's script stores them."""
    database.mkdir(parents=True, exist_ok=True)
    names = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*.png"))}
    with lmdb.open(str(database), map_size=8 << 20) as opened, opened.begin(write=True) as transaction:
        for name, path in names.items():
            transaction.put(name.removesuffix(".png").encode(), path.read_bytes())
    if listed:
        (database / "meta_info.txt").write_text("".join(f"{name} (32,40,3) 1\n" for name in names))
    return database


def furnish(folder, path):
    """Make what the file at `path` names, under the working `folder`. Returns the changes that make its run small."""
    values = yaml.safe_load(Path(path).read_text(encoding="utf-8"))
    sizes = {"num_feat": 16, "num_block": 1, "num_group": 1, "depths": [2], "num_heads": [2], "width": 4}
    sizes |= {"embed_dim": 60, "enc_blk_nums": [1, 1], "dec_blk_nums": [1, 1], "middle_blk_num": 1}
    changes = [f"network_g:{key}={size}" for key, size in sizes.items() if key in values["network_g"]]
    changes += ["network_d:num_feat=2"] * ("network_d" in values)
    patch = 128 if values.get("network_d", {}).get("type") == "VGGStyleDiscriminator" else 16 * values["scale"]
    if "train" in values["datasets"]:
        changes += [
            "train:total_iter=2",
            f"datasets:train:gt_size={patch}",
            *[f"gt_size={patch}"] * ("gt_size" in values),
        ]
        changes += ["datasets:train:batch_size_per_gpu=2", "datasets:train:num_worker_per_gpu=0"]
    for name, block in values["datasets"].items():
        _furnish_set(folder, block, values["scale"], patch if name == "train" else 12 * 5)
    ours = read_layers(path, forced=changes).values
    for letter, define in (("g", define_G), ("d", define_D)):
        if file := values["path"].get(f"pretrain_network_{letter}"):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            network = define({key: ours.get(key) for key in ("netG", "netD", "scale")})
            save_weights(folder / file, network, wrapper=values["path"].get(f"param_key_{letter}", "params"))
    return changes


def _furnish_set(folder, block, scale, side):
    is_lmdb, listing = block["io_backend"]["type"] == "lmdb", block.get("meta_info") or block.get("meta_info_file")
    gt, lq = (folder / block.get(f"dataroot_{key}", f"unused_{key}") for key in ("gt", "lq"))
    is_shared = block["type"] == "RealESRGANPairedDataset"
    drawn = (folder / "drawn_gt", folder / "drawn_lq") if is_lmdb else (gt / "H", lq / "L") if is_shared else (gt, lq)
    draw_pairs(*drawn, scale, 2, (side, side + 12), block.get("filename_tmpl", "{}"))
    if is_lmdb:
        for source, database in zip(drawn, (gt, lq)):
            pack(source, database)
    if listing:
        (folder / listing).parent.mkdir(parents=True, exist_ok=True)
        line = "H/{0}.png, L/{0}.png\n" if is_shared else "{0}.png (480,480,3)\n"
        (folder / listing).write_text(line.format(0) + line.format(1))
