"""Opening an ONNX file, and what it says of itself."""

import json
import logging
import os
from typing import Any

import torch

from kairkit.core.errors import InputError, import_extra, raise_if_out_of_memory
from kairkit.core.files import StrPath
from kairkit.core.folders import suffix_of
from kairkit.weights.tensorfile import DESCRIPTION_KEY

logger = logging.getLogger("train")


def is_onnx(path: StrPath | None) -> bool:
    return path is not None and suffix_of(path) == ".onnx"


def onnx_description(path: StrPath) -> dict[str, Any] | None:
    """What `main_export.py` said of the network. None for a foreign file."""
    return session_description(open_session(path, threads=1, optimize=False))


def open_session(path: StrPath, threads: int | None = None, optimize: bool = True) -> Any:
    """With onnxruntime's own arithmetic, so that what is scored here is what others will get."""
    runtime = import_extra("onnxruntime", "onnx", "Running an ONNX file")
    if not os.path.isfile(path):
        raise InputError(f"Cannot read {path}: there is no such file.")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or torch.get_num_threads(), 4
    if not optimize:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return runtime.InferenceSession(os.fspath(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no common base
        raise_if_out_of_memory(error)
        raise InputError(f"Cannot read {path}: {str(error).strip()} Export or copy it again.") from error


def session_description(session: Any) -> dict[str, Any] | None:
    try:
        description = json.loads(session.get_modelmeta().custom_metadata_map.get(DESCRIPTION_KEY, "null"))
    except ValueError:
        logger.warning("The description in the ONNX file is damaged, and is ignored.")
        return None
    return description if isinstance(description, dict) else None
