"""Inputs that carry more than values: masks and graphs."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import Inputs, error_if, example_shape, take_rows


class Extras(NamedTuple):
    """What layers may need to know of the inputs. Each array has a leading example axis."""

    mask: Any = None
    adjacency: Any = None
    edges: Any = None
    weights: Any = None
    channel_mean: Any = None


class Structured(eqx.Module):
    """The base class of Masked and Graphs. Indexing selects examples."""

    values: Any
    extras: Extras

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> Self:
        return take_rows(self, [rows] if np.ndim(rows) == 0 and np.isscalar(rows) else rows)

    @property
    def mask(self) -> Any:
        return self.extras.mask


class Masked(Structured):
    """Padded inputs. `mask` has shape (n, *spatial axes), and is true at the real positions.

    Nothing depends on the padded values, which may even be NaN.
    """

    def __init__(self, values: Any, mask: Any):
        self.values, mask = _without_padding(values, mask)
        self.extras = Extras(mask)

    @classmethod
    def pad(cls, sequences: Sequence[Any], length: int | None = None) -> Masked:
        """Sequences of different lengths, padded to the longest or to `length`."""
        return cls(*_stack_padded(sequences, length))


class Graphs(Structured):
    """Node features of shape (n, nodes, channels), and the edges that `Aggregate` sums along.

    Give `adjacency`, shaped (n, nodes, nodes) with [i, j] the weight of the edge from i to j. Or
    give `edges`, shaped (n, edges, 2) with rows (from, to) and -1 as padding, and perhaps
    `weights`.
    """

    def __init__(
        self,
        nodes: Any,
        adjacency: Any = None,
        *,
        edges: Any = None,
        weights: Any = None,
        mask: Any = None,
    ):
        if (adjacency is None) == (edges is None) or (edges is None and weights is not None):
            raise ValueError("Graphs needs either `adjacency`, or `edges` with optional `weights`.")
        nodes, adjacency, edges, weights = map(_array, (nodes, adjacency, edges, weights))
        if nodes.ndim < 2:
            raise ValueError(f"nodes must have shape (n, nodes, channels), not {nodes.shape}.")
        n, count = nodes.shape[:2]
        if edges is None:
            _require_shape("adjacency", adjacency, (n, count, count))
        else:
            _require_shape("edges", edges, (n, *edges.shape[1:2], 2))
            if edges.dtype.kind not in "iu":
                raise ValueError(f"edges must hold node indices, but its type is {edges.dtype}.")
            outside = ((edges < -1) | (edges >= count)).any()
            edges = error_if(
                edges, outside, f"edges must name nodes from 0 to {count - 1}, or be -1."
            )
            weights = np.ones(edges.shape[:2]) if weights is None else weights
            _require_shape("weights", weights, edges.shape[:2])
        self.values, mask = (nodes, None) if mask is None else _without_padding(nodes, mask)
        self.extras = Extras(mask, adjacency, edges, weights)

    @classmethod
    def pad(
        cls, nodes: Sequence[Any], adjacencies: Sequence[Any], size: int | None = None
    ) -> Graphs:
        """Graphs of different sizes, padded to the largest or to `size` nodes."""
        values, mask = _stack_padded(nodes, size)
        for index, (own, adjacency) in enumerate(zip(nodes, adjacencies, strict=True)):
            _require_shape(f"Adjacency {index}", adjacency, (len(own), len(own)))
        padded = [
            np.pad(adjacency, (0, mask.shape[1] - len(adjacency))) for adjacency in adjacencies
        ]
        return cls(values, np.stack(padded), mask=mask)


def unpack(x: Inputs) -> tuple[Any, Extras]:
    """A network's input as its values and its extras."""
    if isinstance(x, Structured):
        return x.values, x.extras
    example_shape(x)
    return x, Extras()


def _array(values: Any) -> Any:
    return values if values is None or isinstance(values, jax.Array) else np.asarray(values)


def _require_shape(name: str, array: Any, shape: tuple[int, ...]) -> None:
    if np.shape(array) != shape:
        raise ValueError(f"{name} must have shape {shape}, not {np.shape(array)}.")


def _without_padding(values: Any, mask: Any) -> tuple[Any, Any]:
    values, mask = _array(values), _array(mask)
    if mask.ndim < 2 or mask.shape not in (values.shape[:-1], values.shape):
        raise ValueError(
            f"mask must have shape (n, *spatial axes), but it is {mask.shape} and the values are "
            f"{values.shape}."
        )
    mask = error_if(mask, ((mask != 0) & (mask != 1)).any(), "mask must be true or false.") == 1
    module = jnp if any(isinstance(a, jax.Array) for a in (values, mask)) else np
    return module.where(mask if mask.ndim == values.ndim else mask[..., None], values, 0), mask


def _stack_padded(items: Sequence[Any], length: int | None) -> tuple[np.ndarray, np.ndarray]:
    arrays = [np.asarray(item) for item in items]
    lengths = np.array([len(array) for array in arrays], int)
    if not arrays or lengths.min() == 0 or (length is not None and lengths.max() > length):
        raise ValueError(f"Each example needs from 1 to {length or 'any number of'} positions.")
    mask = np.arange(length or lengths.max()) < lengths[:, None]
    joined = np.concatenate(arrays)
    values = np.zeros((*mask.shape, *joined.shape[1:]), joined.dtype)
    values[mask] = joined
    return values, mask
