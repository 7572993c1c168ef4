"""Trains and scores one network for each arm and seed. All else is the same in every run."""

import json
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from arms import ARMS, KEYS, USES_BASELINE
from monai.data import MetaTensor
from monai.losses import DiceCELoss
from monai.metrics.utils import get_edge_surface_distance
from monai.utils import set_determinism
from semi_supervised import IGNORED
from tqdm import trange

from monai_deformaug import DeformationSpace, decathlon_split, fit_once
from monai_deformaug.bundles import Plan, draw_cases, template_subjects
from monai_deformaug.data.files import write_file

TEMPLATE_SEEDS = range(3)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LOSS = DiceCELoss(to_onehot_y=True, softmax=True)


@dataclass
class Run:
    """What an arm may build its batches from. ``pool`` is the labelled ``cases`` and the ``unlabelled`` ones."""

    arguments: Any
    seed: int
    plan: Plan
    cases: list
    unlabelled: list
    network: torch.nn.Module
    space: Any
    template: Any
    loss: Any = LOSS
    facts: dict = field(default_factory=dict)

    @property
    def ndim(self):
        return len(self.plan.roi_size)

    @property
    def pool(self):
        return self.cases + self.unlabelled


class Experiment:
    def __init__(self, arguments):
        self.arguments, self._models, split = arguments, {}, decathlon_split(arguments.folder)
        self.pool, self.scored = split["training"], split[arguments.split]
        if arguments.split == "validation":  # too few to tune on, so every fourth training case joins them
            self.pool, self.scored = [c for n, c in enumerate(self.pool) if n % 4 < 3], self.scored + self.pool[3::4]
        self.folder = arguments.output / f"{arguments.labels}-labels-{arguments.steps}-steps" / arguments.split
        self.folder.mkdir(parents=True, exist_ok=True)

    @cached_property
    def plan(self):
        plan, coarser = Plan.measure(self.pool), self.arguments.coarser
        spacing = [coarser * step for step in plan.spacing_mm]
        return replace(plan, spacing_mm=spacing, roi_size=self.arguments.patch or plan.roi_size)

    def run_name(self, arm):
        if arm in USES_BASELINE:
            return f"{arm} with {self.run_name(self.arguments.baseline)}"
        return " ".join([arm, *(f"{value:g}" for value in self.arguments.random if arm.startswith("random"))])

    def score(self, arm, seed):
        """The mean Dice, from disk if it is there."""
        scores = self.folder / f"{self.run_name(arm)}, seed {seed}.json"
        if not scores.exists():
            set_determinism(seed)
            network = self.plan.network().to(DEVICE)
            facts = self._train(network, arm, seed)
            facts["cases"] = [self._measure(network.eval(), case) for case in self._scored_cases]
            write_file(scores, json.dumps({"arm": self.run_name(arm), "seed": seed} | facts).encode())
        return float(torch.tensor([case["dice"] for case in json.loads(scores.read_text())["cases"]]).mean())

    def _fitted(self, kind, cases, **options):
        key = kind, *options.values()
        if key == ("space", "lddmm") and self.arguments.space:
            return DeformationSpace.load(self.arguments.space)
        if key not in self._models:
            images = [case["image"] for case in cases]
            self._models[key] = fit_once(kind, images, self.arguments.output, self.plan.preprocessing(), options)
        return self._models[key]

    def _space(self, model="lddmm"):
        return self._fitted("space", self.pool, model=model)

    def _template(self):
        """One template serves all draws, so it is built from their labelled cases first."""
        labelled = [case for seed in TEMPLATE_SEEDS for case in draw_cases(self.pool, self.arguments.labels, seed)]
        return self._fitted("template", template_subjects(labelled, self.pool))

    def _load(self, files):
        """Without the files' headers, which every transform would copy."""
        cases, meta = map(self.plan.preprocessing(), files), {"original_affine": None}
        return [{key: MetaTensor(case[key].as_tensor(), case[key].affine, meta) for key in KEYS} for case in cases]

    @cached_property
    def _scored_cases(self):
        return self._load(self.scored)

    @cached_property
    def _pool_cases(self):
        return self._load(self.pool)

    def _train(self, network, arm, seed):
        steps, drawn = (
            self.arguments.steps,
            list(map(self.pool.index, draw_cases(self.pool, self.arguments.labels, seed))),
        )
        cases, others = (
            [self._pool_cases[n] for n in drawn],
            [c for n, c in enumerate(self._pool_cases) if n not in drawn],
        )
        run = Run(self.arguments, seed, self.plan, cases, others, network, self._space, self._template)
        optimiser = torch.optim.Adam(network.parameters(), 2e-3, fused=True)
        schedule, start = torch.optim.lr_scheduler.PolynomialLR(optimiser, steps, power=0.9), time.monotonic()
        for _, (image, label) in zip(
            trange(steps, desc=f"{arm}, seed {seed}", leave=False, disable=None), ARMS[arm](run)
        ):
            optimiser.zero_grad()
            loss_of(network(image.to(DEVICE)), label.to(DEVICE)).backward()
            optimiser.step()
            schedule.step()
        return run.facts | {"seconds": time.monotonic() - start}

    @torch.no_grad()
    def _measure(self, network, case):
        """Each figure is a mean over the structures that the case has."""
        predicted = self.plan.inferer()(case["image"].as_tensor()[None].to(DEVICE), network)[0].argmax(0).cpu()
        label, rows = case["label"].as_tensor()[0], []
        for value in label[label > 0].unique():
            ours, theirs = predicted == value, label == value
            distances = surface_distances(ours, theirs, self.plan.spacing_mm)
            dice = 200 * (ours & theirs).sum() / (ours.sum() + theirs.sum())
            rows.append([dice, distances.mean(), distances.quantile(0.5), distances.quantile(0.95)])
        return dict(zip(["dice", "mean_mm", "median_mm", "p95_mm"], torch.tensor(rows).mean(0).tolist()))


def loss_of(logits, label):
    """Ignored voxels are made right, so that they neither cost nor teach anything."""
    ignored = label == IGNORED
    if ignored.any():
        certain_background = 30 * torch.eye(logits.shape[1])[0].view(-1, *[1] * (logits.ndim - 2)).to(logits)
        logits, label = torch.where(ignored, certain_background, logits), label.clamp(min=0)
    return LOSS(logits, label)


def surface_distances(first, second, spacing_mm):
    """From each surface's voxels to the other surface. A structure that was missed counts as half the diagonal."""
    if not first.any():
        return (torch.tensor(first.shape) * torch.tensor(spacing_mm)).norm()[None] / 2
    return torch.cat(get_edge_surface_distance(first, second, spacing=spacing_mm, symmetric=True)[1]).float()
