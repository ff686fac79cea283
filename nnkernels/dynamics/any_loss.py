"""Gradient flow of infinitely wide networks on any loss, as an ordinary differential equation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.ode import odeint

from nnkernels.checks import error_if, require_finite
from nnkernels.loops import repeat

SETTLED, MOST_DOUBLINGS = 1e-7, 20
UNSETTLED = (
    "Training does not settle, so it has no result at infinite time. Cross-entropy never does on "
    "data that can be separated. Give a finite t."
)


def flow(
    force: Callable[[Any], Any], start: tuple[Any, Any], times: Any, friction: Any = None
) -> tuple[Any, Any]:
    """The outputs f and their velocities at each of `times`, or at the end if that is None.

    df/dt = force(f), which is -Θ ∇loss. With `friction`, which stands for momentum, d²f/dt² =
    force(f) - friction df/dt. Lee et al. 2019, arXiv:1902.06720, appendix B.
    """

    def slope(state: Any, _: Any) -> Any:
        outputs, velocities = state
        if friction is None:
            return force(outputs), None
        return velocities, jax.tree.map(lambda a, v: a - friction * v, force(outputs), velocities)

    def after(state: Any, span: jax.Array) -> Any:
        path = odeint(slope, state, jnp.stack([0 * span, jnp.maximum(span, 1e-30)]))
        return jax.tree.map(lambda leaf: leaf[1], path)

    def advance(state: Any, span: jax.Array) -> tuple[Any, Any]:
        return (state := after(state, span)), state

    if times is None:
        states = jax.tree.map(lambda leaf: leaf[None], _settled(slope, after, start))
    else:
        usable = ((times >= 0) & (times < jnp.inf)).all()
        times = error_if(times, ~usable, "t must be finite and at least 0, or else None.")
        order = jnp.argsort(times)
        states = jax.lax.scan(advance, start, jnp.diff(times[order], prepend=0))[1]
        states = jax.tree.map(lambda leaf: leaf[jnp.argsort(order)], states)
    return require_finite(states, "Training overflows, or the loss is NaN.", ValueError)


def _settled(slope: Callable, after: Callable, start: Any) -> Any:
    """The time doubles until the slope has all but vanished."""

    def size(tree: Any) -> jax.Array:
        return jnp.stack([abs(leaf).max() for leaf in jax.tree.leaves(tree)]).max()

    def longer(both: Any) -> Any:
        return after(*both), 2 * both[1]

    def is_moving(both: Any) -> jax.Array:
        return size(slope(both[0], 0)) > max(SETTLED, 100 * jnp.finfo(first.dtype).eps) * first

    first = size(direction := slope(start, 0))
    bend = size(jax.jvp(lambda state: slope(state, 0), (start,), (direction,))[1])
    span = jnp.where(bend > 0, first / bend, 1)  # over which the slope first changes
    end = repeat(longer, (start, span), is_moving, MOST_DOUBLINGS, True, "Training")
    return error_if(end[0], is_moving(end), UNSETTLED)
