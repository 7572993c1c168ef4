"""Draws the manual's pictures of phantoms.

python examples/make_pictures.py docs
"""

import sys
from pathlib import Path

from monai_deformaug import DeformationSpace, RandStatDeformd, preview
from monai_deformaug.apps.demo.picture import save_samples
from monai_deformaug.data.phantoms import make_phantoms

if __name__ == "__main__":
    cases, folder = make_phantoms(24, (128, 128)), Path(sys.argv[1])
    space = DeformationSpace.fit([case["image"] for case in cases], steps=300, seed=0)
    preview(space, cases[0]["image"], cases[0]["label"]).savefig(folder / "preview.png", dpi=80)
    save_samples(cases[:1], RandStatDeformd(["image", "label"], space, 1).set_random_state(0), folder / "samples.png")
