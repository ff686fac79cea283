"""Graph data sets."""

import io
from typing import NamedTuple

import numpy as np

from nnkernels.data.sources import DataUnavailable, Source
from nnkernels.inputs import Graphs

MUTAG = Source(
    "graphs/MUTAG",
    "https://raw.githubusercontent.com/ysig/GraKeL/24d496d8dac448bd520ac8d83b571fbaafc0db71"
    "/grakel/tests/data/MUTAG/",
    {
        "MUTAG_A.txt": "sha256:d9656ca7493f3445d737c711710bb36fd432dddd1c0ea32e1d4713c86ebd28e2",
        "MUTAG_graph_indicator.txt": (
            "sha256:7d520a4d6c7961c0cdeabe076d8fe27e795b6d373485c9a2b744987e560a2056"
        ),
        "MUTAG_graph_labels.txt": (
            "sha256:a1518ea39ba3426bd42f57396b9c4baffe68e9adc718caeeab0119c6591a5f2c"
        ),
        "MUTAG_node_labels.txt": (
            "sha256:678f429965490e84dd27713017538c995fc05d1621beac910848b600015ee863"
        ),
    },
)
CORA_HELP = (
    "Cora is published only as Python pickles, which nnkernels does not open. Convert the "
    "Planetoid files to graphs/cora.npz under NNKERNELS_DATA, as docs/experiments.md describes."
)


class NodeDataset(NamedTuple):
    """One graph, a label for each node, and the nodes of each split."""

    graph: Graphs
    labels: np.ndarray
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def mutag() -> tuple[Graphs, np.ndarray]:
    """188 molecules with one-hot atoms, and whether each is mutagenic.

    Debnath et al. 1991; Kriege and Mutzel 2012.
    """
    files = MUTAG.read(list(MUTAG.checksums))
    edges, owners, labels, atoms = (np.loadtxt(io.BytesIO(f), int, delimiter=",") for f in files)
    joint = np.zeros((len(atoms), len(atoms)), np.float32)
    joint[*(edges.T - 1)] = 1
    features = np.eye(atoms.max() + 1, dtype=np.float32)[atoms]
    members = [np.flatnonzero(owners == owner) for owner in np.unique(owners)]
    graphs = Graphs.pad([features[m] for m in members], [joint[np.ix_(m, m)] for m in members])
    return graphs, (labels == 1).astype(int)


def cora() -> NodeDataset:
    """2,708 papers with 1,433 words each, their citations, 7 topics and the standard split.

    McCallum et al. 2000; Sen et al. 2008; Yang, Cohen and Salakhutdinov 2016.
    """
    path = Source("graphs", "", {}).path("cora.npz")
    if not path.exists():
        raise DataUnavailable(CORA_HELP)
    with np.load(path, allow_pickle=False) as arrays:
        names = ("features", "edges", "labels", "train_idx", "val_idx", "test_idx")
        if missing := set(names) - set(arrays):
            raise ValueError(f"{path} lacks the arrays {sorted(missing)}. {CORA_HELP}")
        features, edges, *rest = (arrays[name] for name in names)
    return NodeDataset(Graphs(features[None], edges=np.r_[edges, edges[:, ::-1]][None]), *rest)
