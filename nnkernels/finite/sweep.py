"""How fast finite networks approach their limit."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
lazy from matplotlib.figure import Figure

from nnkernels.checks import Inputs, as_count, as_key, as_scale
from nnkernels.estimates import Moments, Rate, fit_rate, relative_size, root_of_mean
from nnkernels.finite.monte_carlo import kernel_draws
from nnkernels.layers.base import Layer, as_network
from nnkernels.layers.evaluation import find
from nnkernels.limit.results import Kernels
from nnkernels.progress import track
lazy from nnkernels import plots

USUAL_DRAWS, MOST_DRAWS = 100, 100_000
CHECK_EVERY = 16  # draws; fewer would not show their own error


@dataclass(frozen=True)
class Convergence:
    """One kernel over the `widths`, which lead the axes of all arrays but `exact`.

    Attributes:
        mean, stderr: the Monte Carlo estimate, and its standard error.
        distance: one network's root mean square distance from `exact`, relative to the size of
            `exact`, in the Frobenius norm. `distance_stderr` is its standard error.
    """

    widths: np.ndarray
    exact: jax.Array
    mean: jax.Array
    stderr: jax.Array
    distance: np.ndarray
    distance_stderr: np.ndarray

    @property
    def rate(self) -> Rate:
        """The exponent with which `distance` falls. Theory gives -1/2."""
        return fit_rate(self.widths, self.distance, self.distance_stderr)


@dataclass(frozen=True)
class WidthSweep:
    """Both kernels over the `widths`, with the number of `draws` that each took.

    `reached` is false where the draws ran out before the precision that was asked for.
    `units_per_width` is 1 unless the network has widths of its own, as one from Flax has. A width
    then multiplies those, and this is the first layer's.
    """

    widths: np.ndarray
    draws: np.ndarray
    reached: np.ndarray
    nngp: Convergence
    ntk: Convergence
    units_per_width: int = 1

    def plot(self) -> Figure:
        """Both distances against width, beside the slope that theory predicts."""
        fig, (ax,) = plots.figure()
        errors = {}
        for name, kernel in {"NNGP": self.nngp, "NTK": self.ntk}.items():
            if len(self.widths) > 1 and kernel.distance_stderr.all():
                name += f", slope {kernel.rate}"
            errors[name] = kernel.distance, kernel.distance_stderr
        plots.width_limit(ax, self.widths * self.units_per_width, errors)
        axis = "Width" if self.units_per_width == 1 else "Units in the first layer"
        plots.label(ax, axis, "Relative distance of one network", "Approach to the limit")
        return fig


def width_sweep(
    net: Layer,
    x1: Inputs,
    x2: Inputs | None = None,
    *,
    widths: Sequence[int],
    key: jax.Array,
    draws: int | None = None,
    precision: float | None = None,
    dtype: DTypeLike | None = None,
    method: str = "auto",
) -> WidthSweep:
    """`monte_carlo` at each of the `widths`, beside the exact kernels.

    Each width takes `draws` networks, 100 by default. Given a `precision`, it stops once both
    kernels' standard errors are that share of their means, in the Frobenius norm. `draws` is then
    the most that it may take, 100,000 by default.
    """
    chosen = sorted({as_count(width, "A width") for width in np.ravel(widths).tolist()})
    if not chosen:
        raise ValueError("widths is empty.")
    if precision is not None:
        precision = as_scale(precision, "precision", positive=True)
    default = USUAL_DRAWS if precision is None else MOST_DRAWS
    draws = as_count(default if draws is None else draws, "draws", 2)
    net = as_network(net)
    batchwise = x2 is None and find(net, "batchwise")
    exact = Kernels(*(net.batch_kernels(x1) if batchwise else net.kernels(x1, x2))[:2])

    def at(width: int) -> Moments:
        own_key = jax.random.fold_in(as_key(key), width)
        options: Any = {"width": width, "draws": draws, "dtype": dtype, "method": method}
        moments = Moments.like(_with_distances(exact, exact))
        for count, sample in enumerate(kernel_draws(net, x1, x2, key=own_key, **options), start=1):
            moments = moments.add(_with_distances(sample, exact))
            if precision and count % CHECK_EVERY == 0 and _precision(moments) <= precision:
                break
        return moments

    found = list(track(map(at, chosen), len(chosen), "Widths"))
    sizes = np.array(chosen)
    reached = np.array([precision is None or _precision(own) <= precision for own in found])
    if not reached.all():
        short = sizes[~reached].tolist()
        warnings.warn(f"{draws} draws do not reach the precision at widths {short}.", stacklevel=2)
    stacked = jax.tree.map(lambda *a: jnp.stack(a), *[(own.mean, own.stderr()) for own in found])
    kernels = (_convergence(sizes, *parts) for parts in zip(exact, *stacked, strict=True))
    nngp, ntk = kernels
    units = next((round(layer.width_factor) for layer in find(net, "standard")), 1)
    return WidthSweep(sizes, np.array([int(own.seen) for own in found]), reached, nngp, ntk, units)


@jax.jit
def _with_distances(sample: Kernels, exact: Kernels) -> list[tuple[jax.Array, jax.Array]]:
    """Each kernel, and its squared relative distance from the limit."""
    pairs = zip(sample, exact, strict=True)
    return [
        (own.astype(limit.dtype), relative_size(own - limit, limit) ** 2) for own, limit in pairs
    ]


@jax.jit
def _precision(moments: Moments) -> jax.Array:
    pairs = zip(moments.stderr(), moments.mean, strict=True)
    return jnp.array([relative_size(stderr[0], mean[0]) for stderr, mean in pairs]).max()


def _convergence(widths: np.ndarray, exact: jax.Array, means: Any, stderrs: Any) -> Convergence:
    distance = root_of_mean(means[1], stderrs[1])
    return Convergence(widths, exact, means[0], stderrs[0], *distance)
