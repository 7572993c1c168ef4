"""Each part of the benchmark returns the rows of one table, with the header first."""

import os
import statistics
import sys
from functools import partial
from pathlib import Path

import peers
import torch
from clock import means, milliseconds, with_peak
from monai.data import DataLoader, Dataset, list_data_collate
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.transforms import Compose, RandCropByPosNegLabeld, RandSpatialCropd, RandSpatialCropSamplesd
from peers import CUBIC, LINEAR, SMOOTH
from subjects import KEYS, Pool, phantom

import monai_deformaug as md
from monai_deformaug.spatial import compilation, kernel_warp

RADIOGRAPH, SLICE, SMALL, LARGE, HUGE = (224, 224), (256, 256), (48, 64, 48), (192, 192, 160), (512, 512, 300)
CPU = torch.device("cpu")
LOSS = DiceCELoss(to_onehot_y=True, softmax=True)
STAT, COMPILED = "`RandStatDeformd`", "`RandStatDeformd`, compiled"


def network_for(ndim, device):
    return UNet(ndim, 1, 4, (16, 32, 64, 128), (2, 2, 2), num_res_units=2).to(device)


def ours(models, ndim=3, mode=LINEAR, crop=None):
    space, options = partial(models, "lddmm", ndim), {"prob": 1, "mode": mode, "crop": crop}
    transforms = {
        STAT: md.RandStatDeformd(KEYS, space(), **options),
        "`RandEigDeformd`": md.RandEigDeformd(KEYS, space(), **options),
        "`PADDITd`": md.PADDITd(KEYS, models("template", ndim), **options),
        "`RandBrainstormd`": md.RandBrainstormd(KEYS, space(), **options),
    }
    return {name: transform.set_random_state(0) for name, transform in transforms.items()}


def warm_times(transforms, case, turns=3):
    works = {name: partial(transform, case) for name, transform in transforms.items()}
    means(works, 0.3, 1)
    times = means(works, 1.0, turns)
    for name, transform in transforms.items():
        assert set(getattr(transform, "counts", ())) <= {"deformed", "shrunk"}, f"{name} left a sample as it was"
    return times


def compiled(transform, case):
    """The transform with its warp compiled, and checked against the plain one."""

    def fused(work, *arguments):
        os.environ[compilation.COMPILE_VARIABLE] = "1"
        try:
            return work(*arguments)
        finally:
            del os.environ[compilation.COMPILE_VARIABLE]

    draw = transform.draw(case)
    plain, quick = transform.apply(draw, case), fused(transform.apply, draw, case)
    assert fused(compilation.is_compile_enabled) and all(
        (plain[key].float() - quick[key]).abs().mean() < 1e-3 for key in KEYS
    )
    return partial(fused, transform)


def table(columns, own_names):
    """Each column's times. Ours are followed by how many times as fast they are as the fastest peer."""
    names = sorted(dict.fromkeys(name for times in columns.values() for name in times), key=own_names.__contains__)

    def format_cell(name, times):
        if name not in times:
            return ""
        fastest = min(time for other, time in times.items() if other not in own_names)
        ratio = f" ({fastest / times[name]:.1f}x)" if name in own_names else ""
        return f"{times[name]:.{2 if times[name] < 10 else 1}f}{ratio}"

    return [["Warm, ms", *columns], *([name, *(format_cell(name, t) for t in columns.values())] for name in names)]


def named(shape):
    return "x".join(map(str, shape))


def patches(models, device):
    columns = {}
    for size, count, shape in ((64, 1, LARGE), (96, 1, LARGE), (96, 4, LARGE), (128, 1, LARGE), (96, 1, HUGE)):
        crop = RandSpatialCropd(KEYS, size) if count == 1 else RandCropByPosNegLabeld(KEYS, "label", size, 1, 1, count)
        own, case = ours(models, crop=crop), phantom(shape, 0, device=device)
        times = warm_times(peers.patch_peers(size, count, device) | own, case)
        columns[f"{f'{count} x ' if count > 1 else ''}{size}³ of {named(shape)}"] = times
    return table(columns, list(own))


def whole_images(models, device):
    columns = {}
    for shape in (RADIOGRAPH, SLICE, SMALL, LARGE):
        own, case = ours(models, len(shape)), phantom(shape, 0, device=device)
        columns[named(shape)] = warm_times(peers.whole_image_peers(shape, device) | own, case)
    return table(columns, list(own))


def cubic(models, device):
    own, case = ours(models, mode=CUBIC), phantom(LARGE, 0, device=device)
    if device.type == "cpu":
        own[COMPILED] = compiled(own[STAT], case)
    elastic = peers.elastic(3, device, CUBIC)
    return table({f"{named(LARGE)}, cubic": warm_times({"MONAI `Rand3DElasticd`": elastic} | own, case, 1)}, list(own))


def first_calls(models, device):
    rows = []
    for shape in (SLICE, SMALL, LARGE):
        transform = md.RandStatDeformd(KEYS, models("lddmm", len(shape)), 1)
        works = [partial(transform, phantom(shape, seed, device=device)) for seed in range(8)]
        (_, peak), first = with_peak(works[0], device), statistics.median(map(milliseconds, works[1:]))
        rows.append([named(shape), f"{first:.0f}", f"{means({'': works[0]}, 0.4)['']:.2f}", f"{peak:.0f}"])
    return [[STAT, "A new image, ms", "Warm, ms", "Peak memory, MB"], *rows]


def launches(models, device):
    """On the tests' stand-in for a GPU, with the kernel counted and not run. This part must come last."""
    sys.path.append(str(Path(__file__).parents[3] / "tests" / "devices"))
    import standin

    kernel_warp.is_kernel_available = lambda device: device == standin.DEVICE
    kernel_warp._verify_variant = lambda variant, device: True
    kernel_warp.launch_kernel = lambda *_: standin._count("launches", "warp_kernel")
    case, rows = phantom(LARGE, 0, device=standin.DEVICE), []
    crop = RandCropByPosNegLabeld(KEYS, "label", 96, num_samples=4)
    for name, transform in ours(models, mode=None, crop=crop).items():
        transform(case)
        with standin.counting() as seen:
            for _ in range(256):
                transform(case)
        rows.append([name, f"{seen.launches / 256:.1f}", f"{(seen.reads + seen.uploads) / 256:.3f}"])
    return [[f"A warm call for 4 x 96³ of {named(LARGE)}", "Launches", "Host stalls"], *rows]


def adversarial(models, device):
    rows = []
    for shape in (SLICE, SMALL, LARGE):
        case, network = phantom(shape, 0, device=device), network_for(len(shape), device).eval().requires_grad_(False)

        def input_gradient(case, network=network):
            image = case["image"].as_tensor()[None].clone().requires_grad_()
            return torch.autograd.grad(LOSS(network(image), case["label"].as_tensor()[None]), image)

        transforms = {
            "alone": input_gradient,
            "eig": md.RandAdvEigDeformd(KEYS, models("lddmm", len(shape)), network, LOSS, 1),
        }
        times = warm_times(transforms, case, turns=5)
        affine = milliseconds(partial(md.RandAdvAffined(KEYS, network, LOSS, 1), case)) if shape != LARGE else None
        figures = [f"{times['alone']:.0f}", f"{times['eig']:.0f}", f"{times['eig'] / times['alone']:.2f}"]
        rows.append([str(shape), *figures, "not timed" if affine is None else f"{affine:.0f}"])
    return [["Shape", "Input gradient alone, ms", "`RandAdvEigDeformd`, ms", "Ratio", "`RandAdvAffined`, ms"], *rows]


def batch_step(models, device):
    batch, network = list_data_collate([phantom(SMALL, seed) for seed in range(4)]), network_for(3, device)
    optimiser = torch.optim.Adam(network.parameters())

    def train(prepare):
        image, label = (values.as_tensor() for values in prepare(batch, device))
        optimiser.zero_grad()
        LOSS(network(image), label).backward()
        optimiser.step()

    steps = {name: md.DeformBatch(transform) for name, transform in ours(models).items()}
    for step in steps.values():
        step(batch, device)
    steps = {"None": lambda batch, device: [batch[key].to(device) for key in KEYS]} | steps
    times = means({name: partial(train, prepare) for name, prepare in steps.items()}, turns=15)
    rows = [[name, f"{time:.1f}", f"{time / times['None']:.2f}"] for name, time in times.items()]
    return [["`DeformBatch` with", "Training step, ms", "Ratio"], *rows]


def loader(models, device):
    """Each volume is new to the first epoch, and gives four patches each time that it is read.

    The workers are forked: under forkserver the first epoch would mostly time their import of torch and MONAI.
    """
    cases, crop, rows = [phantom(LARGE, seed) for seed in range(16)], RandSpatialCropSamplesd(KEYS, 96, 4), []
    pipelines = {name: Compose([crop, warp]) for name, warp in peers.whole_image_peers([96] * 3, CPU).items()}
    pipelines = {name: pipelines[name] for name in (SMOOTH, peers.DISTORTION, "mriaug") if name in pipelines}
    for name, pipeline in (pipelines | {STAT: md.RandStatDeformd(KEYS, models("lddmm"), 1, crop=crop)}).items():
        batches = DataLoader(Dataset(cases, pipeline), 2, persistent_workers=True, multiprocessing_context="fork")
        first, _, later = (milliseconds(lambda batches=batches: sum(1 for _ in batches)) for _ in range(3))
        rows.append([name, *(f"{4000 * len(cases) / time:.1f}" for time in (first, later))])
    return [["96³ patches a second from two workers", "First epoch", "Later"], *rows]


def register(models, device):
    rows = []
    for shape in (SLICE, SMALL, LARGE):
        pair = [phantom(shape, seed, device=device)["image"] for seed in range(2)]
        work = partial(models("lddmm", len(shape)).register, *pair)
        rows.append([str(shape), f"{milliseconds(work):.0f}", f"{means({'': work})['']:.0f}"])
    return [["`register`", "First call, ms", "Warm, ms"], *rows]


def fits(models, device):
    rows = []
    for model_class, count in ((md.DeformationSpace, 200), (md.PADDITTemplate, 30)):
        time, peak = with_peak(
            partial(model_class.fit, Pool(count, LARGE), device=device, seed=0, progress=False), device
        )
        rows.append([f"`{model_class.__name__}.fit` on {count} volumes", f"{time / 1000:.0f}", f"{peak:.0f}"])
    return [["At the defaults", "s", "Peak, MB"], *rows]


PARTS = {
    part.__name__: part
    for part in (patches, whole_images, first_calls, loader, batch_step, cubic, adversarial, register, fits, launches)
}
