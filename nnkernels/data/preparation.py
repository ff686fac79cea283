"""Classification as regression: subsets, scaling, targets and scores."""

import numpy as np
from numpy.typing import ArrayLike

from nnkernels.checks import as_count, as_labels, as_rows


def balanced(labels: ArrayLike, n: int) -> np.ndarray:
    """The indices, in order, of the first n / classes rows of each class."""
    labels = as_labels(labels)
    classes, counts = np.unique(labels, return_counts=True)
    each, extra = divmod(as_count(n, "n"), len(classes))
    if extra or each > counts.min():
        raise ValueError(
            f"n must be a multiple of the {len(classes)} classes, and at most "
            f"{counts.min() * len(classes)}, not {n}."
        )
    return np.sort(np.concatenate([np.flatnonzero(labels == c)[:each] for c in classes]))


def standardise_images(images: ArrayLike) -> np.ndarray:
    """Each image shifted and scaled to mean 0 and variance 1. A blank image becomes 0."""
    images = as_rows(images, "images").astype(np.float64)
    pixels = tuple(range(1, images.ndim))
    blank = np.ptp(images, pixels, keepdims=True) == 0
    deviation = np.where(blank, np.inf, images.std(pixels, keepdims=True))
    return (images - images.mean(pixels, keepdims=True)) / deviation


def one_hot(labels: ArrayLike, classes: int = 10) -> np.ndarray:
    """Targets with mean 0: for ten classes, 0.9 at the label and -0.1 elsewhere."""
    return np.eye(classes)[as_labels(labels, classes)] - 1 / classes


def accuracy(outputs: ArrayLike, labels: ArrayLike) -> float:
    """The share of rows whose largest output is at the label."""
    scores, labels = as_rows(outputs, "outputs"), as_labels(labels)
    if scores.shape[:-1] != labels.shape:
        raise ValueError(f"outputs must have shape ({len(labels)}, classes), not {scores.shape}.")
    return float(np.mean(scores.argmax(1) == as_labels(labels, scores.shape[1])))
