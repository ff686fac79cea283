"""What regression and classification models share: named hyperparameters, and a fit's record."""

import abc
from typing import Any, Self

import equinox as eqx
import numpy as np

from nnkernels.checks import Inputs, as_training_set
from nnkernels.gp import hyperparameters
from nnkernels.gp.solvers.base import Solver
from nnkernels.kernels.base import Kernel
from nnkernels.kernels.tuning import Glimpse, Tunable

OUTCOMES = (
    "converged",
    "ran out of steps; allow more, or fit the result again",
    "stopped on a slope; standardise the data, or raise or free the noise",
)
CONVERGED, OUT_OF_STEPS, STUCK = range(len(OUTCOMES))


class NotConverged(UserWarning):
    """A fit ended before it reached a maximum."""


class FitResult(eqx.Module):
    """How a fit ended. It holds floats alone, so that `jit` and `grad` work on a fitted model.

    Attributes:
        objective: the value that was reached, summed over rows and outputs.
    """

    objective: float
    _outcome: float
    _evaluations: float

    @classmethod
    def of(cls, objective: Any, outcome: int, evaluations: int) -> FitResult:
        return cls(float(objective), float(outcome), float(evaluations))

    @property
    def converged(self) -> bool:
        return bool(self._outcome == CONVERGED)

    @property
    def evaluations(self) -> int:
        """Of the objective and its gradient, from the best start."""
        return int(self._evaluations)

    @property
    def message(self) -> str:
        return f"The fit {OUTCOMES[int(self._outcome)]}."

    def __repr__(self) -> str:
        return (
            f"FitResult(converged={self.converged}, objective={self.objective:.8g}, "
            f"evaluations={self.evaluations})"
        )


class Model(Tunable):
    """The base class of GP and Classifier."""

    kernel: eqx.AbstractVar[Kernel]
    solver: eqx.AbstractVar[Solver]
    fit_result: eqx.AbstractVar[FitResult | None]

    @abc.abstractmethod
    def log_marginal_likelihood(self, x: Inputs, y: Any) -> Any: ...

    @abc.abstractmethod
    def guess(self, data: Glimpse) -> Self:
        """Starting values that suit the data."""

    @abc.abstractmethod
    def expected_log_likelihood(self, rows: Any, mean: Any, var: Any) -> Any:
        """E log p(y | f) for each of some `observations`, where f less its prior mean is normal."""

    @abc.abstractmethod
    def observations(self, x: Inputs, y: Any, rows: Any) -> Any:
        """What the likelihood needs of the training rows with these numbers, given as x and y."""

    def training_set(self, x: Inputs, y: Any) -> tuple[Inputs, Any]:
        """Checked inputs, and targets as the likelihood reads them."""
        return as_training_set(x, y)

    def for_data(self, x: Inputs, y: Any) -> Self:
        """The same model, with all the hyperparameters that such data call for."""
        return self

    def is_slow(self, x: Inputs, y: Any) -> bool:
        """Whether its hyperparameters would cost too much to try at a venture."""
        return False

    def on_rows(self, rows: np.ndarray) -> Self:
        """The model for these training rows alone."""
        return self

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """All that `fit` can tune, by the names that its `fixed` takes parts of."""
        return hyperparameters.plain(hyperparameters.values(self))
