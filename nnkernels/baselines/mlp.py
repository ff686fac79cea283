"""The plain network that baselines are built from."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax


class MLP(nn.Module):
    """Dense layers of these `widths`, with ReLU between them, along the inputs' last axis."""

    widths: Sequence[int]
    param_dtype: Any = "float32"

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        rows = x.reshape(-1, x.shape[-1])  # with more axes, XLA's gradient is three times slower
        for index, width in enumerate(self.widths):
            rows = nn.Dense(width, param_dtype=self.param_dtype)(nn.relu(rows) if index else rows)
        return rows.reshape(*x.shape[:-1], -1)
