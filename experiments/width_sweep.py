"""One network's kernels approach the limit as width^-1/2, whatever the architecture.

The MLP has the setting of Lee et al. 2019, arXiv:1902.06720: three hidden ReLU layers, on standard
normal inputs of dimension 1,024. The others run on digits.
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np

import nnkernels as nk
from experiments import runner

SETTINGS = {
    "seed": 0,
    "inputs": 8,
    "draws": 200,
    "widths": {
        "MLP": [64, 256, 1024, 4096, 16_384, 65_536],
        "CNN": [32, 64, 128, 256],
        "ResNet": [32, 64, 128, 256],
    },
}
QUICK = {"draws": 64, "widths": {"MLP": [256, 4096]}}
PUBLISHED = {"slope": -0.5}


def compute(*, seed: int, inputs: int, draws: int, widths: dict[str, list[int]]) -> dict[str, Any]:
    images = nk.data.standardise_images(nk.data.digits(10, seed).x_train[:inputs])
    conv, relu = nk.Conv((3, 3), b_std=0.1), nk.Relu()
    blocks = nk.Repeat(2, nk.Residual(relu, conv, relu, conv))
    cases = {
        "MLP": (nk.architectures.mlp(3), np.random.default_rng(seed).normal(size=(inputs, 1024))),
        "CNN": (nk.architectures.cnn(3), images),
        "ResNet": (nk.Sequential(conv, blocks, relu, nk.GlobalAvgPool(), nk.Dense()), images),
    }
    results = {}
    for name, own in widths.items():
        net, x = cases[name]
        key = jax.random.key(seed)
        sweep = nk.width_sweep(net, x, widths=own, draws=draws, key=key, dtype=np.float32)
        results[name] = {
            kind: {"distance": k.distance, "stderr": k.distance_stderr, "rate": k.rate}
            for kind, k in {"NNGP": sweep.nngp, "NTK": sweep.ntk}.items()
        }
    return results


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    fig, panels = nk.plots.figure(len(summary["results"]))
    for ax, (name, kernels) in zip(panels, summary["results"].items(), strict=True):
        errors = {
            f"{kind}, slope {nk.Rate(*found['rate'])}": (found["distance"], found["stderr"])
            for kind, found in kernels.items()
        }
        nk.plots.width_limit(ax, summary["settings"]["widths"][name], errors)
        nk.plots.label(ax, "Width", "Relative distance of one network", name)
    nk.plots.save(fig, out / "sweep.png")


if __name__ == "__main__":
    runner.main("width_sweep", compute, draw, SETTINGS, QUICK, PUBLISHED)
