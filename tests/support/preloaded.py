"""What the fork server imports once, so that no process which forks from it has to."""

import gc

import tensorboardX  # noqa: F401
import torch._dynamo  # noqa: F401
import torchvision  # noqa: F401

import kairkit.bridge
import kairkit.main_train
import kairkit.models.model_plain
import kairkit.run.folder
import kairkit.run.launch
import kairkit.run.progress
import kairkit.run.validation  # noqa: F401
import tests.support.harness  # noqa: F401

gc.freeze()  # or a child's first full pass would copy every page
