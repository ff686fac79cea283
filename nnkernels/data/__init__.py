"""Data sets, and the preparation that papers apply to them."""

from nnkernels.data.graphs import NodeDataset, cora, mutag
from nnkernels.data.images import Dataset, cifar10, digits, fashion_mnist, mnist
from nnkernels.data.preparation import accuracy, balanced, one_hot, standardise_images
from nnkernels.data.sources import DataUnavailable

__all__ = [
    "DataUnavailable",
    "Dataset",
    "NodeDataset",
    "accuracy",
    "balanced",
    "cifar10",
    "cora",
    "digits",
    "fashion_mnist",
    "mnist",
    "mutag",
    "one_hot",
    "standardise_images",
]
