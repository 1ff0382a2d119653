"""All that the layers above take from `models` and `data`. In a checkout, type checkers read `bridge.pyi` instead."""

from kairkit.data.loader import build_dataset as build_dataset
from kairkit.data.loader import check_datasets as check_datasets
from kairkit.data.loader import dataset_declarations as dataset_declarations
from kairkit.data.loader import testing_sets as testing_sets
from kairkit.data.select_dataset import DATASETS as DATASETS
from kairkit.data.training_meta import complete_meta as complete_meta
from kairkit.data.training_meta import training_meta as training_meta
from kairkit.models.model_base import ModelBase as ModelBase
from kairkit.models.select_model import MODEL_CHOICE as MODEL_CHOICE
from kairkit.models.select_model import define_Model as define_Model
from kairkit.models.select_model import infer_options as infer_options
from kairkit.models.select_model import load_Model as load_Model
from kairkit.models.select_model import task_declarations as task_declarations
