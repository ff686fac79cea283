"""Scores for predictions. Each is a mean over all entries of y.

A regression is given as `(y, mean, var)`, where `var` includes the noise, as that of
`posterior.predict(x, noise=True)` does. A classification is given as `(labels, probabilities)`.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr

from nnkernels.checks import as_constant, as_count, as_labels, as_rows


class Reliability(NamedTuple):
    """Probabilities as `stated` and as `observed`, and the `rows` that each pair rests on."""

    stated: np.ndarray
    observed: np.ndarray
    rows: np.ndarray


def rmse(y: ArrayLike, mean: ArrayLike) -> float:
    """The root mean square error."""
    return float(np.sqrt(np.mean(_errors(y, mean) ** 2)))


def log_density(y: ArrayLike, prediction: ArrayLike, var: ArrayLike | None = None) -> float:
    """The mean log density of the targets, or log probability of the labels. Higher is better."""
    if var is None:
        labels, probabilities = _classified(y, prediction)
        with np.errstate(divide="ignore"):
            return float(np.log(probabilities[np.arange(len(labels)), labels]).mean())
    scores, var = _scores(y, prediction, var)
    return float(-np.mean(scores**2 + np.log(2 * np.pi * var)) / 2)


def coverage(y: ArrayLike, mean: ArrayLike, var: ArrayLike, level: float = 0.95) -> float:
    """The share of targets inside the central interval that should hold `level` of them."""
    if as_constant(level, "level") >= 1:
        raise ValueError(f"level must lie between 0 and 1, not at {level}.")
    return float(np.mean(_levels(y, mean, var) <= level))


def reliability(
    y: ArrayLike, prediction: ArrayLike, var: ArrayLike | None = None, bins: int = 10
) -> Reliability:
    """The coverage at `bins` levels or, for classes, the accuracy in each bin of confidence."""
    edges = np.linspace(0, 1, as_count(bins, "bins") + 1)
    if var is not None:
        levels, stated = np.sort(_levels(y, prediction, var), None), (edges[1:] + edges[:-1]) / 2
        observed = np.searchsorted(levels, stated, "right") / levels.size
        return Reliability(stated, observed, np.full(bins, levels.size))
    labels, probabilities = _classified(y, prediction)
    confidence, right = probabilities.max(1).clip(0, 1), probabilities.argmax(1) == labels
    rows, sums, hits = (
        np.histogram(confidence, edges, weights=w)[0] for w in (None, confidence, 1.0 * right)
    )
    used = rows > 0
    return Reliability(sums[used] / rows[used], hits[used] / rows[used], rows[used])


def calibration_error(
    y: ArrayLike, prediction: ArrayLike, var: ArrayLike | None = None, bins: int = 10
) -> float:
    """The mean gap in `reliability`, weighted by rows. Guo et al. 2017, arXiv:1706.04599."""
    found = reliability(y, prediction, var, bins)
    return float(np.average(np.abs(found.stated - found.observed), weights=found.rows))


def _errors(y: Any, mean: Any) -> np.ndarray:
    y, mean = as_rows(y, "y").astype(float), as_rows(mean, "mean")
    if y.shape != mean.shape:
        raise ValueError(f"y has shape {y.shape}, but the mean has shape {mean.shape}.")
    return y - mean


def _scores(y: Any, mean: Any, var: Any) -> tuple[np.ndarray, np.ndarray]:
    """The errors in standard deviations, and the variance."""
    errors, checked = _errors(y, mean), as_rows(np.atleast_1d(var), "var")
    if np.ndim(var) and checked.shape != errors.shape:
        raise ValueError(f"y has shape {errors.shape}, but var has shape {checked.shape}.")
    if checked.min() <= 0:
        raise ValueError("var must be above 0. Include the noise: predict(x, noise=True).")
    return errors / np.sqrt(checked), checked


def _levels(y: Any, mean: Any, var: Any) -> np.ndarray:
    """For each target, the level of the narrowest central interval that holds it."""
    return 2 * ndtr(np.abs(_scores(y, mean, var)[0])) - 1


def as_class_probabilities(values: ArrayLike, rows: int, classes: int | None = None) -> np.ndarray:
    p = as_rows(values, "probabilities")
    fits = p.ndim == 2 and p.shape == (rows, classes or p.shape[1])
    if not fits or p.min() < 0 or np.abs(p.sum(1) - 1).max() > 1e-4:
        cure = "" if classes else " For a regression, pass the variance too."
        raise ValueError(
            f"Probabilities must have shape ({rows}, {classes or 'classes'}), with rows that sum "
            f"to 1.{cure}"
        )
    return p


def _classified(labels: Any, probabilities: Any) -> tuple[np.ndarray, np.ndarray]:
    p = as_class_probabilities(probabilities, len(labels))
    return as_labels(labels, p.shape[1]), p
