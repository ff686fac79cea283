"""Marks that go on a panel, and whole charts made of them."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator
from numpy.typing import ArrayLike

from nnkernels.limit.results import LayerKernels
from nnkernels.plots.style import COLOURS, MARKERS, figure, label, literal

MOST_NAMED_LAYERS = 12
MOST_PAIRS = 64


def points(
    ax: Axes,
    x: ArrayLike,
    y: ArrayLike,
    error: ArrayLike | None = None,
    *,
    name: str,
    series: int = 0,
) -> None:
    """Measurements, with error bars. `series` picks the colour and the marker."""
    marker = MARKERS[series % len(MARKERS)]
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
    order = np.argsort(np.ravel(x))
    x, mean, spread = (np.ravel(values)[order] for values in (x, mean, 2 * np.asarray(var) ** 0.5))
    ax.fill_between(x, mean - spread, mean + spread, color=_colour(series), alpha=0.2, linewidth=0)
    theory(ax, x, mean, name=f"{name} ± 2 s.d.", series=series)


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
    theory(ax, [], [], name=f"predicted slope, {slope:g}", series=-1)
    ax.set(xscale="log", yscale="log")
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    ax.yaxis.set_major_formatter("{x:g}")
    ax.set_xticks(widths, [f"{width:,}" for width in widths])
    ax.minorticks_off()


def depth(kernels: LayerKernels) -> Figure:
    """Both kernels against depth, from `net.layer_kernels`: a line for each pair, at most 64."""
    fig, panels = figure(2)
    layers = np.arange(len(kernels))
    for series, (name, values) in enumerate({"NNGP": kernels.nngp, "NTK": kernels.ntk}.items()):
        pairs = np.asarray(values).reshape(len(layers), -1).T
        shown = np.linspace(0, len(pairs) - 1, min(len(pairs), MOST_PAIRS)).astype(int)
        ax = panels[series]
        traces(ax, layers, pairs[shown], name="one pair of inputs", series=series)
        if len(layers) <= MOST_NAMED_LAYERS:
            ax.set_xticks(layers, kernels.names, rotation=45, ha="right")
        else:
            ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        label(ax, "After layer", name)
    return fig


def _colour(series: int) -> str:
    return COLOURS[series % len(COLOURS)]
