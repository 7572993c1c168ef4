"""Writes the files of one released format, and what that release computed from them.

Run it with that release first on the path: commit 64dfddb for format 1, 6288c1c for format 2 and d200d4f for format 3.

PYTHONPATH=CHECKOUT python tests/released/make_files.py tests/released/format_1
"""

import sys
from importlib import import_module
from pathlib import Path

import torch

import monai_deformaug as md

SHAPES = {2: (32, 36), 3: (16, 18, 14)}
NARROW_WIDTHS = [4, 6]  # a file states its predictor's widths, and the default ones take a megabyte


def narrow_predictor(cls, objective, num_channels, seed):
    torch.manual_seed(seed)
    return cls(objective, num_channels, NARROW_WIDTHS, num_stages=2)


def main(folder):
    import_module("monai_deformaug.registration.predictor").Predictor.untrained = classmethod(narrow_predictor)
    has_format_3 = folder.name == "format_3"
    make_phantoms = import_module(f"monai_deformaug.{'' if has_format_3 else 'demo.'}phantoms").make_phantoms
    images = {ndim: [case["image"] for case in make_phantoms(5, shape)] for ndim, shape in SHAPES.items()}
    options = {"seed": 0, "progress": False, "device": "cpu"}
    models = {
        "space_2d": md.DeformationSpace.fit(images[2][:4], steps=200, checkpoint=folder / "checkpoint.pt", **options),
        "space_3d": md.DeformationSpace.fit(images[3][:4], model="svf", steps=200, **options),
        "template": md.PADDITTemplate.fit(images[2][:4], steps=1, num_draws=8, **options),
    }
    if has_format_3:
        models["pairwise"] = md.DeformationSpace.fit(images[2][:4], steps=200, pairwise=True, **options)
        checkpoint = folder / "template_checkpoint.pt"
        md.PADDITTemplate.fit(images[2][:4], steps=1, num_draws=8, checkpoint=checkpoint, **options)
    expected = {}
    for name, model in models.items():
        model.save(folder / f"{name}.pt")
        own = images[3 if name == "space_3d" else 2]
        is_template = name == "template"
        transform = md.PADDIT(model, 1, time=1) if is_template else md.RandEigDeform(model, 1, r=3)
        expected[name] = {
            "deformation": transform.set_random_state(0).draw(own[0]).deformation.displacement
            if has_format_3
            else None,
            "details": transform.set_random_state(0).draw(own[0]).details if has_format_3 else None,
            "images": torch.stack([image.as_tensor() for image in own]),
            "affine": own[0].affine,
            "repr": repr(model),
            "report": str(model.report),
            "registered": model.register(*own[-1 if is_template else -2 :]).displacement,
            "sample": transform.set_random_state(0)(own[0]).as_tensor(),
        }
    expected["template"] |= {"image": models["template"].image.as_tensor(), "sigma": models["template"].sigma}
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
