"""Data sets, and the preparation that papers apply to them."""

from nnkernels.data.graphs import NodeDataset, cora, mutag
from nnkernels.data.images import Dataset, cifar10, digits, fashion_mnist, mnist
from nnkernels.data.preparation import accuracy, balanced, one_hot, standardise_images
from nnkernels.data.sources import DataUnavailable
from nnkernels.data.tables import airline, co2, uci, uci_dkl

__all__ = [
    "DataUnavailable",
    "Dataset",
    "NodeDataset",
    "accuracy",
    "airline",
    "balanced",
    "cifar10",
    "co2",
    "cora",
    "digits",
    "fashion_mnist",
    "mnist",
    "mutag",
    "one_hot",
    "standardise_images",
    "uci",
    "uci_dkl",
]
