"""The scales of one set of weights, in the finite network and in the limit."""

from typing import NamedTuple

from nnkernels.checks import Scalar
from nnkernels.limit.steps import Affine


class Scales(NamedTuple):
    """Weights of variance w_std² / fan_in, and biases of variance b_std².

    The NTK parameterisation trains standard normal numbers that these scales multiply. The
    `standard` one trains the weights themselves, at width 1, and divides their effect by
    sqrt(width) beyond it. Sohl-Dickstein et al. 2020, arXiv:2001.07301.
    """

    w_std: Scalar
    b_std: Scalar | None = None
    standard: bool = False

    def step(self, learning_rate: float, fan_in: float = 1) -> Affine:
        """`fan_in` is that of the network at width 1."""
        w_var = self.w_std * self.w_std
        b_var = 0.0 if self.b_std is None else self.b_std * self.b_std
        rates: tuple[Scalar, Scalar]
        if self.standard:
            rates = float(fan_in), float(self.b_std is not None)
        elif learning_rate == 1:
            return Affine(w_var, b_var)
        else:
            rates = w_var, b_var
        return Affine(w_var, b_var, (learning_rate * rates[0], learning_rate * rates[1]))


def scaling(factor: Scalar) -> Affine:
    """The step for multiplying a signal by a number."""
    return Affine(factor * factor, 0.0, (0.0, 0.0))
