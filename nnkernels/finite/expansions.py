"""Networks expanded in their parameters. Lee et al. 2019, arXiv:1902.06720."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from nnkernels.checks import as_count
from nnkernels.finite.model import Apply, is_inexact


def linearise(apply: Apply, params: Any) -> Apply:
    """f(θ₀, x) + ∇f(θ₀, x) · (θ - θ₀), as a function of (θ, x) like `apply`. θ₀ is `params`."""
    return taylor_expand(apply, params, 1)


def taylor_expand(apply: Apply, params: Any, degree: int) -> Apply:
    """The Taylor polynomial of `apply` in its floating-point parameters, about `params`.

    >>> cube = taylor_expand(lambda w, x: x * w**3, 1.0, degree=2)
    >>> print(cube(2.0, 10.0))  # 10 (1 + 3 + 3)
    70.0
    """
    degree = as_count(degree, "degree", 0)
    start, others = eqx.partition(params, is_inexact)

    def expanded(new_params: Any, *args: Any, **options: Any) -> Any:
        end = eqx.filter(new_params, is_inexact)
        if (shapes := jax.tree.map(jnp.shape, end)) != (wanted := jax.tree.map(jnp.shape, start)):
            raise ValueError(f"The parameters must have the shapes {wanted}, not {shapes}.")

        def along_line(t: Any) -> Any:
            point = jax.tree.map(lambda a, b: a + t * (b - a), start, end)
            return apply(eqx.combine(point, others), *args, **options)

        # Outputs that are no floats, such as labels, keep their values at the start.
        constant = eqx.filter(along_line(0.0), is_inexact, inverse=True)
        varying = _polynomial(lambda t: eqx.filter(along_line(t), is_inexact), 1, degree)
        return eqx.combine(varying, constant)

    return expanded


def _polynomial(fn: Callable[[Any], Any], order: int, degree: int) -> Any:
    """fn(0) + (fn'(0) + (fn''(0) + ...) / (order + 1)) / order, by Horner's scheme."""
    if order > degree:
        return fn(0.0)
    rest = _polynomial(lambda t: jax.jvp(fn, (t,), (1.0,))[1], order + 1, degree)
    return jax.tree.map(lambda value, more: value + more / order, fn(0.0), rest)
