"""Figures in one style: measurements as points with error bars, and theory as lines."""

from nnkernels.plots.charts import (
    band,
    depth,
    heat,
    histogram,
    points,
    reliability,
    theory,
    traces,
    width_limit,
)
from nnkernels.plots.style import COLOURS, also_as, figure, label, log_axis, save

__all__ = [
    "COLOURS",
    "also_as",
    "band",
    "depth",
    "figure",
    "heat",
    "histogram",
    "label",
    "log_axis",
    "points",
    "reliability",
    "save",
    "theory",
    "traces",
    "width_limit",
]
