"""What kernels and means tell `fit` about their hyperparameters."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import numpy as np

from nnkernels.checks import Inputs, count_rows, example_shape, take_rows, varies

GLIMPSED_ROWS = 2048
OUTLIERS = 0.01  # the share of rows, at each end


class Glimpse(NamedTuple):
    """Some training rows in NumPy, to take starting values from. `y` is (n, outputs).

    With `draws`, which are uniform on [0, 1], starting values vary over all that is plausible.
    """

    x: Inputs
    y: np.ndarray
    draws: Iterator[float] | None = None

    @classmethod
    def of(cls, x: Inputs, y: Any) -> Glimpse:
        n = count_rows(x)
        rows = np.sort(np.random.default_rng(0).choice(n, min(n, GLIMPSED_ROWS), replace=False))
        return cls(take_rows(x, rows), np.asarray(y, float).reshape(n, -1)[rows])

    @property
    def features(self) -> np.ndarray:
        return np.asarray(self.x, float).reshape(-1, math.prod(example_shape(self.x)))

    @property
    def spread(self) -> np.ndarray:
        return spread(self.features)

    def factor(self, low: float, high: float, usual: float = 1.0) -> float:
        """A log-uniform draw or, without `draws`, the usual value."""
        return usual if self.draws is None else low * (high / low) ** next(self.draws)


class Tunable(eqx.Module):
    """`fit` tunes each field that holds floats, and keeps it positive unless it is `signed`."""

    untuned: ClassVar[tuple[str, ...]] = ()
    shared: ClassVar[tuple[str, ...]] = ()  # at any depth, all values of a name share one factor
    amplitudes: ClassVar[tuple[str, ...]] = ("variance",)  # these scale with the targets' square

    def signed(self, data: Glimpse) -> Mapping[str, Any]:
        """The fields that may take either sign, each with the size of a notable change in it."""
        return {}


def spread(columns: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, less that of outliers. A constant one gets the others'."""
    ordered, trimmed = np.sort(columns, 0), math.ceil(OUTLIERS * len(columns)) * (len(columns) > 4)
    inner = ordered.clip(ordered[trimmed], ordered[-1 - trimmed])
    deviations, varied = np.where(varies(inner), inner.std(0), columns.std(0)), varies(columns)
    return np.where(varied, deviations, deviations[varied].mean() if varied.any() else 1.0)


def shaped_like(per_feature: np.ndarray, old: Any) -> Any:
    """Values for each feature or, if `old` is one for all, their root mean square."""
    if np.shape(old) == per_feature.shape:
        return per_feature
    return np.full(np.shape(old), np.sqrt(np.mean(per_feature**2)))[()]
