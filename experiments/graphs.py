"""Graph kernels: the GNTK on MUTAG (Du et al. 2019), and the GCN-GP on Cora (Niu et al. 2023).

The MUTAG paper picks its settings on the test folds. We report that protocol, on folds of our own,
beside nested cross-validation.
"""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import SVC

import nnkernels as nk
from experiments import runner

PUBLISHED = {
    "mutag": {"accuracy": 0.900, "std": 0.085},
    "cora": {"test": 0.828, "validation": 0.792, "noise": 0.1738, "first_variance": 2.1150},
}
SETTINGS = {"seed": 0, "blocks": [1, 3], "layers": [1, 2, 3], "costs": 120, "noises": 101}
QUICK = {"blocks": [1], "layers": [1], "costs": 10, "noises": 5}
NESTED_EVERY = 8  # the inner loop tries every eighth cost


def gntk(graphs: nk.Graphs, blocks: int, layers: int, normalise: str | None) -> np.ndarray:
    """The sum, over all levels, of the NTK of the summed nodes."""
    first = nk.Dense(w_std=graphs.values.shape[-1] ** 0.5)
    hidden = nk.Repeat(layers, nk.Relu(), nk.Dense(w_std=2**0.5))
    block = nk.Sequential(nk.Aggregate(self_loops=True, normalise=normalise), hidden)
    levels = (
        nk.Sequential(first, nk.Repeat(n, block), nk.GlobalSumPool()) for n in range(blocks + 1)
    )
    return np.sum([nk.NTK(level)(graphs) for level in levels], axis=0)


def score(candidate: Any, labels: np.ndarray, train: Any, test: Any) -> float:
    gram, cost = candidate
    svm = SVC(C=cost, kernel="precomputed").fit(gram[np.ix_(train, train)], labels[train])
    return svm.score(gram[np.ix_(test, train)], labels[test])


def mutag(seed: int, blocks: list[int], layers: list[int], costs: int) -> dict[str, Any]:
    graphs, labels = nk.data.mutag()
    grams = []
    for options in itertools.product(blocks, layers, (None, "mean")):
        gram = gntk(graphs, *options)
        grams += [gram / gram.min(), gram / np.sqrt(np.outer(gram.diagonal(), gram.diagonal()))]

    def best(rows: np.ndarray, folds: int, tried: np.ndarray) -> tuple[Any, list[float]]:
        splits = list(
            StratifiedKFold(folds, shuffle=True, random_state=seed).split(rows, labels[rows])
        )
        candidates = list(itertools.product(grams, tried))
        scores = [
            [score(candidate, labels, rows[train], rows[test]) for train, test in splits]
            for candidate in nk.track(candidates, len(candidates), "SVMs")
        ]
        winner = int(np.argmax(np.mean(scores, axis=1)))
        return candidates[winner], scores[winner]

    tried = np.geomspace(1e-2, 1e4, costs)
    outer = StratifiedKFold(10, shuffle=True, random_state=seed).split(labels, labels)
    nested = [score(best(a, 5, tried[::NESTED_EVERY])[0], labels, a, b) for a, b in outer]
    return {"chosen_on_test_folds": best(np.arange(len(labels)), 10, tried)[1], "nested": nested}


def cora(noises: int) -> dict[str, Any]:
    data = nk.data.cora()
    net = nk.architectures.graph_network(2, pooled=False, w_std=1.0)
    words = data.graph.values.shape[-1]  # the paper does not divide by the number of features
    gram = words * np.asarray(net.kernels(data.graph).nngp[0, 0])
    between_nodes = nk.FunctionKernel(lambda a, b: gram[np.ix_(a[:, 0], b[:, 0])])
    targets, tried = np.eye(7)[data.labels[data.train]], np.geomspace(1e-3, 10, noises)
    curves: dict[str, list[float]] = {"validation": [], "test": []}
    for noise in tried:
        posterior = nk.GP(between_nodes, noise * gram.diagonal().mean()).condition(
            data.train, targets
        )
        for name, nodes in zip(curves, (data.validation, data.test), strict=True):
            curves[name].append(nk.data.accuracy(posterior.mean(nodes), data.labels[nodes]))
    winner = int(np.argmax(curves["validation"]))
    chosen = {name: curve[winner] for name, curve in curves.items()}
    return {
        **chosen,
        "noise": tried[winner],
        "first_variance": gram[0, 0],
        "noises": tried,
        "curves": curves,
    }


def compute(*, seed: int, blocks: list[int], layers: list[int], costs: int, noises: int) -> Any:
    return {"cora": cora(noises), "mutag": mutag(seed, blocks, layers, costs)}


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    ours, papers = summary["results"], summary["published"]
    fig, (left, right) = nk.plots.figure(2)
    folds = 100 * np.array([ours["mutag"]["chosen_on_test_folds"], ours["mutag"]["nested"]])
    nk.plots.points(
        left, [0.05, 1], folds.mean(1), folds.std(1), name="nnkernels ± s.d. over folds"
    )
    paper = papers["mutag"]
    nk.plots.points(
        left, -0.05, 100 * paper["accuracy"], 100 * paper["std"], name="Du et al. 2019", series=1
    )
    left.set_xticks([0, 1], ["on the test folds", "by nested validation"])
    left.set(xlim=(-0.5, 1.5), ylim=(65, 102))
    nk.plots.label(left, "Settings chosen", "Accuracy, %", "MUTAG")

    for series, (name, curve) in zip((2, 0), ours["cora"]["curves"].items(), strict=True):
        nk.plots.theory(
            right, ours["cora"]["noises"], 100 * np.array(curve), name=name, series=series
        )
    paper = papers["cora"]
    scores = [100 * paper["validation"], 100 * paper["test"]]
    nk.plots.points(right, [paper["noise"]] * 2, scores, name="Niu et al. 2023", series=1)
    right.set_xscale("log")
    nk.plots.label(right, "Noise, relative to the mean variance", "Accuracy, %", "Cora")
    nk.plots.save(fig, out / "graphs.png")


if __name__ == "__main__":
    runner.main("graphs", compute, draw, SETTINGS, QUICK, PUBLISHED)
