"""A comparison's scores, as numbers, a table and a plot."""

import dataclasses
import io
import math
from typing import Any, NamedTuple

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from nnkernels.estimates import mean_and_stderr
lazy from nnkernels import plots
lazy from nnkernels.plots.style import literal

NARROW: Any = {
    "box": box.SIMPLE_HEAD,
    "collapse_padding": True,
    "show_edge": False,
    "pad_edge": False,
}  # 80 columns
ERRORS = {"regression": "RMSE", "classification": "Error rate"}


class Estimate(NamedTuple):
    """A mean over splits. One split, or an infinite score, gives no standard error."""

    mean: float
    stderr: float | None

    def __str__(self) -> str:
        if not self.stderr:
            return f"{self.mean:.3g}{'' if self.stderr is None else ' ± 0'}"
        digits = int(np.clip(1 - math.floor(math.log10(self.stderr)), 0, None))
        style = f".{digits}f" if digits < 7 else ".3g"
        return f"{self.mean:{style}} ± {self.stderr:{style}}"


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `nk.compare` returns. Print it for the table.

    Attributes:
        scores: for each method, the "error", "log_density", "calibration_error" and "seconds" on
            each split. A method that states no uncertainty lacks the middle two.
    """

    task: str
    scores: dict[str, dict[str, list[float]]]

    @property
    def titles(self) -> dict[str, str]:
        return {
            "error": ERRORS[self.task],
            "log_density": "Log density",
            "calibration_error": "Calibration error",
            "seconds": "Seconds",
        }

    def __getitem__(self, method: str) -> dict[str, Estimate]:
        return {score: _estimate(values) for score, values in self.scores[method].items()}

    def table(self) -> Table:
        splits = len(next(iter(self.scores.values()))["error"])
        caption = f"Means of {splits} splits ± standard errors." if splits > 1 else "One split."
        table = Table("Method", *self.titles.values(), caption=caption, **NARROW)
        for method in self.scores:
            table.add_row(Text(method), *(str(self[method].get(s, "–")) for s in self.titles))
        return table

    def __repr__(self) -> str:
        Console(file=(text := io.StringIO()), width=120, force_jupyter=False).print(self.table())
        return text.getvalue().rstrip()

    def plot(self, title: str = "") -> Figure:
        fig, panels = plots.figure(2, 2)
        for ax, score in zip(panels, self.titles, strict=True):
            self.draw(ax, score, title if ax is panels[0] else "")
        return fig

    def draw(self, ax: Axes, score: str, title: str = "") -> None:
        """One score of all methods, on a panel of your own."""
        for place, method in enumerate(self.scores):
            found = self[method].get(score)
            if found and math.isfinite(found.mean):
                plots.points(ax, place, *found, name="", series=place)
            else:
                word = "−∞" if found else "none"
                ax.text(place, 0.03, word, transform=ax.get_xaxis_transform(), ha="center")
        names = [literal(method) for method in self.scores]
        ax.set_xticks(range(len(names)), names, rotation=30, ha="right", rotation_mode="anchor")
        ax.set_xlim(-0.5, len(names) - 0.5)
        better = "higher" if score == "log_density" else "lower"
        plots.label(ax, "", f"{self.titles[score]} ({better} is better)", title)


def _estimate(values: list[float]) -> Estimate:
    if len(values) > 1 and np.isfinite(values).all():
        return Estimate(*map(float, mean_and_stderr(values)))
    return Estimate(float(np.mean(values)), None)
