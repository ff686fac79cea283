"""Retrieval as a kernel method: whose rows a prediction rests on, and what a growing store adds.

A small network is trained once, on the first rows of MNIST. Its hidden layer then embeds ever more
rows for the store, and it is never trained again. Rows that are in neither tune the blend.
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import nnkernels as nk
from experiments import runner

SETTINGS = {
    "seed": 0,
    "data": "mnist",
    "trained_rows": 1000,
    "tuning_rows": 2000,
    "stores": [1000, 2000, 4000, 8000, 16_000, 32_000, 58_000],
    "steps": 2000,
}
QUICK = {
    "data": "digits",
    "trained_rows": 50,
    "tuning_rows": 200,
    "stores": [50, 800],
    "steps": 100,
}
LINE_ROWS, NEIGHBOURS, QUERY = 40, 8, 0.3
NETWORK = nk.MLP([256, 128, 10])


def compute(*, seed: int, **settings: Any) -> dict[str, Any]:
    return {"weights": weights(seed), "growth": growth(seed, **settings)}


def weights(seed: int) -> dict[str, Any]:
    """Both methods' weights for one query on a line."""
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(-3, 3, LINE_ROWS))
    y = np.sin(2 * x) + 0.1 * rng.normal(size=LINE_ROWS)
    gp = nk.GP(nk.RBF(), 0.1).fit(x, y).condition(x, y).weights(np.array([QUERY]))[0]
    (rows,), (own,) = nk.Datastore(x, y, neighbours=NEIGHBOURS).top_rows(np.array([QUERY]))
    return {"x": x, "GP mean": gp, "nearest neighbours": np.bincount(rows, own, LINE_ROWS)}


def growth(
    seed: int, data: str, trained_rows: int, tuning_rows: int, stores: list[int], steps: int
) -> dict[str, Any]:
    images = nk.data.mnist() if data == "mnist" else nk.data.digits(stores[-1] + tuning_rows, seed)
    x, x_test = (
        part.reshape(len(part), -1).astype(np.float32) for part in (images.x_train, images.x_test)
    )
    y, y_test = images.y_train, images.y_test
    trained = nk.train_ensemble(
        NETWORK,
        x[:trained_rows],
        y[:trained_rows],
        optimizer=optax.adamw(1e-3, weight_decay=0.1),
        steps=steps,
        members=1,
        key=jax.random.key(seed),
        loss="cross_entropy",
        batch_size=64,
    )
    params = jax.tree.map(lambda leaf: leaf[0], trained.params)

    def embedded(rows: Any) -> tuple[Any, Any]:
        """The last hidden layer before its ReLU, and the logits."""
        logits, kept = NETWORK.apply(params, rows, capture_intermediates=True)
        return kept["intermediates"]["Dense_1"]["__call__"][0], np.float64(logits)

    (keys, logits), (queries, test_logits) = embedded(x), embedded(x_test)
    tuning = slice(-tuning_rows, None)
    # A fair baseline: the blend would otherwise gain by merely softening the network.
    softness = max(
        np.geomspace(0.5, 8, 41),
        key=lambda t: nk.metrics.log_density(y[tuning], jax.nn.softmax(logits[tuning] / t)),
    )
    tuning_model, model = (
        jax.nn.softmax(part / softness) for part in (logits[tuning], test_logits)
    )

    def scores(probabilities: Any) -> dict[str, Any]:
        probabilities = np.asarray(probabilities)
        wrong, own = probabilities.argmax(1) != y_test, probabilities[range(len(y_test)), y_test]
        each = {"error": wrong} | ({"cross_entropy": -np.log(own)} if own.all() else {})
        return {name: nk.mean_and_stderr(values) for name, values in each.items()}

    store, found = nk.Datastore(keys[:1], y[:1], classes=10), []
    for size in stores:
        store.add(keys[len(store) : size], y[len(store) : size])
        store.tune(keys[tuning], y[tuning], tuning_model)
        blend, alone = store.blend(queries, model), store.predict(queries)
        found.append({"share": store.share, "blend": scores(blend), "neighbours": scores(alone)})
    return {"network": scores(model), "stores": found}


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    line, grown = summary["results"]["weights"], summary["results"]["growth"]
    fig, (left, errors, entropies) = nk.plots.figure(3)
    left.axvline(QUERY, color="0.6", linestyle=":", label="the query")
    for series, name in enumerate(("GP mean", "nearest neighbours")):
        nk.plots.points(left, line["x"], line[name], name=name, series=series)
    nk.plots.label(left, "Training input", "Weight", "What one prediction rests on")
    sizes = summary["settings"]["stores"]
    for ax, score, kinds in (
        (errors, "error", ["blend", "neighbours"]),
        (entropies, "cross_entropy", ["blend"]),
    ):
        level = [grown["network"][score][0]] * len(sizes)
        nk.plots.theory(ax, sizes, level, name="network alone", series=-1)
        for series, kind in enumerate(kinds):
            values = np.transpose([row[kind][score] for row in grown["stores"]])
            nk.plots.points(ax, sizes, *values, name=kind, series=series, joined=True)
        nk.plots.log_axis(ax, "x", sizes[::2])
    nk.plots.label(
        errors, "Rows in the store", "Test error rate", "A larger store makes fewer errors"
    )
    nk.plots.label(
        entropies, "Rows in the store", "Test cross-entropy", "It gives better probabilities"
    )
    nk.plots.save(fig, out / "retrieval.png")


if __name__ == "__main__":
    runner.main("retrieval", compute, draw, SETTINGS, QUICK)
