"""The one training loop of the baselines: Optax steps, early stopping, and resumption."""

import abc
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from nnkernels.baselines.checkpoint import Checkpoint
from nnkernels.checks import any_not_finite, as_count, as_key, as_optimizer, as_real, take_rows
from nnkernels.progress import ONE_THREAD, track

ROUND = 25  # steps, whose batches are drawn in one call
CHECKS = 20  # of the held-out score, in a whole training
PATIENCE = 0.5  # the share of the steps that may pass without a better score
TRIAL_STEPS = 3
SMALL_ARRAYS = ONE_THREAD | {"xla_cpu_prefer_vector_width": 512}
DIVERGED = "Training diverged{}. Lower the learning rate, or standardise the inputs."


class Objective(eqx.Module):
    """What is minimised. `memory` is whatever a step hands to the next, besides the parameters."""

    @abc.abstractmethod
    def batches(self, key: jax.Array, count: int) -> Any:
        """That many batches, stacked on a leading axis."""

    @abc.abstractmethod
    def loss(self, params: Any, memory: Any, batch: Any, key: jax.Array) -> tuple[jax.Array, Any]:
        """The loss, and the next memory."""


class State(NamedTuple):
    params: Any
    memory: Any
    optimizer: Any


class Training(NamedTuple):
    """`losses` has an entry for each step, and `scores` for each round, or -inf if it had none."""

    state: State
    best: Any  # the parameters with the highest score or, without scores, the latest
    steps_taken: int
    losses: np.ndarray
    scores: np.ndarray


def descend(
    objective: Objective,
    params: Any,
    memory: Any = None,
    *,
    optimizer: optax.GradientTransformation,
    steps: int,
    key: jax.Array,
    score: Callable[[Any], float] | None = None,
    watch: Callable[[int, Any], None] | None = None,
    checkpoint: str | Path | None = None,
) -> Training:
    """Each step's randomness depends on its number alone, so a resumed run ends as a whole one.

    `score(params)` and `watch(step, params)` are called about `CHECKS` times.
    """
    rounds, key = -(-as_count(steps, "steps") // ROUND), as_key(key)
    start = jax.device_put(State(params, memory, as_optimizer(optimizer).init(params)))
    advance = functools.partial(_advance, _Packed.of(objective), optimizer, key)
    run = Training(start, params, 0, np.zeros(steps), np.full(rounds, -np.inf))
    file = None
    if checkpoint is not None:
        trial, losses = advance(start, 0, TRIAL_STEPS)
        moved = optax.tree.norm(optax.tree.sub(trial.params, params))
        behaves = np.r_[losses, moved, _checked(score(trial.params)) if score else 0]
        file = Checkpoint(checkpoint, (objective, steps), behaves)
        run = file.resumed(run)

    remaining, between = range(-(-run.steps_taken // ROUND), rounds), -(-rounds // CHECKS)
    try:
        for index in track(remaining, len(remaining), "Training"):
            waited = index - run.scores.argmax() if np.isfinite(run.scores).any() else 0
            if waited > PATIENCE * rounds + 1:
                break
            taken = min(steps, (index + 1) * ROUND)
            state, losses = advance(run.state, index, taken - index * ROUND)
            run.losses[index * ROUND : taken] = losses
            is_check = (rounds - 1 - index) % between == 0
            if score and is_check:
                run.scores[index] = _checked(score(state.params))
            is_best = not score or run.scores.argmax() == index
            run = run._replace(
                state=state, best=state.params if is_best else run.best, steps_taken=taken
            )
            if watch and is_check:
                watch(taken, state.params)
            if file and file.is_due:
                file.write(run)
    finally:
        if file:
            file.write(run)
    return run


def _checked(score: Any) -> float:
    return as_real(np.asarray(score), "The score")


class _Packed(eqx.Module):
    """An objective whose whole numbers and text, such as sizes, stay plain under `jit`."""

    numbers: Any
    rest: Any = eqx.field(static=True)

    @classmethod
    def of(cls, objective: Objective) -> _Packed:
        numbers, rest = eqx.partition(objective, lambda a: eqx.is_array(a) or isinstance(a, float))
        return cls(jax.device_put(numbers), rest)

    @property
    def objective(self) -> Objective:
        return eqx.combine(self.numbers, self.rest)


def _advance(
    packed: _Packed, optimizer: Any, key: jax.Array, state: State, index: int, count: int
) -> tuple[State, np.ndarray]:
    """The first `count` steps of a round. XLA would run convolutions far slower in its own loop."""
    batches, losses = _draw(packed, key, index), []
    state = _copy(state)  # the steps overwrite theirs
    try:
        for place in range(count):
            state, loss = _step(optimizer, state, packed, batches, place)
            losses.append(loss)
        values = np.array(losses)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not (index or losses):
            raise
        raise FloatingPointError(DIVERGED.format("")) from error
    if any_not_finite((values, state.params)):
        raise FloatingPointError(DIVERGED.format(f" by step {index * ROUND + count}"))
    return state, values


_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))


@jax.jit
def _draw(packed: _Packed, key: jax.Array, index: Any) -> Any:
    data_key, step_key = jax.random.split(jax.random.fold_in(key, index))
    return packed.objective.batches(data_key, ROUND), jax.random.split(step_key, ROUND)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1, compiler_options=SMALL_ARRAYS)
def _step(optimizer: Any, state: State, packed: _Packed, batches: Any, place: Any) -> Any:
    differentiated = jax.value_and_grad(packed.objective.loss, has_aux=True)
    (loss, memory), slopes = differentiated(state.params, state.memory, *take_rows(batches, place))
    updates, own = optimizer.update(slopes, state.optimizer, state.params)
    return State(optax.apply_updates(state.params, updates), memory, own), loss


def annealed(peak: float, steps: int) -> optax.Schedule:
    """A learning rate that rises for a twentieth of the steps, and falls to 0 along a cosine."""
    return optax.warmup_cosine_decay_schedule(peak / 10, peak, steps // 20, steps)
