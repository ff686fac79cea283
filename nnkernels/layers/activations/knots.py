"""Finds out whether a function is a `Spline`, and which."""

import math
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from nnkernels.layers.activations.fitting import Sampler
from nnkernels.layers.activations.series import VARIANCES, resolved_range
from nnkernels.layers.activations.spline import Hinge, Spline

MOST_KNOTS = 8
ALIKE = 1e-11  # relative to a piece's own size
FLOAT32_TOLERANCE = 1e-4  # with 64-bit mode off


def as_spline(sample: Sampler, tolerance: float) -> Spline | None:
    found = _pieces(sample)
    if found is None or not any(found[0]):  # a `Mixture` is faster for a lone kink at 0
        return None
    knots, pieces = found
    hinges = []
    for knot, before, after in zip(knots, pieces[:-1], pieces[1:], strict=True):
        side = -1 if knot < 0 else 1
        change = side * (after - before)  # on passing the knot away from 0
        if abs(change(knot)) > 1e-9 * (1 + abs(before(knot))):
            return None
        weights = tuple(float(side**p * change.deriv(p)(knot)) for p in (1, 2))
        hinges.append(Hinge(side, abs(knot), weights))
    if not any(piece.coef[2] for piece in pieces):
        hinges = [hinge._replace(weights=hinge.weights[:1]) for hinge in hinges]
    quadratic = tuple(pieces[np.searchsorted(knots, 0)].coef.tolist())
    losses = np.array([_lost_to_rounding(sample, hinges, var) for var in VARIANCES])
    error, double = resolved_range(np.finfo("f8").eps * losses, tolerance)
    _, single = resolved_range(np.finfo("f4").eps * losses, max(tolerance, FLOAT32_TOLERANCE))
    limits = min(single, VARIANCES[-1]), min(double, VARIANCES[-1])
    return Spline(quadratic, tuple(hinges), error, limits)


def _pieces(sample: Sampler) -> tuple[list[float], list[Polynomial]] | None:
    """The knots from left to right, and the parabolas between them."""
    x = np.geomspace(1.01e-4, 1.01e6, 2000)
    x = np.r_[-x[::-1], x]
    knots: list[float] = []
    pieces: list[Polynomial] = []
    start = 0
    while len(knots) <= MOST_KNOTS and start < len(x) - 1:
        rest = x[start:]
        # Two neighbours give the piece roughly, and then all of its points give it well.
        count = int(np.argmin(np.r_[_follows(sample, _parabola(sample, rest[:2]), rest, 1e-6), 0]))
        if count < 3:
            return None
        piece = _parabola(sample, rest[:count])
        if not _follows(sample, piece, rest[:count], ALIKE).all():
            return None
        if pieces:
            knots.append(_crossing(sample, pieces[-1], piece, x[start - 1], x[start]))
        pieces.append(piece)
        start += count
    return (knots, pieces) if start == len(x) and len(knots) <= MOST_KNOTS else None


def _parabola(sample: Sampler, x: np.ndarray) -> Polynomial:
    """Its slope goes through those at both ends, and its value through that nearest to 0."""
    (values, slopes), near = sample(x), np.abs(x).argmin()
    curve = (slopes[-1] - slopes[0]) / (x[-1] - x[0]) / 2
    line = slopes[near] - 2 * curve * x[near]
    return Polynomial([values[near] - x[near] * (line + curve * x[near]), line, curve])


def _follows(sample: Sampler, piece: Polynomial, x: np.ndarray, share: float) -> np.ndarray:
    size = Polynomial(np.abs(piece.coef))
    gaps = np.abs(sample(x) - [piece(x), piece.deriv()(x)])
    return (gaps <= share * np.array([size(np.abs(x)), size.deriv()(np.abs(x))])).all(0)


def _crossing(
    sample: Sampler, left: Polynomial, right: Polynomial, low: float, high: float
) -> float:
    """Where the function's slope passes from that of one piece to that of the next."""
    for _ in range(64):
        middle = (low + high) / 2
        slope = sample(np.array([middle]))[1, 0]
        on_left = abs(slope - left.deriv()(middle)) <= abs(slope - right.deriv()(middle))
        low, high = (middle, high) if on_left else (low, middle)
    return round(float(high), 15)


def _lost_to_rounding(sample: Sampler, hinges: list[Hinge], var: float) -> float:
    """In units of the last place, from the hinges' mean square beside the function's."""
    z = np.linspace(-8, 8, 801)
    x, density = math.sqrt(var) * z, np.exp(-0.5 * z * z)
    sizes: Any = sum(
        Polynomial(np.abs([0, *hinge.weights]))(np.maximum(hinge.side * x - hinge.knot, 0))
        for hinge in hinges
    )
    return 16 * (1 + sizes**2 @ density / (sample(x)[0] ** 2 @ density + 1e-200))
