"""The interface between a pairwise computation and the code that cuts it into tiles."""

import abc
import math
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax

from nnkernels.checks import Inputs
from nnkernels.memory import require_matrix_room, size_in_bytes

OVERFLOW = (
    "The kernel overflows or underflows its number type. Rescale the inputs, or use float64 in "
    "place of float32. In a deep network, lower w_std if the kernel grows and raise it if it "
    "shrinks: 1.41 keeps a ReLU network's scale steady. The cause may also be a formula that is "
    "undefined on these inputs, such as a DualActivation's or the root of a negative degree."
)


class Job(eqx.Module):
    """Something to compute for every pair of inputs. Results are pytrees of arrays."""

    distinct_diagonal: ClassVar[bool] = True  # `diagonal` overrules `pair` for x2=None
    not_finite: ClassVar[str] = OVERFLOW  # the message for such a result
    least_threaded: ClassVar[int] = 0  # pairs; fewer would not repay the starting of threads
    panel_bytes: ClassVar[int] = 2**26  # of prepared inputs that are kept at a time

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

    @property
    def longest_side(self) -> int:
        """Of a thread's tile, for jobs where `prepare` is most of the work."""
        return sys.maxsize

    @abc.abstractmethod
    def prepare(self, x: Inputs) -> Any:
        """Whatever depends on one input alone, for a tile's worth of inputs."""

    @abc.abstractmethod
    def pair(self, first: Any, second: Any) -> Any:
        """The results for two prepared sets of inputs, each shaped (n1, n2, ...)."""

    def compile_pair(self, compiled: Callable[[str], Any]) -> tuple[Any, Callable]:
        """The shapes of a tile's results, and `pair` for concrete inputs, given how many are real.

        `compiled` compiles the method of a given name for two prepared tiles.
        """
        pair = compiled("pair")
        return pair.result, lambda first, second, counts: pair(first, second)

    def diagonal(self, x: Inputs) -> Any:
        """The results for each input with itself, each shaped (n, ...)."""
        singles = jax.tree.map(lambda leaf: leaf[:, None], self.prepare(x))
        return jax.tree.map(lambda result: result[:, 0, 0], jax.vmap(self.pair)(singles, singles))

    def mirror(self, result: Any) -> Any:
        """One array of results as it would be with the two inputs exchanged.

        By default its axes come in pairs, one for each input.
        """
        return result.transpose([axis ^ 1 for axis in range(result.ndim)])

    def tiles_per_panel(self, prepared_tile: Any) -> int:
        return max(1, self.panel_bytes // max(1, size_in_bytes(prepared_tile)))


def require_room(tile_result: Any, n1: int, n2: int) -> None:
    """Refuse a matrix that cannot fit in memory, given the shapes of one tile of it."""
    pairs = math.prod(jax.tree.leaves(tile_result)[0].shape[:2])
    require_matrix_room(n1, n2, size_in_bytes(tile_result) / pairs)
