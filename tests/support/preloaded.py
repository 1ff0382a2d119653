"""What the fork server imports once, so that no process which forks from it has to."""

import gc
import importlib

from PIL import Image

LIBRARIES = ("torch._dynamo", "torchvision", "tensorboardX", "filelock", "psutil")
OURS = (
    *("bridge", "main_train", "run.folder", "run.launch", "run.progress", "run.validation"),
    *("data.dataset_dncnn", "models.model_plain", "models.network_dncnn"),
)

for name in (*LIBRARIES, *(f"kairkit.{name}" for name in OURS), "tests.support.harness"):
    importlib.import_module(name)
Image.init()
gc.freeze()  # or a child's first full pass would copy every page
