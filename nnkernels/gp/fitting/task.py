"""What the parts of a fit hand to each other."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from nnkernels.checks import Inputs
from nnkernels.gp.hyperparameters import Space
from nnkernels.gp.model import Model
from nnkernels.kernels.tuning import Glimpse

# What a search may run into, such as overflow or a singular matrix, and should back away from.
FAILURES = (eqx.EquinoxRuntimeError, ArithmeticError, ValueError)


class Goal(NamedTuple):
    objective: str
    log_prior: Callable[[Any], Any] | None
    steps: int


class Task(NamedTuple):
    """All that the searches of one fit share. `free` names the values that they may change."""

    x: Inputs
    y: Any
    goal: Goal
    free: frozenset[str]
    data: Glimpse
    per_layer: bool
    rng: np.random.Generator

    def space(self, model: Model) -> Space:
        return Space(model, self.free, self.data, self.per_layer)


class Evaluation(NamedTuple):
    """The objective, its slope in each free value, and the noise that it was taken at."""

    value: float
    slopes: dict[str, Any]
    noise: Any
