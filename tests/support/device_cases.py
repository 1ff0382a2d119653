"""Every network, small and with its inputs, and the losses other than those on pixels."""

from functools import partial

import torch

from kairkit.core.nested import map_tensors
from models import loss_contrastive, loss_grounding, loss_penalties
from models.loss_gan import GANLoss
from models.network_burst import DenoisingBlock
from models.network_classifier import Classifier
from models.network_clips import MeanOverTime, Recurrent
from models.network_encoder import Encoder
from models.network_zsgnet import ZSGNet
from models.select_network import DISCRIMINATORS
from tests.support.tiny_networks import GENERATORS, inputs_for, tiny_network

_CONVNET = {"name": "convnet", "widths": [4, 6, 8], "strides": [2, 2, 2]}
_RESNET = {"name": "resnet18", "width": 4}


def _resnet(variant):
    return Classifier(_RESNET | {"variant": variant}, 3, standardize=True), [_images()]


def _images():
    return torch.rand(2, 3, 32, 32)


def _clips(head):
    return head(3, _CONVNET, hidden=4), [torch.rand(2, 3, 8), torch.tensor([3, 2])]


def _zsgnet():
    network = ZSGNet(_RESNET, (4, 6), nc=4, nb=2, n_words=3, emb_dim=4, lstm_dim=4)
    return network, [_images(), torch.tensor([[1, 2], [3, 0]]), torch.tensor([2, 1])]


def _registered(name):
    network = tiny_network(name)
    return network, inputs_for(network)


RESTORATION = {name: partial(_registered, name) for name in (*GENERATORS, *DISCRIMINATORS.entries)}
OTHERS = {
    **{f"resnet_{variant}": partial(_resnet, variant) for variant in ("default", "tf_fused", "quant")},
    "encoder": lambda: (Encoder(_CONVNET, [8, 4], "batchnorm"), [_images()]),
    "burst": lambda: (DenoisingBlock(_CONVNET, (4, 4), projector=[4]), [torch.rand(2, 3, 3, 16, 16)]),
    "mean_over_time": partial(_clips, MeanOverTime),
    "recurrent": partial(_clips, Recurrent),
    "zsgnet": _zsgnet,
}
NETWORKS = RESTORATION | OTHERS
PACKED = ("recurrent", "zsgnet")  # they pack sequences, for which torch needs the lengths on the CPU
CALIBRATING = ("resnet_quant",)  # in training, each layer reads how many batches it has seen


def _grounding(x):
    anchors = torch.tensor([[0, 0, 0.5, 0.5], [0.2, 0.2, 0.9, 0.9], [0, 0, 1, 1]], device=x.device)
    options = loss_grounding.GroundingLossOptions()
    return sum(loss_grounding.grounding_losses(x[:, :, 0], x[:, :, 1, 0], anchors, anchors[1:], options).values())


LOSSES = {  # each of a 2 x 3 x 4 x 4 tensor
    **{kind: partial(GANLoss(kind), target_is_real=True) for kind in ("gan", "ragan", "lsgan", "wgan", "softplusgan")},
    "nt_xent": lambda x: loss_contrastive.nt_xent(x.flatten(2), 0.5).loss,
    "info_nce": lambda x: loss_contrastive.info_nce(*x.flatten(2).unbind(1), 0.5).loss,
    "grounding": _grounding,
    "tv": loss_penalties.TVLoss(),
    "r1": lambda x: loss_penalties.r1_penalty(x**3, x),
    "wgan_gp": lambda x: loss_penalties.gradient_penalty_loss(lambda blend: blend * x, x, 1 - x),
    "path_length": lambda x: loss_penalties.g_path_regularize(x**3, x, 0.5)[0],
}


def moved(inputs, device):
    return map_tensors(inputs, lambda tensor: tensor.to(device))


def total(output):
    """One number that depends on all of a network's outputs."""
    parts = []
    map_tensors(output, lambda tensor: parts.append(tensor.float().square().mean()))
    return sum(parts)
