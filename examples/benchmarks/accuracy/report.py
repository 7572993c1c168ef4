"""The table and the plot of every score in a folder."""

import json
from collections import defaultdict

import numpy as np
from matplotlib.figure import Figure

FIGURES = ["dice", "mean_mm", "median_mm", "p95_mm"]


def paired_interval(differences, resamples=10_000):
    """95% of the mean of ``(draws, cases)``, resampling both the draws of the labelled cases and the scored cases."""
    random = np.random.default_rng(0)
    draws, cases = (random.multinomial(n, [1 / n] * n, resamples) / n for n in differences.shape)
    return np.percentile(np.einsum("rd,dc,rc->r", draws, differences, cases), [2.5, 97.5])


def write_report(folder, reference, title):
    arms = defaultdict(dict)
    for run in (json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))):
        arms[run["arm"]][run["seed"]] = np.array([[case[name] for name in FIGURES] for case in run["cases"]])
    lines = [
        "| Arm | Dice | Each draw | Against the baseline, 95% interval | Surface distance, mm: mean | median | 95th |",
        "|---|---|---|---|---|---|---|",
    ]
    gains = {}
    for arm, runs in sorted(arms.items(), key=lambda item: np.mean(list(item[1].values()), (0, 1))[0]):
        dice, *distances = np.mean(list(runs.values()), (0, 1))
        paired = np.array(
            [runs[seed][:, 0] - theirs[:, 0] for seed, theirs in arms.get(reference, {}).items() if seed in runs]
        )
        if len(paired) and arm != reference:
            gains[arm] = paired.mean(), *paired_interval(paired)
        cells = [
            f"`{arm}`",
            f"{dice:.2f}",
            ", ".join(f"{runs[seed][:, 0].mean():.1f}" for seed in sorted(runs)),
            "{:+.2f} ({:+.2f} to {:+.2f})".format(*gains[arm]) if arm in gains else "",
            *(f"{distance:.2f}" for distance in distances),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    table = "\n".join(lines)
    (folder / "table.md").write_text(table + "\n")
    if gains:
        plot(gains, {arm: len(arms[arm]) for arm in gains}, f"{title}, {folder.name} cases", folder / "plot.png")
    return table


def plot(gains, num_draws, title, path):
    figure = Figure(figsize=(7.5, 1.2 + 0.27 * len(gains)), layout="constrained")
    axes = figure.subplots()
    for arm, (mean, low, high) in sorted(gains.items(), key=lambda item: item[1]):
        name = f"{arm.split()[0] if arm.startswith('all') else arm} ({num_draws[arm]})"
        axes.errorbar(mean, name, xerr=[[mean - low], [high - mean]], fmt="o", color="C1" if "stat" in arm else "C0")
    axes.axvline(0, color="grey", linewidth=1)
    axes.set_xlabel("Dice minus that of the baseline, with 95% interval")
    axes.set_ylabel("Arm (draws of the labelled cases)")
    axes.set_title(title, parse_math=False)
    figure.savefig(path, dpi=100)
