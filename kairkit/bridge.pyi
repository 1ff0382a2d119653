# In a checkout the folders lie beside the package, so type checkers know them by their short names.
from data.loader import build_dataset as build_dataset
from data.loader import check_datasets as check_datasets
from data.loader import dataset_declarations as dataset_declarations
from data.loader import testing_sets as testing_sets
from data.select_dataset import DATASETS as DATASETS
from data.training_meta import complete_meta as complete_meta
from data.training_meta import training_meta as training_meta
from models.model_base import ModelBase as ModelBase
from models.select_model import MODEL_CHOICE as MODEL_CHOICE
from models.select_model import define_Model as define_Model
from models.select_model import infer_options as infer_options
from models.select_model import load_Model as load_Model
from models.select_model import task_declarations as task_declarations
