"""Which floating-point type arithmetic runs in."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

# Without this a GPU rounds the factors of a float32 product to 10 bits.
HIGHEST = jax.lax.Precision.HIGHEST


def resolve_dtype(dtype: DTypeLike | None = None) -> np.dtype:
    """The type asked for or, by default, the widest that JAX's mode allows."""
    widest = np.dtype(jax.dtypes.canonicalize_dtype(np.float64))
    if dtype is None:
        return widest
    dtype = np.dtype(dtype)
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {dtype}.")
    if dtype.itemsize > widest.itemsize:
        raise ValueError(
            "float64 needs JAX's 64-bit mode, which is off. "
            "Set JAX_ENABLE_X64=1, or ask for float32."
        )
    return dtype


def cast_floats[T](tree: T, dtype: DTypeLike) -> T:
    """Integers, such as token ids, stay as they are."""
    return jax.tree.map(lambda a: a.astype(dtype) if eqx.is_inexact_array(a) else a, tree)


def matmul(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """`a @ b` at full precision on every device."""
    return jnp.matmul(a, b, precision=HIGHEST)
