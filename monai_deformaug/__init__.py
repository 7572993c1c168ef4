"""Deformation augmentation for MONAI, learned from unlabelled scans."""

from importlib.metadata import version as _version
from typing import TYPE_CHECKING

from monai_deformaug.adversarial.adv_affine import *
from monai_deformaug.adversarial.adv_eig import *
from monai_deformaug.adversarial.schedule import AdvEigSchedule as AdvEigSchedule
from monai_deformaug.apps.pictures.preview import preview as preview
from monai_deformaug.bundles.model_cache import fit_once as fit_once
from monai_deformaug.data.folders import decathlon_split as decathlon_split
from monai_deformaug.paddit.template import PADDITTemplate as PADDITTemplate
from monai_deformaug.paddit.transforms import *
from monai_deformaug.pseudo_labels.dataset import SelfLabelledDataset as SelfLabelledDataset
from monai_deformaug.pseudo_labels.files import label_pool as label_pool
from monai_deformaug.registration.space import DeformationSpace as DeformationSpace
from monai_deformaug.spatial.deformation import Deformation as Deformation
from monai_deformaug.spatial.grid import Grid as Grid
from monai_deformaug.spatial.kernels import MultiGaussianKernel as MultiGaussianKernel
from monai_deformaug.transforms.array import RandDeform as RandDeform
from monai_deformaug.transforms.batch import DeformBatch as DeformBatch
from monai_deformaug.transforms.brainstorm import *
from monai_deformaug.transforms.dictionary import RandDeformd as RandDeformd
from monai_deformaug.transforms.draw import Draw as Draw
from monai_deformaug.transforms.eig import *
from monai_deformaug.transforms.records import recorded_deformation as recorded_deformation
from monai_deformaug.transforms.sampler import Case as Case
from monai_deformaug.transforms.sampler import Sampler as Sampler
from monai_deformaug.transforms.stat import *

__version__ = _version("monai-deformaug")

if not TYPE_CHECKING:  # a type checker reads the imports above
    __all__ = sorted(name for name, value in vars().items() if callable(value) and not name.startswith("_"))
