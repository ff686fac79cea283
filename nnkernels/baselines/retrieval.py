"""Prediction from the nearest rows of a store that grows."""

from typing import Any, Self

import numpy as np
import scipy.optimize
import sklearn
from jax.typing import ArrayLike
from scipy.special import softmax
from sklearn.neighbors import NearestNeighbors

from nnkernels.checks import as_constant, as_count, as_labels, as_rows, require_finite
from nnkernels.gp.prediction import WeightedRows
from nnkernels.memory import require_memory
from nnkernels.metrics import as_class_probabilities

FALL = 4.0  # of the log weight from the nearest neighbour to the farthest, by default
TRIED_TEMPERATURES = np.geomspace(1e-2, 1e2, 33)  # times the usual default


class Datastore:
    """Embeddings and their targets. A query's k nearest rows get the weights softmax(-d² / T).

    That is Nadaraya and Watson's estimate under an RBF kernel, cut off after k rows. Khandelwal et
    al. 2020, arXiv:1911.00172.

    Args:
        classes: their number, if the targets are labels.
        temperature: T. By default each query has its own, at which the weights fall by e⁴.
        share: of the neighbours' vote in a blend.

    >>> store = Datastore([[0.0], [1.0]], [0, 1], classes=2, neighbours=1)
    >>> print(store.blend([[0.9]], [[0.6, 0.4]]))
    [[0.45 0.55]]
    """

    def __init__(
        self,
        embeddings: ArrayLike,
        targets: ArrayLike,
        *,
        classes: int | None = None,
        neighbours: int = 16,
        temperature: float | None = None,
        share: float = 0.25,
    ):
        self.classes = None if classes is None else as_count(classes, "classes", 2)
        self.neighbours = as_count(neighbours, "neighbours")
        self.temperature = None if temperature is None else as_constant(temperature, "temperature")
        self.share = as_constant(share, "share", positive=False)
        if self.share > 1:
            raise ValueError(f"share must lie from 0 to 1, not at {share}.")
        # The search expands |a - b|², which would cancel far from the origin.
        first = _flat(embeddings, "embeddings")
        self._centre = first.mean(0, np.float64).astype(np.result_type(first, np.float32))
        self._blocks: list[tuple[np.ndarray, np.ndarray]] = []
        self.add(embeddings, targets)

    def __len__(self) -> int:
        return sum(len(targets) for _, targets in self._blocks)

    def add(self, embeddings: ArrayLike, targets: ArrayLike) -> Self:
        """Append rows, which are numbered on from those that the store has."""
        self._blocks.append(self._checked(embeddings, targets, "embeddings"))
        return self

    def top_rows(self, queries: ArrayLike) -> WeightedRows:
        """Each query's neighbours, the nearest first."""
        squares, rows = self._search(self._centred(queries, "queries"))
        return WeightedRows(rows, _weights(squares, self.temperature))

    def predict(self, queries: ArrayLike) -> np.ndarray:
        """The weighted mean of the neighbours' targets or, for labels, each class's vote."""
        (rows, weights), targets = self.top_rows(queries), self._merged()[1]
        if self.classes is None:
            return np.einsum("qk,qk...->q...", weights, targets[rows])
        require_memory(8 * len(rows) * self.classes, "These votes", "Use fewer queries at a time.")
        votes = np.zeros((len(rows), self.classes))
        np.add.at(votes, (np.arange(len(rows))[:, None], targets[rows]), weights)
        return votes

    def blend(self, queries: ArrayLike, model: ArrayLike) -> np.ndarray:
        """share x `predict(queries)` + (1 - share) x a model's probabilities, or its means."""
        own = self.predict(queries)
        return self.share * own + (1 - self.share) * self._from_model(model, len(own))

    def tune(self, queries: ArrayLike, targets: ArrayLike, model: ArrayLike | None = None) -> Self:
        """Set the temperature and, given a `model`'s predictions, the share.

        They minimise the cross-entropy or the squared error of these rows, which must be new to the
        store and to the model.
        """
        centred, wanted = self._checked(queries, targets, "queries")
        squares, rows = self._search(centred)
        found = self._merged()[1][rows]
        other = np.zeros(wanted.shape) if model is None else self._from_model(model, len(rows))
        if self.classes is not None:  # only the probability of the right label matters
            found = found == wanted[:, None]
            other = other + 1 / self.classes if model is None else other[range(len(rows)), wanted]

        def loss(share: float, own: np.ndarray) -> float:
            blended = share * own + (1 - share) * other
            if self.classes is None:
                return np.mean((blended - wanted) ** 2)
            return -np.mean(np.log(blended.clip(1e-300)))

        def attempt(temperature: float) -> tuple[float, float, float]:
            own = np.einsum("qk,qk...->q...", _weights(squares, temperature), found)
            if model is None and self.classes is None:
                return loss(1, own), temperature, 1
            best = scipy.optimize.minimize_scalar(loss, bounds=(0, 1), args=(own,))
            return best.fun, temperature, best.x

        usual = np.ptp(squares, axis=1).mean() / FALL or 1.0
        _, temperature, share = min(map(attempt, usual * TRIED_TEMPERATURES))
        self.temperature = float(temperature)
        self.share = self.share if model is None else float(share)
        return self

    def _search(self, centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Squared distances and rows. Every row is looked at, so adding needs no index rebuilt."""
        stored = self._merged()[0]
        count = min(self.neighbours, len(stored))
        require_memory(64 * len(centred) * count, "These neighbours", "Ask for fewer at a time.")
        with sklearn.config_context(assume_finite=True):
            search = NearestNeighbors(n_neighbors=count, algorithm="brute", metric="sqeuclidean")
            squares, rows = search.fit(stored).kneighbors(centred)
        return require_finite(squares), rows

    def _merged(self) -> tuple[np.ndarray, np.ndarray]:
        if len(self._blocks) > 1:
            embeddings, targets = map(np.concatenate, zip(*self._blocks, strict=True))
            self._blocks = [(embeddings, targets)]
        return self._blocks[0]

    def _centred(self, embeddings: ArrayLike, name: str) -> np.ndarray:
        rows = _flat(embeddings, name)
        if rows.shape[1] != len(self._centre):
            raise ValueError(
                f"The store has {len(self._centre)} features, but {name} have {rows.shape[1]}."
            )
        return require_finite((rows - self._centre).astype(self._centre.dtype, copy=False))

    def _checked(self, embeddings: Any, targets: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
        rows, values = self._centred(embeddings, name), as_rows(targets, "targets")
        if self.classes is None and values.dtype.kind in "biu":
            raise ValueError(
                "The targets are whole numbers. If they are labels give classes=, and if they are "
                "to be averaged make them floats."
            )
        values = values.astype(float) if self.classes is None else as_labels(values, self.classes)
        if values.shape != (shape := self._shape(len(rows), values)):
            raise ValueError(f"targets must have shape {shape}, not {values.shape}.")
        return rows, values

    def _shape(self, rows: int, first_targets: np.ndarray) -> tuple[int, ...]:
        return rows, *(self._blocks[0][1] if self._blocks else first_targets).shape[1:]

    def _from_model(self, model: ArrayLike, rows: int) -> np.ndarray:
        if self.classes is not None:
            return as_class_probabilities(model, rows, self.classes)
        means = as_rows(model, "model")
        if means.shape != (shape := self._shape(rows, means)):
            raise ValueError(f"The model's means must have shape {shape}, not {means.shape}.")
        return means


def _flat(embeddings: ArrayLike, name: str) -> np.ndarray:
    rows = as_rows(embeddings, name)
    return rows.reshape(len(rows), -1)


def _weights(squares: np.ndarray, temperature: float | None) -> np.ndarray:
    gaps = squares - squares[:, :1]
    own = np.where(gaps[:, -1:] > 0, gaps[:, -1:] / FALL, 1)
    return softmax(-gaps / (temperature or own), 1)
