"""What deep kernel learning minimises. The network runs only once in a step."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from nnkernels.baselines.loop import Objective
from nnkernels.baselines.rows import distinct_rows
from nnkernels.checks import Inputs, count_rows, join_rows, take_rows
from nnkernels.gp import hyperparameters
from nnkernels.gp.gaussian import log_density
from nnkernels.gp.hyperparameters import Space
from nnkernels.gp.means import mean_at
from nnkernels.gp.variational import Running

BELIEF_RATE = 0.1


class DeepObjective(Objective):
    """Its parameters are {"network": ..., "hyperparameters": a point of `space`}."""

    template: Any
    space: Space
    x: Inputs
    y: jax.Array
    training_rows: Any
    batch_size: int = eqx.field(static=True)

    def start(self) -> tuple[Any, Any]:
        """The first parameters and memory."""
        network = self.template.kernel.params["params"]
        return {"network": network, "hyperparameters": jnp.zeros(self.space.size)}, None

    def model(self, params: Any) -> Any:
        t = params["hyperparameters"].clip(-self.space.limits, self.space.limits)
        model = hyperparameters.assign(self.template, self.space.at(t))
        return eqx.tree_at(lambda m: m.kernel.params["params"], model, params["network"])

    def batches(self, key: jax.Array, count: int) -> jax.Array:
        n, keys = len(self.training_rows), jax.random.split(key, count)
        return self.training_rows[jax.vmap(lambda k: distinct_rows(k, n, self.batch_size))(keys)]


class ExactLikelihood(DeepObjective):
    """-log p(y | x) of a batch, for each entry of y."""

    def loss(self, params: Any, memory: None, batch: Any, key: jax.Array) -> tuple[jax.Array, None]:
        gp, (x, y) = self.model(params), take_rows((self.x, self.y), batch)
        residual, noises = gp.observations(x, y, batch)
        cov = gp.kernel.base(gp.kernel.extract(x, key)) + jnp.diag(noises)
        return -log_density(cov, residual) / y.size, None


class VariationalBound(DeepObjective):
    """SVI's bound, negated, for each entry of y. The inducing points go through the network too."""

    points: Inputs

    def start(self) -> tuple[Any, Any]:
        kernel, outputs = self.template.kernel, self.y.size // len(self.y)
        level = mean_at(self.template.mean, self.points, outputs)
        features = jnp.asarray(kernel.features(self.points))
        return super().start()[0], Running.start(kernel.base, features, level, outputs)

    def loss(
        self, params: Any, memory: Running, batch: Any, key: jax.Array
    ) -> tuple[jax.Array, Any]:
        model, (x, y) = self.model(params), take_rows((self.x, self.y), batch)
        both = join_rows(self.points, x)
        points, features = jnp.split(model.kernel.extract(both, key), [count_rows(self.points)])
        level = mean_at(model.mean, self.points, y.size // len(y))
        bound, memory = memory.step(
            dataclasses.replace(model, kernel=model.kernel.base),
            (points, lambda _: level),
            (features, model.observations(x, y, batch)),
            len(self.training_rows),
            BELIEF_RATE,
        )
        return -bound * len(y) / y.size, memory
