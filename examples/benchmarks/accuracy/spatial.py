"""The spatial augmentations: each is a function from a run to its transform, and optionally a call before each step."""

import math
import random

import torch
from monai import transforms
from monai.transforms.utils import create_rotate

import monai_deformaug as md
from monai_deformaug.spatial.grid import homogeneous
from monai_deformaug.spatial.noise import create_smooth_noise

KEYS = ["image", "label"]
RESAMPLING = {"mode": ["bilinear", "nearest"], "padding_mode": "border"}


def monai_elastic(ndim, radians, scale, voxels, prob, shift):
    """Affine and elastic in one resampling. ``voxels`` is the largest root mean square of each elastic component."""
    affine = {"rotate_range": [radians] * (3 if ndim == 3 else 1), "scale_range": [scale] * ndim}
    options = affine | RESAMPLING | {"translate_range": [shift] * ndim, "prob": prob}
    if ndim == 2:
        return transforms.Rand2DElasticd(KEYS, (24, 24), (0, voxels), **options)
    smoothed_noise = (3 * (2 * math.sqrt(math.pi) * 5) ** 3) ** -0.5  # of U(-1, 1) under a Gaussian of 5 voxels
    return transforms.Rand3DElasticd(KEYS, (4, 6), (0, voxels / smoothed_noise), **options)


class AffineAndElastic(md.Sampler):
    """What ``Rand3DElasticd`` draws, but in millimetres and on coarse nodes. MONAI's own takes longer than training."""

    def __init__(self, radians, scale, voxels, shift):
        self.radians, self.scale, self.voxels, self.shift = radians, scale, voxels, shift

    def draw(self, case, generator):
        grid, unit = case.grid, min(case.grid.spacing_mm)
        per_unit, middle = unit / torch.tensor(grid.spacing_mm), (torch.tensor(grid.shape) - 1) / 2
        turns, sizes, shifts = 2 * torch.rand(3, 3, generator=generator) - 1
        turn = torch.as_tensor(create_rotate(3, (self.radians * turns).tolist())[:3, :3]).float()
        linear = per_unit[:, None] * turn * (1 + self.scale * sizes) / per_unit
        matrix = homogeneous(linear, middle - linear @ middle + self.shift * shifts * per_unit)
        width = int(torch.randint(4, 7, (), generator=generator)) * unit / grid.typical_extent_mm
        nodes = grid.coarsened((3 * per_unit).tolist())
        noise = create_smooth_noise(lambda shape: torch.randn(3, *shape, generator=generator), nodes, width)
        size = self.voxels * torch.rand((), generator=generator) * per_unit.view(3, 1, 1, 1)
        return md.Draw(md.Deformation(size * noise, grid, matrix=matrix))


def cropper(run):
    """For a transform that resamples only its patch."""
    return transforms.RandCropByPosNegLabeld(KEYS, "label", run.plan.roi_size, pos=2, allow_smaller=True)


def tuned_monai(run):
    return monai_elastic(run.ndim, *run.arguments.random, shift=3.5)


def tuned_random(run):
    if run.ndim == 2:
        return tuned_monai(run)
    *sizes, prob = run.arguments.random
    return md.RandDeformd(KEYS, AffineAndElastic(*sizes, shift=3.5), prob, **RESAMPLING, crop=cropper(run))


def nnunet(run):
    """nnU-Net's default: a turn and a change of size at a chance of 0.2 each, and mirroring. It has no elastic warp."""
    is_flat = run.ndim == 2 or max(run.plan.spacing_mm) > 3 * min(run.plan.spacing_mm)
    turns = [0, 0, math.pi] if is_flat else [math.pi / 6] * 3

    def deform(case):
        angles = [random.uniform(-turn, turn) for turn in turns[-1 if run.ndim == 2 else 0 :]]
        size, turned, scaled = random.uniform(0.7, 1.4), random.random() < 0.2, random.random() < 0.2
        if turned or scaled:
            sizes = [size if scaled else 1] * run.ndim
            case = transforms.Affined(KEYS, angles if turned else None, scale_params=sizes, **RESAMPLING)(case)
        axes = [axis + 1 for axis in range(run.ndim) if random.random() < 0.5]
        return {key: case[key].flip(axes) for key in KEYS}

    return deform


def b_splines(run):
    """PADDIT's best baseline: 8 control points an axis that move by 4 voxels in 200, kept as 2% of the extent."""

    def deform(case):
        if random.random() >= 2 / 3:
            return case
        shape = case["image"].shape[1:]
        field = 0.02 * torch.tensor(shape).view(-1, *[1] * run.ndim) * torch.randn(run.ndim, *[8] * run.ndim)
        distances = (torch.linspace(1, 6, 21)[:, None] - torch.arange(8)).abs()
        basis = ((2 - distances).relu() ** 3 - 4 * (1 - distances).relu() ** 3) / 6
        for _ in shape:
            field = torch.tensordot(field, basis, dims=([1], [1]))
        deformation = md.Deformation(field, md.Grid(shape))
        return dict(zip(KEYS, deformation.warp_all([case[key] for key in KEYS], [1, 0], ["border"] * 2)))

    return deform


def adv_affine(run):
    """Offline, as in the paper: twenty backward passes for each fresh sample would take ten times the training."""
    transform, samples = md.RandAdvAffined(KEYS, run.network, run.loss, 1).set_random_state(run.seed), {}

    def before_step(step):
        if step == run.arguments.steps * 35 // 100:
            samples.update({id(case): [transform(case) for _ in range(5)] for case in run.cases})

    return lambda case: random.choice(samples[id(case)]) if samples and random.random() < 0.5 else case, before_step


def adv_eig(model="lddmm", schedule=None, **options):
    def build(run):
        transform = md.RandAdvEigDeformd(KEYS, run.space(model), run.network, run.loss, **options)
        if schedule is None:
            return transform
        return transform, md.AdvEigSchedule(transform, run.cases, schedule, run.arguments.steps).step

    return build


SPATIAL = {
    "none": lambda run: transforms.Identityd(KEYS),
    "random": tuned_random,
    "random-monai": tuned_monai,
    "nnunet": nnunet,
    "paper-random": lambda run: monai_elastic(run.ndim, math.radians(15), 0, 1.0, 0.5, shift=15),
    "paper-b-splines": b_splines,
    "adv-affine": adv_affine,
    "brainstorm": lambda run: md.RandBrainstormd(KEYS, run.space()),
    "eig": lambda run: md.RandEigDeformd(KEYS, run.space()),
    "adveig": adv_eig(),
    "adveig-fixed-r": adv_eig(r=2),
    "adveig-offline": adv_eig(schedule="offline"),
    "adveig-online": adv_eig(schedule="online"),
    "adveig-displacement": adv_eig("displacement"),
    "adveig-displacement-fixed-r-offline": adv_eig("displacement", "offline", r=2),
    "paddit": lambda run: md.PADDITd(KEYS, run.template()),
    "paddit-transport": lambda run: md.PADDITd(KEYS, run.template(), transport=True),
    "stat": lambda run: md.RandStatDeformd(KEYS, run.space(), crop=cropper(run)),
    "stat-appearance": lambda run: md.RandStatDeformd(KEYS, run.space(), appearance=1, crop=cropper(run)),
}
