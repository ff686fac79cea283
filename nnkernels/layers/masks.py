"""How masks move through a network, and the step that scales each position by a factor."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.inputs import Extras
from nnkernels.limit.covariances import Tile
from nnkernels.limit.steps import Local, Steps
from nnkernels.limit.windows import Slide

type MaskMap = Callable[[jax.Array], jax.Array]  # hashable, on arrays shaped (n, *spatial)


@dataclass(frozen=True)
class MaskRecipe:
    maps: tuple[MaskMap, ...] = ()

    def __call__(self, mask: jax.Array) -> jax.Array:
        for mask_map in self.maps:
            mask = mask_map(mask)
        return mask


@dataclass(frozen=True)
class _Union:
    recipes: tuple[MaskRecipe, ...]

    def __call__(self, mask: jax.Array) -> jax.Array:
        return functools.reduce(jnp.logical_or, (recipe(mask) for recipe in self.recipes))


def union(recipes: Iterable[MaskRecipe | None]) -> MaskRecipe | None:
    """Real wherever any branch is."""
    distinct: Any = tuple(dict.fromkeys(recipes))
    if None in distinct:
        return None
    return distinct[0] if len(distinct) == 1 else MaskRecipe((_Union(distinct),))


def mask_of_one(recipe: MaskRecipe | None, extras: Extras, positions: int) -> jax.Array:
    """A single example's real positions, as a vector."""
    return jnp.ones(positions, bool) if recipe is None else recipe(extras.mask[None]).ravel()


@dataclass(frozen=True)
class WindowMask:
    """An output is real if the window would have reached it on the input without its padding."""

    slides: tuple[Slide, ...]

    @classmethod
    def of(cls, slides: tuple[Slide, ...]) -> WindowMask | None:
        """None if the mask stays as it is."""
        return None if all(s.stride == 1 and s.outputs == s.size for s in slides) else cls(slides)

    def __call__(self, mask: jax.Array) -> jax.Array:
        for axis, slide in enumerate(self.slides, start=1):
            first = np.arange(slide.outputs) * slide.stride
            last = first + slide.window - 1 - slide.before - slide.after
            ends = (jnp.take(mask, end.clip(0, slide.size - 1), axis) for end in (first, last))
            # With more padding than the window needs, outputs hang over both ends.
            overhang = slide.before + slide.after >= slide.window
            mask = jnp.logical_or(*ends) if overhang else jnp.logical_and(*ends)
        return mask


class Rescale(eqx.Module):
    """K'(p, q) = s(p) s'(q) K(p, q), where s = `scales(mask)`. Without a mask, all is real."""

    scales: Callable[[Any], Any]  # a pytree, such as a layer's method
    mask: MaskRecipe | None = eqx.field(static=True)

    def statistics(self, var: jax.Array, extras: Extras) -> jax.Array:
        mask = None if self.mask is None else self.mask(extras.mask)
        return jnp.broadcast_to(self.scales(mask), var.shape).astype(var.dtype)

    def apply(self, tile: Tile, first: jax.Array, second: jax.Array, same_input: Any) -> Tile:
        return tile.map(lambda kernel: kernel * first * second, tile.layout)


def remask(recipe: MaskRecipe | None) -> Steps:
    """Steps that set the padded positions to zero."""
    return () if recipe is None else (Local(Rescale(jax.tree_util.Partial(jnp.asarray), recipe)),)
