"""Greedy search over sums and products of kernels. Duvenaud et al. 2013, arXiv:1302.4922."""

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from nnkernels.checks import Inputs, as_count, as_training_set
from nnkernels.gp import hyperparameters
from nnkernels.gp.fitting.starts import best_of, blas_threads_for
from nnkernels.gp.fitting.task import Options
from nnkernels.gp.process import GP
from nnkernels.kernels.base import Kernel, RestrictedKernel, as_kernel
from nnkernels.kernels.linear import Linear
from nnkernels.kernels.stationary import RBF, Periodic, RationalQuadratic
from nnkernels.kernels.tuning import Glimpse
from nnkernels.progress import threaded_map, track

Terms = tuple[tuple[tuple[str, Kernel], ...], ...]  # a sum of products of named kernels
STEPS = 200
NEW_SHARE = 0.05  # of the data's variance, which an added term starts with


class Structure(NamedTuple):
    """A fitted sum of products. `bic` = parameters * log n - 2 log likelihood."""

    formula: str
    bic: float
    gp: GP


class KernelSearch(NamedTuple):
    """The best structure after each step. The last is the result."""

    path: tuple[Structure, ...]

    @property
    def gp(self) -> GP:
        return self.path[-1].gp

    @property
    def formula(self) -> str:
        return self.path[-1].formula

    def __str__(self) -> str:
        return "\n".join(map(_line, self.path))


def search_kernel(
    x: Inputs,
    y: ArrayLike,
    *,
    bases: Sequence[Kernel] | Mapping[str, Kernel] | None = None,
    depth: int = 4,
    restarts: int = 1,
    seed: int = 0,
    verbose: bool = True,
) -> KernelSearch:
    """Grow a kernel while its BIC falls, to at most `depth` bases, and print each step.

    A step adds a base, or multiplies one term by it. The default bases are RBF, Periodic, Linear
    and RationalQuadratic, on all features together. For additive structure, pass `RBF().on(i)`.
    """
    x, y = as_training_set(x, y)
    named, data = _named(bases), Glimpse.of(x, y)
    centred = data._replace(y=data.y - data.y.mean(0))
    variance = float(centred.y.var()) or 1.0
    options = Options(steps=STEPS, restarts=restarts, seed=seed)

    def grown(terms: Terms) -> Iterator[Terms]:
        for name, base in named.items():
            base = base.for_inputs(x).with_scale()
            yield (*terms, ((name, base.guess(centred, NEW_SHARE * variance)),))
            factor = name, base.guess(centred, 1.0)
            yield from ((*terms[:i], (*t, factor), *terms[i + 1 :]) for i, t in enumerate(terms))

    def fitted(terms: Terms) -> tuple[Structure, Terms]:
        noise, mean = (path[-1].gp.noise_var, path[-1].gp.mean) if path else (variance, 0.0)
        start = GP(_joined(terms), noise, mean=mean)
        gp = best_of(start, x, y, options)
        count = sum(np.size(value) for value in hyperparameters.values(gp).values())
        count -= sum(len(term) - 1 for term in terms)  # a product has only one scale
        assert gp.fit_result is not None
        bic = count * math.log(y.size) - 2 * gp.fit_result.objective
        formula = " + ".join(" × ".join(name for name, _ in term) for term in terms)
        tuned = iter(jax.tree.leaves(gp.kernel))
        renewed = tuple(
            tuple((name, jax.tree.map(lambda _: next(tuned), k)) for name, k in term)
            for term in terms
        )
        return Structure(formula, bic, gp), renewed

    path: list[Structure] = []
    terms: Terms = ()
    for _ in range(as_count(depth, "depth")):
        candidates = list(grown(terms))
        results = track(threaded_map(fitted, candidates), len(candidates), "Structures")
        with blas_threads_for(len(y)):
            best, terms = min(results, key=lambda result: result[0].bic)
        if path and best.bic >= path[-1].bic:
            break
        path.append(best)
        if verbose:
            print(_line(best))
    return KernelSearch(tuple(path))


def _joined(terms: Terms) -> Kernel:
    products = (functools.reduce(operator.mul, (k for _, k in term)) for term in terms)
    return functools.reduce(operator.add, products)


def _named(bases: Any) -> dict[str, Kernel]:
    if bases is None:
        bases = RBF(), Periodic(), Linear(), RationalQuadratic()
    if isinstance(bases, Kernel) or not len(bases):
        raise ValueError("bases must be a list or a dict of at least one kernel.")
    if isinstance(bases, Mapping):
        return {str(name): as_kernel(base) for name, base in bases.items()}
    named = {_name(as_kernel(base)): base for base in bases}
    if len(named) < len(bases):
        raise ValueError("Two bases are of one kind. Pass them in a dict, which names them.")
    return named


def _name(kernel: Kernel) -> str:
    if isinstance(kernel, RestrictedKernel):
        return f"{_name(kernel.kernel)}{list(kernel.features)}"
    return type(kernel).__name__


def _line(structure: Structure) -> str:
    assert structure.gp.fit_result is not None
    note = "" if structure.gp.fit_result.converged else "  (its fit did not converge)"
    return f"BIC {structure.bic:10.1f}  {structure.formula}{note}"
