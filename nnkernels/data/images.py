"""Image classification data sets."""

import math
from typing import NamedTuple

import numpy as np
lazy from sklearn.datasets import load_digits

from nnkernels.checks import as_count
from nnkernels.data.sources import Source

IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
MNIST = Source(
    "mnist",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    {
        IDX_FILES[0]: "md5:6bbc9ace898e44ae57da46a324031adb",
        IDX_FILES[1]: "md5:a25bea736e30d166cdddb491f175f624",
        IDX_FILES[2]: "md5:2646ac647ad5339dbf082846283269ea",
        IDX_FILES[3]: "md5:27ae3e4e09519cfbb04c329615203637",
    },
)
FASHION_MNIST = Source(
    "fashion-mnist",
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    {
        IDX_FILES[0]: "md5:f4a8712d7a061bf5bd6d2ca38dc4d50a",
        IDX_FILES[1]: "md5:9018921c3c673c538a1fc5bad174d6f9",
        IDX_FILES[2]: "md5:8181f5470baa50b63fa0f6fddb340f0a",
        IDX_FILES[3]: "md5:15d484375f8d13e6eb1aabb0c3f46965",
    },
)
CIFAR10 = Source(
    "cifar-10-batches-bin",
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    {
        "data_batch_1.bin": "sha1:aadd24acce27caa71bf4b10992e9e7b2d74c2540",
        "data_batch_2.bin": "sha1:c0ba65cce70568cd57b4e03e9ac8d2a5367c1795",
        "data_batch_3.bin": "sha1:1dd00a74ab1d17a6e7d73e185b69dbf31242f295",
        "data_batch_4.bin": "sha1:aab85764eb3584312d3c7f65fd2fd016e36a258e",
        "data_batch_5.bin": "sha1:26e2849e66a845b7f1e4614ae70f4889ae604628",
        "test_batch.bin": "sha1:67eb016db431130d61cd03c7ad570b013799c88c",
    },
    archive_checksum="md5:c32a1d4ab5d03f1284b67883e8d87530",
)
CIFAR_BATCH = 10_000


class Dataset(NamedTuple):
    """Images shaped (n, height, width, channels) with values in [0, 1], and labels from 0 to 9."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def digits(n_train: int = 1200, seed: int = 0) -> Dataset:
    """scikit-learn's 1,797 digits of 8 x 8 pixels, shuffled and split. Needs no download.

    Alpaydin and Kaynak 1998, Optical Recognition of Handwritten Digits.
    """
    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(labels))
    images = (pixels / 16).astype(np.float32).reshape(-1, 8, 8, 1)
    train, test = np.split(order, [_training_size(n_train, len(labels) - 1)])
    return Dataset(images[train], labels[train], images[test], labels[test])


def mnist() -> Dataset:
    """60,000 and 10,000 digits of 28 x 28 pixels. LeCun, Cortes and Burges 1998."""
    return _read_idx(MNIST)


def fashion_mnist() -> Dataset:
    """60,000 and 10,000 garments of 28 x 28 pixels. Xiao, Rasul and Vollgraf 2017."""
    return _read_idx(FASHION_MNIST)


def cifar10(n_train: int = 50_000) -> Dataset:
    """The first `n_train` training images, and 10,000 test images, of 32 x 32 colour pixels.

    Only the batch files that hold them are needed. Krizhevsky, Nair and Hinton 2009.
    """
    batches = math.ceil(_training_size(n_train, 5 * CIFAR_BATCH) / CIFAR_BATCH)
    names = [f"data_batch_{number}.bin" for number in range(1, batches + 1)]
    records = np.frombuffer(b"".join(CIFAR10.read([*names, "test_batch.bin"])), np.uint8)
    labels, planes = np.split(records.reshape(-1, 1 + 3 * 32 * 32), [1], axis=1)
    x = _unit_range(planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    y = labels[:, 0].astype(int)
    return Dataset(x[:n_train], y[:n_train], x[-CIFAR_BATCH:], y[-CIFAR_BATCH:])


def _read_idx(source: Source) -> Dataset:
    files = source.read(IDX_FILES)
    x_train, x_test = (
        _unit_range(np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28, 1))
        for images in files[::2]
    )
    y_train, y_test = (np.frombuffer(y, np.uint8, offset=8).astype(int) for y in files[1::2])
    return Dataset(x_train, y_train, x_test, y_test)


def _unit_range(pixels: np.ndarray) -> np.ndarray:
    return pixels.astype(np.float32, order="C") / 255


def _training_size(n_train: int, most: int) -> int:
    if as_count(n_train, "n_train") > most:
        raise ValueError(f"n_train can be at most {most:,}, not {n_train:,}.")
    return n_train
