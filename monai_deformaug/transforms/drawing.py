"""Runs stages 1 and 2 for a transform: from its validated inputs to draws that are safe to apply."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_deformaug.data.images import Image
from monai_deformaug.registration.content_key import get_content_keys
from monai_deformaug.spatial.deformation import Deformation
from monai_deformaug.spatial.node_fields import compute_node_positions
from monai_deformaug.spatial.precision import without_autocast
from monai_deformaug.transforms.constraints import create_not_finite_error, enforce_constraints
from monai_deformaug.transforms.draw import Draw
from monai_deformaug.transforms.generator import BatchGenerator
from monai_deformaug.transforms.landmarks import Landmarks
from monai_deformaug.transforms.patches import Candidates, PatchSampler
from monai_deformaug.transforms.prefetch import PrefetchQueue
from monai_deformaug.transforms.sampler import BatchSampler, Case, Proposal, Sampler
from monai_deformaug.utils.cache import BoundedCache

# For the patch centres and landmarks of a transform that has no model.
_CACHE_BYTES_WITHOUT_MODEL = 2**27
_MAX_IMAGES_PER_CASE = 3


class DrawRequest(NamedTuple):
    """
    Attributes:
        channels: the image under each image key.
        is_applied: False for a sample that is skipped, and at most cropped.
        device: where the sample will be resampled.
        guides: `PatchSampler.get_guides`.
    """

    channels: tuple[Image, ...]
    label: Tensor | None
    seed: int
    is_applied: bool
    device: torch.device
    guides: tuple[bool, Sequence[Tensor]] = False, ()


class _ContentKeys(NamedTuple):
    """Each is empty where the draw does not depend on those tensors."""

    channels: tuple[str, ...]
    label: tuple[str, ...]
    guides: tuple[str, ...]


@dataclass
class Drawer:
    """
    Attributes:
        name: of the transform, for messages.
        moves_centres: whether the tensor that guides ``patches`` is deformed too.
    """

    name: str
    sampler: BatchSampler
    patches: PatchSampler | None = None
    moves_centres: bool = True
    _queue: PrefetchQueue = field(default_factory=PrefetchQueue)
    _own_cache: BoundedCache | None = None

    @property
    def cache(self) -> BoundedCache:
        if self.sampler.model is not None:
            return self.sampler.model.cache
        self._own_cache = self._own_cache or BoundedCache(_CACHE_BYTES_WITHOUT_MODEL)
        return self._own_cache

    def reset(self) -> None:
        """Discard the prefetched draws, so that the next ones follow from their requests' seeds."""
        self._queue.clear(self.cache)

    def draw(self, requests: Sequence[DrawRequest]) -> list[Draw]:
        draws, direct = dict[int, Draw](), []
        for index, (request, keys) in enumerate(zip(requests, self._get_content_keys(requests))):
            if not request.is_applied and self.patches is None:
                draws[index] = Draw(details={"outcome": "skipped"}, shape=request.channels[0].shape)
            elif self.sampler.can_prefetch or (not request.is_applied and self.sampler.model is not None):
                draws[index] = self._take_prefetched(request, keys)
            else:
                direct.append((index, request, keys, BatchGenerator(request.seed)))
        if direct:
            indices, *arguments = zip(*direct)
            draws.update((index, batch[0]) for index, batch in zip(indices, self._create_draws(*arguments)))
        return [draws[index] for index in range(len(requests))]

    def create_case(self, request: DrawRequest, content_keys: Sequence[str] | None = None) -> Case:
        """Return the case as the sampler gets it."""
        channels, model = request.channels, self.sampler.model
        if model is None or not request.is_applied:
            return Case(channels, request.label, channels[0].grid, request.device)
        aligned = original = model.align(*channels, device=request.device, content_keys=content_keys)
        if isinstance(self.sampler, Sampler) and model.device != request.device:
            # A user's sampler mixes the model's fields with its own tensors, so they stay where the model is.
            key = original.key, model.device
            aligned = self.cache.get_or_compute(
                key, lambda: replace(original, values=original.values.to(key[1]), key=key)
            )
        return Case(channels, request.label, aligned.placement.grid, request.device, aligned)

    def _get_content_keys(self, requests: Sequence[DrawRequest]) -> list[_ContentKeys]:
        has_model, groups = self.sampler.model is not None, []
        for request in requests:
            channels = [image.values for image in request.channels] if request.is_applied and has_model else []
            # A sampler that looks at nothing chooses its own view.
            checks_view = request.is_applied and request.label is not None and (has_model or self.sampler.needs_label)
            groups.append((channels, [request.label] if checks_view else [], request.guides[1]))
        tensors = [tensor for group in groups for part in group for tensor in part]
        keys = iter(get_content_keys(tensors, by_identity=self.patches is not None))  # type: ignore[arg-type]
        return [_ContentKeys(*[tuple(islice(keys, len(part))) for part in group]) for group in groups]

    def _take_prefetched(self, request: DrawRequest, keys: _ContentKeys) -> Draw:
        assert self.sampler.model is not None
        image, lattice = request.channels[0], self.sampler.model.flow.grid
        key = keys, image.grid.key, image.has_affine, request.device

        def create_draws(generator: BatchGenerator) -> tuple[Draw, ...]:
            return self._create_draws([request], [keys], [generator])[0]

        estimated_bytes = 8 * lattice.ndim * lattice.numel  # A field and its node positions.
        return self._queue.take(key, request.seed, create_draws, self.cache, request.device, estimated_bytes)

    @torch.no_grad()
    @without_autocast()
    def _create_draws(
        self, requests: Sequence[DrawRequest], keys: Sequence[_ContentKeys], generators: Sequence[BatchGenerator]
    ) -> list[tuple[Draw, ...]]:
        cases = [self.create_case(request, key.channels) for request, key in zip(requests, keys)]
        regular = [index for index, case in enumerate(cases) if requests[index].is_applied and not case.is_outlier]
        selection = [cases[index] for index in regular], [generators[index] for index in regular]
        proposals = dict(zip(regular, self.sampler.sample_for_cases(*selection))) if regular else {}
        for index, case in enumerate(cases):
            self._warn_of_changing_images(case, keys[index])
            if case.is_outlier:
                proposals[index] = self.sampler.sample_for_outlier(case, generators[index])
        arguments = enumerate(zip(requests, keys, generators, cases))
        return [self._finish_draws(proposals.get(index, Proposal()), *values) for index, values in arguments]

    def _finish_draws(
        self, proposal: Proposal, request: DrawRequest, keys: _ContentKeys, generator: BatchGenerator, case: Case
    ) -> tuple[Draw, ...]:
        count, image, bias_fields = generator.count, request.channels[0], proposal.bias_fields
        grids = proposal.grids or (case.grid, case.grid)
        if bias_fields is not None and not bias_fields.isfinite().all():
            raise create_not_finite_error(self.name)
        deformations: Sequence[Deformation | None] = [None] * count
        parameters, strengths = None, np.ones(count)
        if proposal.compute_parameters is not None:
            # A deformation onto another grid has chosen its view.
            keeps_grid = grids[0].key == grids[1].key and grids[0].shape == case.grid.shape
            landmarks = self._get_landmarks(request, keys) if keys.label and keeps_grid else None
            fields, matrices, strengths = enforce_constraints(
                proposal.compute_parameters, count, grids, landmarks, self.name
            )
            positions, parameters = compute_node_positions(fields, matrices, grids[0].shape), (fields, matrices)
            deformations = Deformation.from_batch(fields.cpu().numpy(), matrices.numpy(), positions, *grids)
        boxes: Sequence[tuple | None] = [None] * count
        if self.patches is not None:
            candidates, shapes = self._get_candidates(request, keys), (grids[0].shape, image.shape)
            boxes = self.patches.choose_boxes(generator, candidates, shapes, parameters if self.moves_centres else None)
        is_unchanged = parameters is None and bias_fields is None
        outcome = "outlier" if case.is_outlier else "skipped" if is_unchanged else "deformed"
        details, fallbacks = proposal.details or [{}] * count, proposal.fallbacks or [False] * count
        return tuple(
            Draw(
                deformations[row],
                {**details[row], "strength": strength, "fallback": fallbacks[row], "outcome": outcome},
                None if bias_fields is None else bias_fields[row].clone(),
                fallbacks[row],
                grid=image.grid if image.has_affine else None,
                shape=image.shape,
                patches=boxes[row],
            )
            for row, strength in enumerate(strengths.tolist())
        )

    def _get_landmarks(self, request: DrawRequest, keys: _ContentKeys) -> Landmarks | None:
        label, device = request.label, request.device
        assert label is not None
        landmarks = self.cache.get_or_compute(
            ("landmarks", keys.label, device), lambda: Landmarks.from_label(label).to(device)
        )
        return None if landmarks.is_empty else landmarks

    def _get_candidates(self, request: DrawRequest, keys: _ContentKeys) -> Candidates | None:
        patches, device = self.patches, request.device
        if patches is None or not keys.guides:
            return None
        key = "candidates", keys.guides, patches.get_settings(), device
        return self.cache.get_or_compute(key, lambda: patches.find_candidates(*request.guides, device))

    def _warn_of_changing_images(self, case: Case, keys: _ContentKeys) -> None:
        """Warn once if one case keeps arriving with other intensities, since each version is registered anew."""
        source = case.channels[0].source
        if not keys.channels or (source is None and not keys.label):
            return
        identity = repr(source), keys.label, case.grid.key
        for index in range(_MAX_IMAGES_PER_CASE):
            if self.cache.get_or_compute((identity, index), lambda: keys.channels) == keys.channels:
                return

        def warn() -> bool:
            warnings.warn(
                f"{self.name} keeps receiving the same case with other intensities, and registers every version anew, "
                "which is slow. Move random intensity transforms after it in the pipeline.",
                stacklevel=2,
            )
            return True

        if case.label is None or case.label.bool().any():  # Different cases can share an empty label.
            self.cache.get_or_compute("has warned of changing images", warn)
