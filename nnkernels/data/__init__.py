"""Image data sets, and the preparation that papers apply to them."""

from nnkernels.data.images import Dataset, cifar10, digits, fashion_mnist, mnist
from nnkernels.data.preparation import accuracy, balanced, one_hot, standardise_images
from nnkernels.data.sources import DataUnavailable

__all__ = [
    "DataUnavailable",
    "Dataset",
    "accuracy",
    "balanced",
    "cifar10",
    "digits",
    "fashion_mnist",
    "mnist",
    "one_hot",
    "standardise_images",
]
