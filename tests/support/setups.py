"""Changes to the tiny project that many tests run, and a tiny task without files."""

import torch

from kairkit.config.options import dict_to_nonedict
from models.select_model import define_Model
from tests.support.harness import USER

BATCHNORM = {"netG.act_mode": "BR"}
GAN = {
    "model": "gan",
    "netD": {"in_nc": 1, "base_nc": 4, "n_layers": 2, "norm_type": "batchspectral"},
    "train.gan_type": "ragan",
    "train.D_lossfn_weight": 0.1,
    "train.D_update_ratio": 2,
}
SETUPS = {
    "plain": {},
    "optimiser_in_state": {"train.G_optimizer_reuse": False, "train.G_optimizer_type": "sgd"},
    "accumulation": {**BATCHNORM, "train.accumulation_steps": 3, "train.E_warmup": True},
    "fp16": {**BATCHNORM, "train.precision": "fp16", "train.G_lossfn_weight": 100},
    "bf16": {"train.precision": "bf16"},
    "fast": {**BATCHNORM, "train.fast": True},
    "merge_before": {**BATCHNORM, "merge_bn": True, "merge_bn_startpoint": 2},
    "merge_at": {**BATCHNORM, "merge_bn": True, "merge_bn_startpoint": 5},
    "merge_after": {**BATCHNORM, "merge_bn": True, "merge_bn_startpoint": 6},
    "merge_at_start": {**BATCHNORM, "merge_bn": True},
    "kair_style": {**BATCHNORM, "model": USER + "KairStyle"},
    "stateful": {"model": USER + "Stateful"},
    "plateau": {"train.G_scheduler_type": "plateau", "train.G_scheduler_patience": 0, "train.checkpoint_test": 2,
                "train.best_mode": "min"},
    "gan": GAN,
    "gan_fp16_accumulation": {**GAN, "train.precision": "fp16", "train.accumulation_steps": 2},
    "plain2": {"model": "plain2", "netG.net_type": "ffdnet", "datasets.train.dataset_type": "ffdnet",
               "datasets.test.dataset_type": "ffdnet"},
    "plain4": {"model": "plain4", "datasets.train.dataset_type": "usrnet", "datasets.test.dataset_type": "usrnet",
               "datasets.train.H_size": 36,
               "netG": {"net_type": "usrnet", "in_nc": 2, "out_nc": 1, "nc": [2] * 4, "nb": 1, "n_iter": 2}},
}  # fmt: skip
BATCH = {"L": torch.rand(4, 1, 12, 12), "H": torch.rand(4, 1, 12, 12)}


def tiny_model(train=None, **options):
    torch.manual_seed(0)
    netG = {"net_type": "dncnn", "nc": 4, "nb": 3, "act_mode": "BR", **options.pop("netG", {})}
    model = define_Model(
        dict_to_nonedict({"model": "plain", "is_train": True, "netG": netG, "train": train, **options})
    )
    model.init_train()
    return model
