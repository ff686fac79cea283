"""The look that all figures share. Matplotlib's global settings are left alone."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import LogLocator, NullLocator
from numpy.typing import ArrayLike

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
PANEL_INCHES = (4.8, 3.7)
_further_suffixes: ContextVar[tuple[str, ...]] = ContextVar("further_suffixes", default=())


def figure(columns: int = 1, rows: int = 1) -> tuple[Figure, list[Axes]]:
    """A new figure, and its panels row by row."""
    size = (PANEL_INCHES[0] * columns, PANEL_INCHES[1] * rows)
    fig, grid = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)
    for ax in grid.flat:
        ax.set_prop_cycle(color=COLOURS)
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(color="0.92")
        ax.set_axisbelow(True)
    return fig, list(grid.flat)


def label(ax: Axes, x: str, y: str, title: str = "", legend: str = "best") -> None:
    """Name the axes, and add a legend of all that has a name, at a place such as "lower right"."""
    ax.set_xlabel(literal(x))
    ax.set_ylabel(literal(y))
    ax.set_title(literal(title), loc="left", fontsize="medium", fontweight="bold")
    if ax.get_legend_handles_labels()[0]:  # without a frame, its markers would pass for data
        ax.legend(loc=legend, fontsize="small", edgecolor="0.85", fancybox=False)  # type: ignore[call-overload]


def log_axis(ax: Axes, axis: str, ticks: ArrayLike | None = None) -> None:
    """Make the axis "x" or "y" logarithmic, with plain numbers. Call it after the drawing."""
    ax.set(**{f"{axis}scale": "log"})
    own = {"x": ax.xaxis, "y": ax.yaxis}[axis]
    low, high = own.get_view_interval()
    if ticks is None:
        own.set_major_locator(LogLocator(subs=(1, 2, 3, 5) if high < 100 * low else (1,)))
    else:
        own.set_ticks(ticks)
    own.set_major_formatter("{x:,.10g}")
    own.set_minor_locator(NullLocator())


def literal(text: str) -> str:
    """Text that Matplotlib shows as it is: it reads $ as a formula, and hides a leading _."""
    return ("\u200b" if text.startswith("_") else "") + text.replace("$", r"\$")


def drawable(text: str) -> str:
    """With a stand-in for each letter that the font lacks, as it does Chinese ones."""
    letters = get_font(findfont(FontProperties())).get_charmap()
    return "".join(own if ord(own) in letters else "\N{REPLACEMENT CHARACTER}" for own in text)


def save(fig: Figure, path: str | Path) -> None:
    """Write the figure in the format that the path's suffix names, and close it."""
    with plt.rc_context({"pdf.fonttype": 42}):  # journals refuse Matplotlib's default, Type 3
        for own in (path, *map(Path(path).with_suffix, _further_suffixes.get())):
            fig.savefig(own, dpi=150)
    plt.close(fig)


@contextlib.contextmanager
def also_as(*suffixes: str) -> Iterator[None]:
    """Inside it, `save` writes these formats too, such as ".pdf"."""
    with _further_suffixes.set(suffixes):
        yield
