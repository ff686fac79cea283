"""Builds nested layers out of a network that is given as a graph, one path at a time."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

from nnkernels.layers.base import Layer
from nnkernels.layers.branching import Concat, Fork
from nnkernels.layers.combinators import Sequential
from nnkernels.layers.signal import ArchitectureError

type Path = tuple[Link, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Link:
    """One use of a layer: paths that share it share its weights. A fork has the links `inside`."""

    layer: Layer
    inside: frozenset[Link] = frozenset()


def as_network(path: Path) -> Sequential:
    return Sequential(*(link.layer for link in path))


def merged(fork: Callable[..., Fork], paths: Sequence[Path]) -> Path:
    """The links that all paths share, and then their remainders as the branches of a fork."""
    columns = zip(*paths, strict=False)
    shared = len([*itertools.takewhile(lambda links: len(set(links)) == 1, columns)])
    rests, kind = [path[shared:] for path in paths], fork(Sequential())
    if not isinstance(kind, Concat):  # the others may be regrouped
        groups: dict[object, list[Path]] = {}
        for index, rest in enumerate(rests):
            groups.setdefault(rest[0] if rest else index, []).append(rest)
        rests = [own[0] if len(own) == 1 else merged(fork, own) for own in groups.values()]
    used = [{*(link, *link.inside) for link in rest} for rest in rests]
    weighted = [link for own in used for link in own if link.layer.has_weights]
    along_channels = isinstance(kind, Concat) and kind.axis == -1  # which needs no independence
    if len(set(weighted)) < len(weighted) and not along_channels:
        raise ArchitectureError("its branches cross, so that they share weights.")
    return *paths[0][:shared], Link(fork(*map(as_network, rests)), frozenset().union(*used))
