"""The kernel agrees with the torch resampler. test_kernel.py runs this on a GPU, or else in Triton's interpreter."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from monai_deformaug import Deformation, Grid
from monai_deformaug.spatial import kernel_warp
from monai_deformaug.spatial.dtypes import convert_dtype
from monai_deformaug.spatial.torch_warp import warp_box
from monai_deformaug.spatial.warp_job import Source
from monai_deformaug.spatial.warping import warp_jobs
from monai_deformaug.utils.devices import CPU

DEVICE = torch.device("cuda:0") if torch.cuda.is_available() else CPU
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES += [torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64, torch.bool]
PADDINGS = ["background", "border", "zeros", "reflection", 1]
verify_variant = kernel_warp._verify_variant.__wrapped__


@pytest.fixture(autouse=True, scope="module")
def launches():
    """Enable the kernel without its own first check, which would hide a fault by falling back, and list launches."""
    row_counts, launch = [], kernel_warp.launch_kernel
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel_warp, "is_kernel_available", lambda device: device == DEVICE)
        patch.setattr(kernel_warp, "_verify_variant", lambda variant, device: True)
        patch.setattr(
            kernel_warp, "launch_kernel", lambda table, *a: (row_counts.append(len(table)), launch(table, *a))
        )
        yield row_counts


def create_job(shape, keys, box_count, generator, device, source_device=None):
    """A job onto another grid. Its positions are 1/512 beyond a multiple of 1/256, so no rounding is a tie."""

    def draw_integers(low, high, *size):
        return torch.randint(low, high, size or (len(shape),), generator=generator)

    node_counts = draw_integers(2, 4)
    output_shape = ((node_counts - 1) * 2 ** draw_integers(0, 3) + 1).tolist()
    matrix = torch.eye(len(shape) + 1).double()
    matrix[:-1] += draw_integers(-1, 2, len(shape), len(shape) + 1) / 4
    matrix[:-1, -1] += torch.tensor(shape) // 3 + 1 / 512
    field = draw_integers(-12, 13, len(shape), *node_counts.tolist()) / 4
    sources, boxes = [], []
    for dtype, channel_count, order, padding in keys:
        values = 200 * torch.rand(*shape[::-1], channel_count, generator=generator) - 60
        values = convert_dtype(values, dtype).to(source_device or device).permute(*reversed(range(len(shape) + 1)))
        sources.append(Source.from_modes(values if channel_count % 2 else values.contiguous(), order, padding))
    for _ in range(box_count):
        ends = [sorted(torch.randperm(size + 1, generator=generator)[:2].tolist()) for size in output_shape]
        boxes.append(tuple(slice(*pair) for pair in ends))
    return Deformation(field, Grid(output_shape), Grid(shape), matrix).create_job(sources, boxes or None, device)


def assert_matches_torch(shapes, keys, box_count, seed, source_device=None):
    def create_jobs(*devices):
        generator = torch.Generator().manual_seed(seed)
        return [create_job(shape, keys, box_count, generator, *devices) for shape in shapes]

    for job, outputs in zip(create_jobs(CPU), warp_jobs(create_jobs(DEVICE, source_device), DEVICE), strict=True):
        for box, box_outputs in zip(job.boxes, outputs, strict=True):
            for actual, expected, (dtype, _, order, _) in zip(box_outputs, warp_box(job, box, CPU), keys, strict=True):
                # An interpolated value may round to the neighbouring value of a narrow dtype.
                tolerance = 0 if order == 0 else 0.02 if dtype in (torch.float32, torch.float64) else 1
                assert (actual.dtype, actual.device) == (dtype, DEVICE)
                torch.testing.assert_close(actual.cpu().double(), expected.double(), atol=tolerance, rtol=0)
                if not dtype.is_floating_point:
                    assert (actual.cpu().double() != expected.double()).sum() <= 1 + expected.numel() // 20


key_strategy = st.tuples(
    st.sampled_from(DTYPES), st.integers(1, 3), st.sampled_from([0, 1, 3]), st.sampled_from(PADDINGS)
).filter(lambda key: (key[0], key[2]) != (torch.bool, 3))


@settings(max_examples=30)
@given(
    shapes=st.integers(2, 3).flatmap(lambda n: st.lists(st.tuples(*[st.integers(1, 9)] * n), min_size=1, max_size=2)),
    keys=st.lists(key_strategy, min_size=1, max_size=2),
    box_count=st.integers(0, 2),
    seed=st.integers(0, 999),
)
def test_one_launch_gives_every_patch_of_every_key(launches, shapes, keys, box_count, seed):
    launches.clear()
    assert_matches_torch(shapes, keys, box_count, seed)
    assert launches == [len(shapes) * max(box_count, 1)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_rounded_as_torch_rounds_it(dtype):
    assert_matches_torch([(7, 6)], [(dtype, 2, 1, "background"), (dtype, 1, 0, 1)], 0, 0)


@pytest.mark.parametrize("padding", PADDINGS)
def test_cubic_patches_of_a_large_host_image_read_only_their_regions(padding):
    assert_matches_torch([(60, 70)], [(torch.float32, 2, 3, padding), (torch.uint8, 1, 0, padding)], 3, 1, CPU)


def test_distant_patches_are_prefiltered_separately():
    image = torch.rand(2, 90, 120, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    deformation = Deformation(torch.full((2, 2, 2), 0.3), Grid((90, 120)))
    boxes = [(slice(0, 6), slice(2, 9)), (slice(80, 90), slice(100, 104))]
    job = deformation.create_job([Source.from_modes(image, 3, "border")], boxes, DEVICE)
    assert len(kernel_warp._prepare_regions(job, DEVICE)[0]) == 2
    whole = deformation.warp(image, 3)
    for box, (patch,) in zip(boxes, warp_jobs([job], DEVICE)[0]):
        torch.testing.assert_close(patch, whole[:, *box], atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(2, 2**15 - 1, 2**15), (3, 2**15, 2**15)], ids=["int32", "int64"])
def test_offsets_hold_at_the_limit_on_voxels(shape):
    """The second image is a view of fewer than 2**31 voxels, whose offsets are larger. Few pages are ever touched."""
    storage = torch.empty(2, *shape, dtype=torch.uint8, device=DEVICE)
    image = storage[..., 2**14 :] if shape[0] == 3 else storage
    corner = torch.arange(16, dtype=torch.uint8, device=DEVICE).view(2, 2, 2, 2)
    image[:, -2:, -2:, -2:] = corner
    matrix = torch.eye(4).double()
    matrix[:-1, -1] = torch.tensor(image.shape[1:]) - 2
    deformation = Deformation(torch.zeros(3, 2, 2, 2), Grid((2, 2, 2)), Grid(image.shape[1:]), matrix)
    job = deformation.create_job([Source(image, 0, "border"), Source(image, 1, "border")], None, DEVICE)
    assert all(torch.equal(output, corner) for output in warp_jobs([job], DEVICE)[0][0])


@pytest.mark.parametrize("fault", [None, "mismatch", "compile error"])
def test_a_kernel_that_fails_its_first_check_warns_once_and_is_replaced(fault, monkeypatch):
    launch = kernel_warp.launch_kernel

    def launch_with_fault(table, *arguments):
        if fault == "compile error":
            raise RuntimeError("ptxas is missing")
        table[:, 7 + 2] += fault == "mismatch"  # The first voxel of the patch.
        launch(table, *arguments)

    monkeypatch.setattr(kernel_warp, "launch_kernel", launch_with_fault)
    monkeypatch.setattr(kernel_warp, "_verify_variant", verify_variant)
    monkeypatch.setattr(kernel_warp, "_failed_devices", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for keys in ([(torch.float32, 1, 3, "zeros"), (torch.uint8, 1, 0, 1)], [(torch.int16, 1, 1, "reflection")]):
            assert_matches_torch([(5, 6)], keys, 0, 0)
    assert sum("Triton kernel failed" in str(warning.message) for warning in caught) == (fault is not None)
