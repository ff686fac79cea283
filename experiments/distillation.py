"""A few images, learned through the kernel, that stand in for all of MNIST.

Gradient descent moves the training images of a kernel ridge regression so that it predicts real
ones well. Their labels stay fixed. Nguyen, Chen and Lee 2021, arXiv:2011.00050.
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import nnkernels as nk
from experiments import runner

SETTINGS = {"seed": 0, "data": "mnist", "sizes": [10, 100], "steps": 1000, "random_draws": 10}
QUICK = {"data": "digits", "sizes": [10], "steps": 100, "random_draws": 3}
GP = nk.GP(nk.NTK(nk.architectures.mlp(1, b_std=0.1)), noise_var=1e-3)
BATCH, ADAM, CLASSES = 1000, optax.adam(0.02), 10


def compute(*, seed: int, data: str, sizes: list[int], steps: int, random_draws: int) -> Any:
    images = nk.data.mnist() if data == "mnist" else nk.data.digits()
    rng = np.random.default_rng(seed)
    mean, scale = images.x_train.mean(0), images.x_train.std()
    x, x_test = ((part - mean) / scale for part in (images.x_train, images.x_test))
    y = nk.data.one_hot(images.y_train)

    def drawn(size: int) -> np.ndarray:
        """As many random rows of each class, in the order of the classes."""
        each = (np.flatnonzero(images.y_train == label) for label in range(CLASSES))
        return np.concatenate([rng.choice(rows, size // CLASSES, replace=False) for rows in each])

    def accuracy(support: Any, targets: Any) -> float:
        return nk.data.accuracy(GP.condition(support, targets).mean(x_test), images.y_test)

    results = []
    for size in sizes:
        draws = [drawn(size) for _ in range(random_draws)]
        support, targets = x[draws[0]].astype(float), y[draws[0]]
        state = ADAM.init(support)
        for _ in nk.track(range(steps), steps, f"{size} images"):
            rows = rng.integers(len(x), size=BATCH)
            support, state = improved(support, state, targets, x[rows], y[rows])
        pixels = np.clip(mean + scale * support, 0, 1)[..., 0]
        results.append(
            {
                "learned": accuracy(support, targets),
                "random": nk.mean_and_stderr([accuracy(x[rows], y[rows]) for rows in draws]),
                "images": [
                    [row.tobytes().hex() for row in image] for image in np.uint8(255 * pixels)
                ],
            }
        )
    return results


@jax.jit
def improved(support: Any, state: Any, targets: Any, x: Any, y: Any) -> tuple[Any, Any]:
    slopes = jax.grad(lambda own: ((GP.condition(own, targets).mean(x) - y) ** 2).mean())(support)
    updates, state = ADAM.update(slopes, state)
    return support + updates, state


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    results, sizes = summary["results"], summary["settings"]["sizes"]
    fig, (left, *sheets) = nk.plots.figure(1 + len(sizes))
    places = np.arange(len(sizes))
    nk.plots.points(left, places, [100 * row["learned"] for row in results], name="learned")
    random = 100 * np.transpose([row["random"] for row in results])
    nk.plots.points(left, places, *random, name="random ± standard error", series=1)
    left.set_xticks(places, sizes)
    left.set(xlim=(-0.5, len(sizes) - 0.5), ylim=(0, 100))
    nk.plots.label(
        left, "Training images", "Test accuracy, %", "Kernel ridge regression", legend="lower left"
    )
    for ax, size, row in zip(sheets, sizes, results, strict=True):
        images = np.array(
            [[list(bytes.fromhex(line)) for line in image] for image in row["images"]]
        )
        lines = max(2, size // CLASSES)
        ax.imshow(np.block([[*line] for line in np.split(images, lines)]), cmap="gray")
        ax.axis("off")
        nk.plots.label(ax, "", "", f"{size} learned images")
    nk.plots.save(fig, out / "distillation.png")


if __name__ == "__main__":
    runner.main("distillation", compute, draw, SETTINGS, QUICK)
