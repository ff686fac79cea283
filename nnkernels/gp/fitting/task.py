"""What the parts of a fit hand to each other."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from nnkernels.checks import Inputs
from nnkernels.gp.hyperparameters import Space
from nnkernels.gp.model import Model
from nnkernels.kernels.tuning import Glimpse

# What a search may run into, such as overflow or a singular matrix, and should back away from.
FAILURES = (eqx.EquinoxRuntimeError, ArithmeticError, ValueError)


class Options(NamedTuple):
    """See `GP.fit`."""

    objective: str = "marginal_likelihood"
    log_prior: Callable[[Any], Any] | None = None
    steps: int = 1000
    fixed: str | Iterable[str] = ()
    per_feature: bool = False
    per_layer: bool = False
    restarts: int | None = None
    seed: int = 0


class Task(NamedTuple):
    """All that the searches of one fit share. `free` names the values that they may change."""

    x: Inputs
    y: Any
    options: Options
    free: frozenset[str]
    data: Glimpse
    rng: np.random.Generator

    def space(self, model: Model) -> Space:
        return Space(model, self.free, self.data, self.options.per_layer)


class Evaluation(NamedTuple):
    """The objective, its slope in each free value, and the noise that it was taken at."""

    value: float
    slopes: dict[str, Any]
    noise: Any
