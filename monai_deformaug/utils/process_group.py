"""The ranks of torch.distributed that share one fit. A lone process is a group of one, so a fit is written once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def process_rank(default: int = 0) -> int:
    return dist.get_rank() if _has_ranks() else default


def process_count() -> int:
    return dist.get_world_size() if _has_ranks() else 1


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    handle: Any = None

    @classmethod
    def join(cls, job: object) -> ProcessGroup:
        """All ranks if their ``job`` is equal, and otherwise this one alone. Every rank must call it."""
        if not _has_ranks() or dist.get_world_size() == 1:
            return cls()
        everyone = cls(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo"))
        jobs = list(everyone.map(lambda _: job, range(everyone.size)))
        return everyone if all(other == job for other in jobs) else cls()

    def map[Item, Result](self, work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """Every result, in order and on every rank, though each rank works on only its share. Errors are shared too.

        Results travel pickled, so their tensors should be on the CPU.
        """
        if self.size == 1:
            yield from map(work, items)
            return
        for start in range(0, len(items), self.size):
            outcomes: list[Any] = [None] * self.size
            try:
                mine: Any = work(items[start + self.rank]) if start + self.rank < len(items) else None
            except Exception as error:
                mine = error
            dist.all_gather_object(outcomes, mine, self.handle)
            for outcome in outcomes[: len(items) - start]:
                if isinstance(outcome, Exception):
                    raise outcome
                yield outcome

    def lead[Result](self, work: Callable[[], Result]) -> Result:
        """What the first rank makes of ``work``, on every rank."""
        (result,) = self.map(lambda _: work(), [None])
        return result

    def average(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor by its mean over the ranks."""
        if self.size > 1:
            tensors = list(tensors)
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            dist.all_reduce(flat, group=self.handle)
            for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors])):
                tensor.copy_(total.view(tensor.shape) / self.size)

    def own(self, generator: torch.Generator) -> torch.Generator:
        """A stream for this rank's share, from one that all ranks keep in step."""
        if self.size == 1:
            return generator
        return torch.Generator().manual_seed(int(torch.randint(2**31, (self.size,), generator=generator)[self.rank]))


ALONE = ProcessGroup()
