"""Marks that go on a panel, and whole charts made of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from nnkernels.limit.results import LayerKernels
from nnkernels.plots.style import COLOURS, MARKERS, figure, label, literal, log_axis

MOST_NAMED_LAYERS = 12
MOST_NAMED_WIDTHS = 6
MOST_PAIRS = 64  # drawn of each kind


def points(
    ax: Axes,
    x: ArrayLike,
    y: ArrayLike,
    error: ArrayLike | None = None,
    *,
    name: str,
    series: int = 0,
    joined: bool = False,
) -> None:
    """Measurements, with error bars. `series` picks the colour and the marker.

    If `joined`, a dotted line leads the eye from each to the next.
    """
    marker = MARKERS[series % len(MARKERS)] + ":" * joined
    ax.errorbar(
        x, y, error, fmt=marker, markersize=5, capsize=3, color=_colour(series), label=literal(name)
    )


def theory(ax: Axes, x: ArrayLike, y: ArrayLike, *, name: str, series: int = 0) -> None:
    """A prediction, as a line."""
    ax.plot(x, y, color=_colour(series), linewidth=1.6, label=literal(name), zorder=1.9)


def traces(ax: Axes, x: ArrayLike, curves: ArrayLike, *, name: str, series: int = 0) -> None:
    """Many curves of one kind, one to a row: the more there are, the fainter."""
    curves = np.asarray(curves)
    alpha = min(0.8, 2 / np.sqrt(len(curves)))
    ax.plot(x, curves.T, color=_colour(series), linewidth=0.7, alpha=alpha, zorder=1.5)
    ax.plot([], [], color=_colour(series), linewidth=0.9, label=literal(name))


def band(
    ax: Axes, x: ArrayLike, mean: ArrayLike, var: ArrayLike, *, name: str, series: int = 0
) -> None:
    """A mean as a line, inside a band of two standard deviations."""
    if not np.size(x) == np.size(mean) == np.size(var):
        raise ValueError(
            f"A band needs one mean and variance for each x, but x has shape {np.shape(x)} and the "
            f"mean {np.shape(mean)}. Draw one output at a time."
        )
    order = np.argsort(np.ravel(x))
    x, mean, spread = (np.ravel(values)[order] for values in (x, mean, 2 * np.asarray(var) ** 0.5))
    ax.fill_between(x, mean - spread, mean + spread, color=_colour(series), alpha=0.2, linewidth=0)
    theory(ax, x, mean, name=f"{name} ± 2 s.d.", series=series)


def reliability(ax: Axes, curve: Sequence[ArrayLike], *, name: str, series: int = 0) -> None:
    """What `nk.metrics.reliability` returns, with binomial errors, against the ideal diagonal."""
    stated, observed, rows = map(np.asarray, curve)
    if "calibrated" not in ax.get_legend_handles_labels()[1]:
        theory(ax, [0, 1], [0, 1], name="calibrated", series=-1)
    points(ax, stated, observed, np.sqrt(stated * (1 - stated) / rows), name=name, series=series)
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    label(ax, "Stated probability", "Observed frequency")


def histogram(
    ax: Axes, edges: ArrayLike, density: ArrayLike, *, name: str, series: int = 0
) -> None:
    """A density in bins, as an outline."""
    ax.stairs(density, edges, color=_colour(series), linewidth=1.2, label=literal(name))


def heat(
    ax: Axes, x: ArrayLike, y: ArrayLike, values: ArrayLike, *, name: str, centre: Any = None
) -> None:
    """Values on a grid, with a row for each y. Given a `centre`, its two sides differ in colour."""
    values = np.asarray(values, float)
    known = [*values[np.isfinite(values)], *([] if centre is None else [centre])] or [0]
    low, high = min(known), max(known)
    margin = (high - low) / 10 or 1
    colours: Any = {"cmap": "viridis", "vmin": low, "vmax": high}
    if centre is not None:
        ends = min(low, centre - margin), max(high, centre + margin)
        colours = {"cmap": "RdBu_r", "norm": TwoSlopeNorm(centre, *ends)}
    # Matplotlib would leave an infinite value blank, like the centre.
    shown = values.clip(low - 2 * margin, high + 2 * margin)
    mesh = ax.pcolormesh(np.asarray(x), np.asarray(y), shown, **colours)
    beyond = ("neither", "max", "min", "both")[
        np.isposinf(values).any() + 2 * np.isneginf(values).any()
    ]
    bar = ax.figure.colorbar(mesh, ax=ax, label=literal(name), extend=beyond)
    bar.ax.set_yscale("linear")  # or the shorter side of the centre may get no tick


def width_limit(
    ax: Axes,
    widths: ArrayLike,
    errors: Mapping[str, tuple[ArrayLike, ArrayLike]],
    *,
    slope: float = -0.5,
) -> None:
    """Named errors with their standard errors against width.

    Each gets a line of the predicted `slope` through its widest point, since the law is asymptotic.
    """
    widths = np.asarray(widths)
    widest = widths.argmax()
    for series, (name, (error, stderr)) in enumerate(errors.items()):
        points(ax, widths, error, stderr, name=name, series=series)
        line = np.asarray(error)[widest] * (widths / widths[widest]) ** slope
        theory(ax, widths, line, name="", series=series)
    theory(ax, [], [], name=f"lines: predicted slope, {slope:g}", series=0)
    log_axis(ax, "x", widths[:: -(-len(widths) // MOST_NAMED_WIDTHS)])
    log_axis(ax, "y")


def depth(kernels: LayerKernels) -> Figure:
    """Both kernels after each layer with weights, from `net.layer_kernels`, a line to a pair."""
    fig, panels = figure(2)
    layers = np.flatnonzero(kernels.has_weights if any(kernels.has_weights) else kernels.names)
    for ax, name, history in zip(panels, ("NNGP", "NTK"), (kernels.nngp, kernels.ntk), strict=True):
        values = np.asarray(history)[layers]
        groups: dict[str, np.ndarray] = {"pairs of inputs": np.ones(values.shape[1:], bool)}
        if np.array_equal(values, values.mT):
            own = np.eye(values.shape[1], dtype=bool)
            groups = {"two inputs": np.triu(~own), "an input with itself": own}
        for series, (group, chosen) in enumerate(groups.items()):
            if len(pairs := values[:, chosen].T):
                traces(
                    ax, layers, pairs[:: -(-len(pairs) // MOST_PAIRS)], name=group, series=series
                )
        sizes = np.abs(values).max((1, 2))
        if 0 < 100 * sizes.min() < sizes.max():
            ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(sizes.min())))
        if len(layers) <= MOST_NAMED_LAYERS:
            ax.set_xticks(
                layers, [f"{i} {kernels.names[i]}" for i in layers], rotation=45, ha="right"
            )
        else:
            ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        label(ax, "After layer", name)
    return fig


def _colour(series: int) -> str:
    return COLOURS[series % len(COLOURS)]
