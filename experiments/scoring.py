"""What the experiments on whole image data sets share: scores, and learning curves."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

import nnkernels as nk
from experiments import runner


def scored(gp: nk.GP, x: Any, y: Any, x_test: Any, labels: np.ndarray) -> dict[str, Any]:
    started = time.perf_counter()
    posterior = gp.condition(x, y)
    result = accuracy(posterior.mean(x_test), labels)
    return result | {"seconds": time.perf_counter() - started, **posterior.report(64)._asdict()}


def accuracy(outputs: Any, labels: np.ndarray) -> dict[str, float]:
    share = nk.data.accuracy(outputs, labels)
    return {"accuracy": share, "stderr": np.sqrt(share * (1 - share) / len(labels))}


def standardised_channels(data: nk.data.Dataset) -> nk.data.Dataset:
    mean, std = data.x_train.mean((0, 1, 2), float), data.x_train.std((0, 1, 2), float)
    return data._replace(x_train=(data.x_train - mean) / std, x_test=(data.x_test - mean) / std)


def in_rounds(data: nk.data.Dataset, n: int, n_test: int) -> nk.data.Dataset:
    """The first n / 10 images of each class, ordered so that every ten hold all classes."""
    rows = nk.data.balanced(data.y_train, n)
    rows = rows[data.y_train[rows].argsort(kind="stable")].reshape(10, -1).T.ravel()
    return nk.data.Dataset(
        data.x_train[rows], data.y_train[rows], data.x_test[:n_test], data.y_test[:n_test]
    )


def on_subsets(
    name: str, kernel: nk.Kernel, data: nk.data.Dataset, subsets: Sequence[slice]
) -> list[dict[str, Any]]:
    """The accuracy of interpolation from each run of training rows. No entry is computed twice."""
    with runner.resumable(f"{name}-{len(data.x_train)}-{len(data.x_test)}") as folder:
        own = nk.gram(kernel, data.x_train, out=folder / "train")[:]
        cross = nk.gram(kernel, data.x_test, data.x_train, out=folder / "test")[:]

    def score(rows: slice) -> dict[str, Any]:
        y = nk.data.one_hot(data.y_train[rows])
        weights = np.linalg.solve(own[rows, rows].astype(float), y)
        return {"n": len(y), **accuracy(cross[:, rows] @ weights, data.y_test)}

    return [*map(score, subsets)]


def draw_curve(
    ax: Axes, rows: Sequence[dict[str, Any]], along: str, name: str, joined: bool = False
) -> None:
    x, share, stderr = np.transpose([(r[along], r["accuracy"], r["stderr"]) for r in rows])
    nk.plots.points(ax, x, 100 * share, 100 * stderr, name=name, joined=joined)
    nk.plots.log_axis(ax, "x", x)
