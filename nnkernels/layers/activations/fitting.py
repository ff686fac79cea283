"""Fits a `Mixture` to a function and its derivative, at all variances at once."""

import functools
import math
from collections.abc import Callable

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.special

from nnkernels.layers.activations.mixture import Mixture
from nnkernels.progress import track

type Sampler = Callable[[np.ndarray], np.ndarray]  # x -> the stack of φ(x) and φ'(x)

MOST_TERMS = 50  # softsign needs nearly all
PATIENCE = 10  # terms that may pass without halving the error. GELU's tanh form is that slow
VARIANCES = np.r_[np.geomspace(1e-8, 1e8, 33), np.geomspace(1e12, 1e96, 8)]
LOG_BLUR_RANGE = (-40, 30)
SHARP = 1e-20  # the blur of a true kink at 0
RIDGE = 1e-9


def fit(sample: Sampler, tolerance: float, max_variance: float = math.inf) -> Mixture | None:
    """The shortest mixture that we find within `tolerance` up to `max_variance`, if any.

    Terms are added one at a time. The blurs move by variable projection (Golub and Pereyra 1973),
    and the error is measured on a finer grid than the fit's.
    """
    problem, check = (_Problem(sample, points, max_variance) for points in (400, 3001))
    if not np.isfinite(check.weights).all():
        return None
    logs: tuple[float, ...] = ()
    errors = [math.inf] * PATIENCE
    for _ in track(range(MOST_TERMS), MOST_TERMS, "Fitting the activation"):
        odd, even = problem.solve(logs)[2]
        errors.append(check.error(logs, odd, even))
        if errors[-1] <= tolerance:
            sharp = int(problem.kinked)
            return Mixture(
                (problem.at_zero, float(odd[-1]), float(even[-1])),
                (*np.exp(logs).tolist(), *[SHARP] * sharp),
                (*odd[:-1].tolist(), *[0.0] * sharp),
                tuple(even[:-1].tolist()),
                errors[-1],
                max_variance,
            )
        if min(errors[-PATIENCE:]) > min(errors[:-PATIENCE]) / 2:
            break
        logs = problem.with_one_more(logs)
    return None


class _Problem:
    """The odd and the even part of φ - φ(0), each with its slope, on a grid of positive x."""

    def __init__(self, sample: Sampler, points: int, max_variance: float) -> None:
        x = np.r_[np.geomspace(1e-9, 1e5, points), np.geomspace(2e5, 1e50, 40)]
        x = self.x = x[x < 10 * math.sqrt(max_variance)]
        self.at_zero = float(sample(np.zeros(1))[0, 0])
        (right, d_right), (left, d_left) = sample(x), sample(-x)
        self.kinked = bool(abs(d_right[0] - d_left[0]) > 1e-6)
        density = np.gradient(x) * np.exp(-0.5 * x**2 / VARIANCES[max_variance >= VARIANCES, None])
        with np.errstate(all="ignore"):  # a function that overflows gets no finite weights
            odd = np.r_[right - left, d_right + d_left] / 2
            even = np.r_[right + left - 2 * self.at_zero, d_right - d_left] / 2
            squares = (right**2 + left**2) / 2, (d_right**2 + d_left**2) / 2
            # Each row turns squared errors into a relative mean square under one Gaussian.
            rows = [density / (density @ square + 1e-200)[:, None] for square in squares]
            self.measures = scipy.linalg.block_diag(*rows)
            self.weights = np.sqrt(self.measures.max(0)) + 0 * (odd + even)
            # A part that is mere rounding is dropped, which halves the kernel's cost.
            self.targets = [t * (np.abs(t * self.weights).max() > 1e-10) for t in (odd, even)]
        self.solve = functools.lru_cache(maxsize=1)(self._solve)

    def error(self, logs: tuple[float, ...], *weights: np.ndarray) -> float:
        """A bound on either expectation's error, relative to its diagonal, by Cauchy-Schwarz."""
        parts = zip(self._columns(logs)[0], weights, self.targets, strict=True)
        squares = sum((columns @ weight - target) ** 2 for columns, weight, target in parts)
        return 2 * math.sqrt((self.measures @ squares).max())

    def with_one_more(self, logs: tuple[float, ...]) -> tuple[float, ...]:
        old = np.sort(logs)
        places = np.arange(-16, 17, 2.0)
        if logs:
            places = np.r_[old[0] - [1, 4], old[-1] + [1, 4], (old[1:] + old[:-1]) / 2]
        starts = [(*logs, place) for place in places.clip(*LOG_BLUR_RANGE)]
        found = scipy.optimize.least_squares(
            lambda logs: self.solve(tuple(logs))[0],
            min(starts, key=lambda start: np.linalg.norm(self.solve(start)[0])),
            lambda logs: self.solve(tuple(logs))[1],
            LOG_BLUR_RANGE,
            ftol=1e-2,
            gtol=None,
            max_nfev=25,
        )
        return tuple(found.x)

    def _columns(self, logs: tuple[float, ...]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The odd and the even terms on the grid; and their derivatives in the log blurs."""
        x, blurs = self.x[:, None], np.exp(logs)
        y = x / np.sqrt(2 * blurs)
        height = np.sqrt(2 / np.pi / blurs)
        step, bump, dip = scipy.special.erf(y), height * np.exp(-y * y), np.expm1(-y * y)
        line, square = np.r_[x, x**0], np.r_[x * x, 2 * x]
        odd = np.c_[np.r_[step, bump], line]
        even = np.hstack(
            [np.r_[x * step + height * blurs * dip, step], *[line] * self.kinked, square]
        )
        d_odd = np.r_[-bump * x / 2, bump * (y * y - 0.5)]
        d_even = np.r_[height * blurs * dip / 2, -bump * x / 2]
        return [odd, even], [d_odd, d_even]

    def _solve(self, logs: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """The residuals at the best weights, their Jacobian in the log blurs, and those weights."""
        residuals, jacobians, solutions = [], [], []
        for columns, moves, target in zip(*self._columns(logs), self.targets, strict=True):
            count = columns.shape[1]
            if not target.any():
                solutions.append(np.zeros(count))
                continue
            weighted = columns * self.weights[:, None]
            norms = np.linalg.norm(weighted, axis=0)
            q, r = np.linalg.qr(np.r_[weighted / norms, RIDGE * np.eye(count)])
            goal = np.r_[target * self.weights, np.zeros(count)]
            solutions.append(np.linalg.solve(r, q.T @ goal) / norms)
            moved = np.pad(
                moves * self.weights[:, None] * solutions[-1][: len(logs)], [(0, count), (0, 0)]
            )
            residuals.append(q @ (q.T @ goal) - goal)
            jacobians.append(moved - q @ (q.T @ moved))
        return np.concatenate(residuals or [[]]), np.concatenate(jacobians or [[]]), solutions
