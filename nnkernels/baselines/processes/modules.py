"""The four architectures, at the sizes that Nguyen and Grover 2022 compare (arXiv:2207.04179).

Each is called on a batch of tasks. `x` is (tasks, points, features). `y` and the mask `context`
cover the first of those points, and the rest are only predicted. The result is a mean and a raw
deviation for each output, shaped (samples, tasks, points, 2 * outputs), and each task's divergence.
In training, `seen` masks all real points, from which a latent variable is then inferred.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.baselines.mlp import MLP

Result = tuple[jax.Array, jax.Array | float]


class ConditionalProcess(nn.Module):
    """The context is one mean of embeddings. Garnelo et al. 2018, arXiv:1807.01613."""

    width: int = 128

    @nn.compact
    def __call__(self, x: jax.Array, y: jax.Array, context: jax.Array, **_: object) -> Result:
        x = _Waves()(x)
        summary = MLP([self.width] * 2)(_mean(MLP([self.width] * 4)(_pairs(x, y)), context))
        return _Decoder(self.width, y.shape[-1])(x, summary[None]), 0.0


class LatentProcess(nn.Module):
    """The context also gives a Gaussian variable. Garnelo et al. 2018, arXiv:1807.01622."""

    width: int = 128

    @nn.compact
    def __call__(self, x: jax.Array, y: jax.Array, context: jax.Array, **options: Any) -> Result:
        x = _Waves()(x)
        embedded = MLP([self.width] * 4)(_pairs(x, y))
        summary = MLP([self.width] * 2)(_mean(embedded, context))
        latent, divergence = _Latent(self.width)(embedded, context, **options)
        return _Decoder(self.width, y.shape[-1])(x, summary, latent), divergence


class AttentiveProcess(nn.Module):
    """Each target attends to the context, beside a latent variable unless that is turned off.

    Kim et al. 2019, arXiv:1901.05761.
    """

    width: int = 128
    heads: int = 8
    latent: bool = True

    @nn.compact
    def __call__(self, x: jax.Array, y: jax.Array, context: jax.Array, **options: Any) -> Result:
        x = _Waves()(x)
        embedded, known = MLP([self.width] * 2)(_pairs(x, y)), y.shape[1]
        values = _Block(self.heads, self.width)(embedded, context)
        places = MLP([self.width] * 2)(x)
        found = _Attention(self.heads)(places, places[:, :known], values, mask=context)
        decoder = _Decoder(self.width, y.shape[-1])
        if not self.latent:
            return decoder(x, nn.LayerNorm()(places + found)[None]), 0.0
        latent, divergence = _Latent(self.width)(nn.relu(embedded), context, **options)
        return decoder(x, nn.LayerNorm()(places + found), latent), divergence


class TransformerProcess(nn.Module):
    """All points attend to the context, layer after layer: Nguyen and Grover's TNP-D."""

    width: int = 64
    heads: int = 4
    depth: int = 6

    @nn.compact
    def __call__(self, x: jax.Array, y: jax.Array, context: jax.Array, **_: object) -> Result:
        shown = jnp.where(
            context[..., None], jnp.concatenate([y, jnp.ones_like(y[..., :1])], -1), 0
        )
        shown = jnp.pad(shown, ((0, 0), (0, x.shape[1] - y.shape[1]), (0, 0)))
        tokens = MLP([self.width] * 4)(jnp.concatenate([_Waves()(x), shown], -1))
        for _layer in range(self.depth):
            tokens = _Block(self.heads, 2 * self.width)(tokens, context)
        return MLP([2 * self.width, 2 * y.shape[-1]])(nn.LayerNorm()(tokens))[None], 0.0


class _Waves(nn.Module):
    """x, and sinusoids of it with learned frequencies. Tancik et al. 2020, arXiv:2006.10739.

    A ReLU network on one or two bare inputs needs many times the steps to learn fine detail.
    """

    count: int = 16
    lowest: float = 0.5
    highest: float = 12.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        features = x.shape[-1]
        directions = self.param("directions", _unit_columns, (features, self.count))
        frequencies = np.linspace(self.lowest, self.highest, self.count, dtype=np.float32)
        angles = x @ directions * frequencies / features  # more features allow less detail in each
        return jnp.concatenate([x, jnp.sin(angles), jnp.cos(angles)], -1)


def _unit_columns(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    columns = jax.random.normal(key, shape, jnp.float32)
    return columns / jnp.linalg.norm(columns, axis=0)


class _Attention(nn.Module):
    """Flax's own takes twice as long on a CPU."""

    heads: int

    @nn.compact
    def __call__(self, *inputs: jax.Array, mask: jax.Array) -> jax.Array:
        """From the sources of queries, keys and values, and the mask of the last two."""
        tasks, _, width = shape = inputs[0].shape
        if width % self.heads:
            raise ValueError(f"width must be a multiple of the {self.heads} heads, not {width}.")
        queries, keys, values = (
            MLP([width])(a).reshape(tasks, a.shape[1], self.heads, -1).swapaxes(1, 2)
            for a in inputs
        )
        scores = jnp.where(
            mask[:, None, None], queries @ keys.mT * keys.shape[-1] ** -0.5, -jnp.inf
        )
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        found = weights @ values / weights.sum(-1, keepdims=True)
        return MLP([width])(found.swapaxes(1, 2).reshape(shape))


class _Block(nn.Module):
    """A transformer's layer, whose keys are the context."""

    heads: int
    hidden: int

    @nn.compact
    def __call__(self, tokens: jax.Array, context: jax.Array) -> jax.Array:
        normal = nn.LayerNorm()(tokens)
        known = normal[:, : context.shape[1]]
        tokens += _Attention(self.heads)(normal, known, known, mask=context)
        return tokens + MLP([self.hidden, tokens.shape[-1]])(nn.LayerNorm()(tokens))


class _Latent(nn.Module):
    """Draws of z given the context or, in training, given all that is `seen`.

    The divergence is then KL(q(z | seen) ‖ q(z | context)), which makes the loss a bound.
    """

    width: int

    @nn.compact
    def __call__(
        self,
        embedded: jax.Array,
        context: jax.Array,
        seen: jax.Array | None = None,
        samples: int = 1,
    ) -> Result:
        pooled = jnp.stack(
            [_mean(embedded, mask) for mask in (context, context if seen is None else seen)]
        )
        means, raw = jnp.split(MLP([self.width, 2 * self.width])(pooled), 2, -1)
        stds = 0.1 + 0.9 * nn.sigmoid(raw)
        noise = jax.random.normal(self.make_rng("latent"), (samples, *means.shape[1:]), means.dtype)
        ratio, gap = stds[1] / stds[0], (means[1] - means[0]) / stds[0]
        return means[1] + stds[1] * noise, ((ratio**2 + gap**2 - 1) / 2 - jnp.log(ratio)).sum(
            (1, 2)
        )


class _Decoder(nn.Module):
    """An MLP on x and summaries. They meet after the first layer, so that none is repeated."""

    width: int
    outputs: int

    @nn.compact
    def __call__(self, *parts: jax.Array) -> jax.Array:
        first = sum(MLP([self.width])(part) for part in parts)
        return MLP([self.width, self.width, 2 * self.outputs])(nn.relu(first))


def _pairs(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.concatenate([x[:, : y.shape[1]], y], -1)


def _mean(embedded: jax.Array, mask: jax.Array) -> jax.Array:
    return embedded.mean(1, keepdims=True, where=mask[..., None])
