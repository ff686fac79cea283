"""The interface between a pairwise computation and the code that cuts it into tiles."""

import abc
import math
from typing import Any

import equinox as eqx
import jax

from nnkernels.checks import Inputs
from nnkernels.memory import require_matrix_room, size_in_bytes

PANEL_BYTES = 2**26
OVERFLOW = (
    "The kernel overflows or underflows its number type. Rescale the inputs, or use float64 in "
    "place of float32. In a deep network, lower w_std if the kernel grows and raise it if it "
    "shrinks: 1.41 keeps a ReLU network's scale steady. The cause may also be a formula that is "
    "undefined on these inputs, such as a DualActivation's or the root of a negative degree."
)


class Job(eqx.Module):
    """Something to compute for every pair of inputs. Results are pytrees of arrays."""

    @property
    @abc.abstractmethod
    def working_entries(self) -> int:
        """Entries per pair in the arrays that the inner loops sweep."""

    @property
    def held_entries(self) -> int:
        """Entries per pair in the largest array."""
        return self.working_entries

    @property
    def prepared_entries(self) -> int:
        """Entries per input in what `prepare` returns, for jobs where that limits a tile."""
        return 1

    @abc.abstractmethod
    def prepare(self, x: Inputs) -> Any:
        """Whatever depends on one input alone, for a tile's worth of inputs."""

    @abc.abstractmethod
    def pair(self, first: Any, second: Any) -> Any:
        """The results for two prepared sets of inputs, each shaped (n1, n2, ...)."""

    @abc.abstractmethod
    def diagonal(self, x: Inputs) -> Any:
        """The results for each input with itself, each shaped (n, ...)."""

    def mirror(self, result: Any) -> Any:
        """One array of results as it would be with the two inputs exchanged."""
        return result.swapaxes(0, 1)


def tiles_per_panel(prepared_tile: Any) -> int:
    """How many prepared tiles are kept at a time."""
    return max(1, PANEL_BYTES // size_in_bytes(prepared_tile))


def require_room(tile_result: Any, n1: int, n2: int) -> None:
    """Refuse a matrix that cannot fit in memory, given the shapes of one tile of it."""
    pairs = math.prod(jax.tree.leaves(tile_result)[0].shape[:2])
    require_matrix_room(n1, n2, size_in_bytes(tile_result) / pairs)
