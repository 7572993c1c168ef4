"""The ``monai-deformaug`` command."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from monai_deformaug import __version__
from monai_deformaug.apps.catalogue import named_methods
from monai_deformaug.apps.cli import commands
from monai_deformaug.apps.cli.augment import augment
from monai_deformaug.apps.cli.label import label
from monai_deformaug.apps.demo.experiment import run_demo
from monai_deformaug.bundles.catalogue import BUNDLES, OVERLAYS

_FOLDER = "images, or a Decathlon or nnU-Net data set, whose training cases are read"


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {message}")
            options.pop("run")(**options)
    except (ValueError, OSError) as error:
        _tell(str(error).removeprefix(f"[Errno {getattr(error, 'errno', None)}] "))
        return 1
    except KeyboardInterrupt:
        _tell("interrupted. fit and augment go on from here if run again.")
        return 130
    return 0


def _tell(message: str) -> None:
    print("monai-deformaug:", " ".join(message.splitlines()), file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("monai-deformaug", description="Deformation augmentation learned from your scans.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="command")

    def command(name: str, run: Callable[..., None], summary: str) -> Callable[..., Any]:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser.add_argument

    add = command(
        "demo", run_demo, "train on generated phantoms with and without augmentation and the pool; needs no download"
    )
    add("--picture", type=_png, default=Path("demo.png"), help="where to save samples (%(default)s)")
    add("--steps", type=int, default=300, help="the length of each training (%(default)s)")
    add("--seed", type=int, default=0, help="chooses the phantoms and the weights (%(default)s)")

    add = command("fit", commands.fit, "learn how a folder's anatomy varies; needs no labels, and resumes if run again")
    add("folder", type=Path, help=_FOLDER)
    add("output", type=Path, help="the file to save the model to")
    models = ["lddmm", "svf", "displacement", "paddit"]
    add("--model", choices=models, default="lddmm", help="a kind of space, or PADDIT's template (%(default)s)")
    add("--steps", type=int, help="training steps of a space (1200), or EM iterations of a template (8)")
    add("--max-voxels", type=int, help="the size of the copies that are registered (131072 in 3D, 25600 in 2D)")
    add("--device", help="such as cpu or cuda:1; by default a GPU if there is one")
    add("--seed", type=int, default=0, help="makes the fit repeatable (%(default)s)")
    add("--overwrite", action="store_true", help="replace the output if it exists")

    add = command("check", commands.check, "show how each image aligns and what samples do to it, with a verdict")
    add("folder", type=Path, help=_FOLDER)
    add("model", type=Path, help="a space from fit")
    add("--output", type=_png, default=Path("check.png"), help="where to save the contact sheet (%(default)s)")
    add("--overwrite", action="store_true", help="replace the output if it exists")

    add = command("augment", augment, "write deformed image and label pairs; resumes if run again")
    add("folder", type=Path, help=_FOLDER)
    add("model", type=Path, help="a file from fit")
    add("output", type=Path, help="the folder that gets imagesTr, labelsTr and manifest.json")
    add("--labels", type=Path, help="a folder of labels named like the images; by default the data set's own")
    add("--method", choices=named_methods(), help="by default stat for a space and paddit for a template")
    add("--copies", type=int, default=5, help="samples of each case (%(default)s)")
    add("--seed", type=int, default=0, help="with a sample's name, decides its deformation (%(default)s)")
    add("--unlabelled", choices=["error", "skip", "keep"], default="error", help="images with no label (%(default)s)")
    add("--overwrite", action="store_true", help="replace files that came from other data or settings")

    add = command("label", label, "write model-made labels for the images that have none, with their trust")
    add("folder", type=Path, help=_FOLDER)
    add("model", type=Path, help="a space from fit")
    add("output", type=Path, help="the folder that gets the labels, or a new nnU-Net data set")
    add("--labels", type=Path, help="a folder of labels named like the images; by default the data set's own")
    add("--unlabelled", type=Path, help="a folder of images to label; by default the training cases without a label")
    add("--keep", type=float, default=0.75, help="the most trusted share, which joins an nnU-Net set (%(default)s)")
    add("--predictions", type=Path, help="a folder of labels that another trainer predicted, to vet and use")

    add = command("preview", commands.save_preview, "draw samples, their Jacobians, and the modes or the template")
    add("model", type=Path, help="a file from fit")
    add("image", type=Path, nargs="+", help="one scan, or a file for each of its channels")
    add("--label", type=Path, help="its label, to draw as contours")
    add("--output", type=_png, default=Path("preview.png"), help="where to save the picture (%(default)s)")
    add("--method", choices=named_methods(), help="by default stat for a space and paddit for a template")
    add("--plane", choices=["sagittal", "coronal", "axial"], help="by default axial, or that of a stack's thick slices")
    add("--seed", type=int, default=0, help="chooses the samples (%(default)s)")
    add("--overwrite", action="store_true", help="replace the output if it exists")

    add = command("register", commands.register, "align one file to another, and save the field and the moved image")
    add("model", type=Path, help="a space from fit")
    add("moving", type=Path, help="the image to move")
    add("fixed", type=Path, help="the image to move it onto")
    add("field", type=Path, help="the .nii.gz file that gets the displacement field, in ITK's and ANTs's form")
    add("--label", type=Path, help="the moving image's label, to move too")
    add("--refine-steps", type=int, default=0, help="steps of further optimisation, such as 30 (%(default)s)")
    add("--overwrite", action="store_true", help="replace the outputs if they exist")

    add = command("bundle", commands.bundle, "list the MONAI bundles and overlays, or copy one out")
    add("name", nargs="?", choices=BUNDLES | OVERLAYS, help="leave it out to list them")
    add("destination", nargs="?", type=Path, help="a new folder for a bundle, or a new file for an overlay")
    return parser


def _png(text: str) -> Path:
    if not text.lower().endswith(".png"):
        raise argparse.ArgumentTypeError(f"'{text}' must end in .png")
    return Path(text)
