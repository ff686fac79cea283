"""A kernel on the features that a Flax module extracts."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import equinox as eqx
import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnkernels.checks import (
    Inputs,
    as_input_pair,
    as_inputs,
    count_rows,
    error_if,
    is_traced,
    require_finite,
    take_rows,
)
from nnkernels.kernels.base import Kernel, as_kernel
from nnkernels.kernels.tuning import Glimpse
from nnkernels.loops import padded_blocks, shared_size
from nnkernels.precision import cast_floats, resolve_dtype
from nnkernels.progress import track

BLOCK_ROWS = 512
MIXED = (
    "The module's features of one example depend on the others in its batch, so they define no "
    "kernel. Give BatchNorm use_running_average=True, or use LayerNorm."
)


class DeepKernel(Kernel):
    """base(g(x), g(x')), where g(x) is `module.apply(params, x)`, flattened.

    `train_deep_kernel` learns the params, and `gp.fit` tunes the base alone. Wilson et al. 2016,
    arXiv:1511.02222.
    """

    module: Any = eqx.field(static=True)
    params: Any
    base: Kernel
    dtype: DTypeLike | None = eqx.field(static=True)

    def __init__(self, module: Any, params: Any, base: Kernel, *, dtype: DTypeLike | None = None):
        if not hasattr(module, "init_with_output") or isinstance(module, type):
            raise TypeError(f"module must be a Flax module, like nk.MLP([50, 2]), not {module!r}.")
        if not isinstance(params, Mapping) or "params" not in params:
            raise TypeError('params must be what module.init returns: a dict that holds "params".')
        resolve_dtype(dtype)
        self.module, self.base, self.dtype = module, as_kernel(base), dtype
        self.params = jax.tree.map(jnp.asarray, dict(params))

    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        x1, x2 = as_input_pair(x1, x2)
        return self.base(self.features(x1), None if x2 is None else self.features(x2))

    def diag(self, x: Inputs) -> jax.Array:
        return self.base.diag(self.features(x))

    def upper_triangle(self, x: Inputs) -> np.ndarray:
        return self.base.upper_triangle(self.features(x))

    def features(self, x: Inputs) -> Any:
        """g(x), shaped (n, features). Under `jit` or `grad` all rows go through at once."""
        x = as_inputs(x, "x")
        n, message = count_rows(x), "The module's features are NaN or infinite on these inputs."
        if is_traced(self, x):
            found: Any = self.extract(x)
            return require_finite(found, message, ValueError)
        # Without the base, a change in that compiles nothing.
        apply = functools.partial(_extract, self.map_parts(lambda _: None))
        blocks, _ = padded_blocks(n, min(shared_size(n), BLOCK_ROWS))
        parts = (apply(take_rows(x, rows)) for rows in blocks)
        found = np.concatenate(list(track(parts, len(blocks), "Features")))[:n]
        require_finite(found, message, ValueError)
        alone = np.asarray(apply(take_rows(x, np.zeros(shared_size(1), int))))[0]
        return error_if(found, np.abs(alone - found[0]).max() > 1e-2 * np.abs(found).max(), MIXED)

    def extract(self, x: Inputs, dropout_key: jax.Array | None = None) -> jax.Array:
        """g(x) in one call, unchecked."""
        dtype, n = resolve_dtype(self.dtype), count_rows(x)
        params, x = cast_floats((self.params, x), dtype)
        rngs = {} if dropout_key is None else {"dropout": dropout_key}
        try:
            with jax.default_matmul_precision("highest"):
                outputs = self.module.apply(params, x, rngs=rngs)
        except flax.errors.ModifyScopeVariableError as error:
            raise ValueError(MIXED) from error
        except flax.errors.InvalidRngError as error:
            raise ValueError('Give Dropout deterministic=not self.has_rng("dropout").') from error
        except flax.errors.ScopeParamShapeError as error:
            shapes = jax.tree.map(jnp.shape, x)
            raise ValueError(f"The params were not made for inputs of shape {shapes}.") from error
        if not eqx.is_array(outputs) or outputs.shape[:1] != (n,):
            raise ValueError(
                f"The module must return one array with a row for each of the {n} examples, not "
                f"{jax.tree.map(jnp.shape, outputs)}."
            )
        return outputs.reshape(n, -1).astype(resolve_dtype())

    @property
    def has_scale(self) -> bool:
        return self.base.has_scale

    def with_scale(self) -> Kernel:
        return self.map_parts(lambda base: base.with_scale())

    def for_inputs(self, x: Inputs) -> Kernel:
        return self.map_parts(lambda base: base.for_inputs(self.features(x)))

    def per_feature(self, x: Inputs) -> Kernel:
        return self.map_parts(lambda base: base.per_feature(self.features(x)))

    def guess(self, data: Glimpse, variance: float) -> Self:
        inner = data._replace(x=self.features(data.x))
        return self.map_parts(lambda base: base.guess(inner, variance))


_extract = jax.jit(DeepKernel.extract)
