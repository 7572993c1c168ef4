"""On a network from examples/decathlon.py: is the adversarial gradient right, and how hard are the samples?

python examples/benchmarks/adversary.py FOLDER space.pt weights.pt
"""

import argparse
import json
import statistics

import numpy as np
import torch
from measures import KEYS, load
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.transforms import DivisiblePadd, NormalizeIntensityd

from monai_deformaug import Deformation, DeformationSpace, RandAdvEigDeformd, RandEigDeformd, decathlon_split
from monai_deformaug.transforms.generator import BatchGenerator


def compare_with_finite_differences(transform, data):
    """The sampler's gradient against central differences through the real shooting and warp, in float64."""
    sampler, case = transform.sampler, transform.get_case(data | {"image": data["image"].double()})
    basis, probe = (
        sampler.compute_basis(case, np.arange(10)[None]),
        sampler.adversary.create_probe([case], [BatchGenerator(0)]),
    )
    modes, differences = (
        torch.tensordot(basis.modes.weights[0].float(), sampler.space.fields(case.aligned, range(10)), 1),
        [],
    )
    for mode, step in zip(modes, (0.002 * basis.modes.variances[0].sqrt()).tolist()):
        fields, _ = sampler.integrate(case.aligned, torch.stack([step * mode, -step * mode]))
        ahead, behind = (probe.compute_losses([Deformation(field, case.grid).warp(case.image)]) for field in fields)
        differences.append((ahead - behind) / (2 * step))
    gradient, expected = sampler.compute_gradients([case], [basis], probe)[0], torch.cat(differences)
    return float(torch.cosine_similarity(gradient, expected, 0, 1e-30)), float(
        (gradient - expected).norm() / expected.norm()
    )


@torch.no_grad()
def mean_loss(transform, cases, network, loss):
    transform.set_random_state(0)
    samples = [transform(case) for case in cases * 4]
    return round(statistics.mean(float(loss(network(s["image"][None]), s["label"][None])) for s in samples), 4)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("folder", "space", "weights"):
        parser.add_argument(name)
    parser.add_argument("--classes", type=int, default=3)
    arguments = parser.parse_args()

    files, space = decathlon_split(arguments.folder)["validation"][:6], DeformationSpace.load(arguments.space)
    cases = [DivisiblePadd(KEYS, 16)(NormalizeIntensityd("image")(load(case))) for case in files]
    channels, *shape = cases[0]["image"].shape
    network = UNet(len(shape), channels, arguments.classes, (16, 32, 64, 128), (2, 2, 2), num_res_units=2).eval()
    network.load_state_dict(torch.load(arguments.weights, map_location="cpu", weights_only=True))
    loss = DiceCELoss(to_onehot_y=True, softmax=True)

    transforms = {"none": RandEigDeformd(KEYS, space, 0), "random": RandEigDeformd(KEYS, space, 1, r=2)}
    for rule in ("paper", "steepest", "search"):
        transforms[rule] = RandAdvEigDeformd(KEYS, space, network, loss, 1, r=2, rule=rule)
    losses = {name: mean_loss(transform, cases, network, loss) for name, transform in transforms.items()}
    network.double()
    cosines, errors = zip(*(compare_with_finite_differences(transforms["paper"], case) for case in cases))
    print(json.dumps({"least_cosine": min(cosines), "largest_relative_error": max(errors), "loss_at_r=2": losses}))


if __name__ == "__main__":
    main()
