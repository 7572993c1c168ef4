"""What each of two gloo ranks does under torchrun, for test_distributed.py."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from monai.data import DataLoader, Dataset, DistributedSampler
from monai.utils import set_determinism

from monai_deformaug import DeformationSpace, PADDITTemplate, RandAdvEigDeformd, SelfLabelledDataset, fit_once
from monai_deformaug.data.phantoms import make_phantoms
from tests.support import KEYS, LOSS, SHAPES, images_of, small_network


def train(space, case, **loader_options):
    set_determinism(0)
    network = torch.nn.parallel.DistributedDataParallel(small_network(norm=True))
    dataset = Dataset([case], RandAdvEigDeformd(KEYS, space, network, LOSS, 1).set_random_state(0))
    optimiser, loader, records = torch.optim.SGD(network.parameters(), 0.1), DataLoader(dataset, **loader_options), []
    for _ in range(2):
        (batch,) = loader
        records.append(batch["image"].applied_operations[0][-1]["extra_info"])
        LOSS(network(batch["image"].as_tensor()), batch["label"].as_tensor()).backward()
        optimiser.step()
    return {name: [record[name] for record in records] for name in ("r", "weight_version")}


def train_on_the_pool(space, cases):
    """The pool cases that this rank came to trust, how many of them it trained on, and its final weights."""
    network = torch.nn.parallel.DistributedDataParallel(small_network())
    dataset = SelfLabelledDataset(cases[:3], images_of(cases[3:11]), space, network, start=0.8, pool_share=0.5)
    loader = DataLoader(dataset, batch_size=2, sampler=DistributedSampler(dataset))
    optimiser, count = torch.optim.Adam(network.parameters(), 0.03), 0
    for epoch in range(40):
        loader.sampler.set_epoch(epoch)
        dataset.step(epoch / 40)
        for batch in loader:
            optimiser.zero_grad()
            LOSS(network(batch["image"].as_tensor()), batch["label"].as_tensor()).backward()
            optimiser.step()
            count += int(batch["model_labelled"].sum())
    return {"trusted": list(dataset.trusted), "count": count, "weights": network.state_dict()}


def main(folder):
    dist.init_process_group("gloo")
    rank, cases = dist.get_rank(), make_phantoms(16, SHAPES[2])
    pool, options = images_of(cases[:12]), {"seed": 0, "progress": False, "device": "cpu", "distributed": True}
    space = DeformationSpace.fit(pool, steps=120, checkpoint=folder / "fitting.pt", **options)
    space.save(folder / f"space{rank}.pt")
    PADDITTemplate.fit(images_of(cases[:8]), steps=2, **options).save(folder / f"template{rank}.pt")
    results = {"main": train(space, cases[-1])}
    results["spawn"] = train(space, cases[-1], num_workers=1, multiprocessing_context="spawn")
    results["pool"] = train_on_the_pool(space, cases)
    folds = [pool[:4], [pool[0], *pool[4:7]]]
    DeformationSpace.fit(folds[rank], steps=1, **options).save(folder / f"fold{rank}.pt")
    DeformationSpace.fit(folds[rank], steps=1, **options | {"distributed": False}).save(folder / f"own{rank}.pt")
    if rank == 0:  # the other rank is at the barrier, so any meeting would fail
        results["alone"] = len(fit_once("space", pool[:4], folder / "rank0", None, {"steps": 1, "progress": False}))
    dist.barrier()
    results["once"] = len(fit_once("space", pool[:4], folder / f"rank{rank}", None, options | {"steps": 1}))
    torch.save(results, folder / f"results{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
