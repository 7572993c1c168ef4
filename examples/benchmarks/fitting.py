"""Times a default fit of each model, and the registration of new images that are already on the device.

python examples/benchmarks/fitting.py POOL_DIRECTORY NEW_IMAGE_DIRECTORY
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch
from monai.data import MetaTensor
from monai.transforms import LoadImage

from monai_deformaug import DeformationSpace, PADDITTemplate, decathlon_split
from monai_deformaug.data.images import Image


def measure_seconds(device, function, /, *arguments, **options):
    """Return the result of a call, and its duration including the device's queued work."""
    if device.type == "cuda" and torch.cuda.is_initialized():
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    result = function(*arguments, **options)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return result, round(time.perf_counter() - start, 4)


def create_variant(image, index):
    """Return an image with another spacing and content, so that no cache recognises it or its blur matrices."""
    affine = image.affine.clone()
    affine[:3, :3] *= 1 + 0.002 * index
    return MetaTensor(image.as_tensor() * (1 + 0.01 * index), affine)


def register_to_atlas(space, image):
    return space.field_to_atlas(space.align(Image.of(image, "image")))


def summarise_seconds(seconds):
    return {"first": seconds[0], "median": statistics.median(seconds[1:]), "max_after_first": max(seconds[1:])}


def measure_registration(space, images, device, repeat_count):
    moving, fixed = images
    to_atlas, pair = [], []
    for index in range(repeat_count):
        to_atlas.append(measure_seconds(device, register_to_atlas, space, create_variant(moving, -index - 1))[1])
    for index in range(repeat_count):
        pair.append(measure_seconds(device, space.register, create_variant(moving, index), fixed)[1])
    return {"new_image_to_atlas": summarise_seconds(to_atlas), "new_image_to_other": summarise_seconds(pair)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pool_directory", help="a Decathlon-layout data set; its training images are fitted")
    parser.add_argument("new_image_directory", help="another data set; two of its images are registered")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--models", nargs="+", choices=["space", "paddit"], default=["space", "paddit"])
    parser.add_argument("--repeats", type=int, default=12, help="the number of new images; at least 2")
    parser.add_argument("--save", type=Path, help="a file for the fitted space")
    arguments = parser.parse_args()

    device, results = arguments.device, {}
    pool, options = decathlon_split(arguments.pool_directory)["training"], {"seed": 0, "progress": False}
    if "space" in arguments.models:  # First, so that its time includes the start of CUDA.
        space, results["space_fit"] = measure_seconds(device, DeformationSpace.fit, pool, device=device, **options)
        results["space_similarity"] = round(space.report.similarity, 4)
        if arguments.save:
            space.save(arguments.save)
        cases = [case for split in decathlon_split(arguments.new_image_directory).values() for case in split]
        images = [LoadImage(ensure_channel_first=True)(case["image"]).to(device) for case in cases[:2]]
        results |= measure_registration(space, images, device, arguments.repeats)
    if "paddit" in arguments.models:
        template, results["paddit_fit"] = measure_seconds(device, PADDITTemplate.fit, pool, device=device, **options)
        results["paddit_acceptance"] = round(template.report.acceptance, 3)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(json.dumps({"hardware": hardware, "pool_size": len(pool), "unit": "s"} | results))


if __name__ == "__main__":
    main()
