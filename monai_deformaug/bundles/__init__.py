"""MONAI bundles for few-shot segmentation, and the code that their configs call."""

from monai_deformaug.bundles.data import draw_cases, images_to_segment, other_images, split_of, template_subjects
from monai_deformaug.bundles.plan import Plan
from monai_deformaug.data.phantoms import write_phantoms

__all__ = ["Plan", "draw_cases", "images_to_segment", "other_images", "split_of", "template_subjects", "write_phantoms"]
