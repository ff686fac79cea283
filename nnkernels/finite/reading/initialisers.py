"""The variance that an initialiser gives, found exactly."""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import scipy.stats

from nnkernels.layers.signal import ArchitectureError
from nnkernels.limit.steps import Shape

# JAX's initialisers multiply one of these draws by a number. Each comes with its own variance.
DRAWS: tuple[tuple[Callable, float], ...] = (
    (jax.random.normal, 1.0),
    (
        lambda key, *rest: jax.random.truncated_normal(key, -2, 2, *rest),
        scipy.stats.truncnorm.var(-2, 2),
    ),
    (functools.partial(jax.random.uniform, minval=-1), 1 / 3),
)


def variance(initialiser: Any, shape: Shape, name: str, dtype: Any = np.float64) -> float:
    """Of each entry. The initialiser's draw is compared with the plain ones from the same key."""
    with jax.core.eval_context(), jax.enable_x64(True):
        arguments = jax.random.key(0), shape, dtype
        values = np.asarray(nn.unbox(initialiser(*arguments)), float)
        if values.shape != tuple(shape):
            raise ArchitectureError(f"the initialiser of its {name} cannot be read.")
        if not values.any():
            return 0.0
        again = jax.random.key(1), *arguments[1:]  # one entry alone is in proportion to anything
        values = np.append(values, np.asarray(nn.unbox(initialiser(*again)), float))
        for draw, own in DRAWS:
            ratios = values / np.append(draw(*arguments), draw(*again))
            if np.allclose(ratios, ratios[0], rtol=1e-5, atol=0):
                return float(own * ratios[0] ** 2)
    raise ArchitectureError(
        f"its {name} is not zero, nor a centred normal, truncated normal or uniform draw."
    )


def weight_std(initialiser: Any, shape: Shape) -> float:
    """w_std, for a kernel whose last axis holds the outputs."""
    return math.sqrt(variance(initialiser, shape, "kernel_init") * math.prod(shape[:-1]))
