"""Networks that several test files share, and a generator of random ones."""

import numpy as np

import nnkernels as nk

RELU1 = nk.Sequential(nk.Dense(), nk.Relu(), nk.Dense())

# Every basic kind of layer. Its skip follows a Relu, which neural-tangents refuses.
OPENING = nk.Sequential(
    nk.Conv((3, 3), w_std=1.4, b_std=0.1),
    nk.Relu(),
    nk.Residual(nk.Conv((3, 3)), nk.Relu(), nk.Conv((3, 3))),
    nk.AvgPool((2, 2)),
    nk.GlobalAvgPool(),
    nk.Dense(w_std=1.0),
)


def mlp(depth, activation=nk.Relu, w_std=1.4, b_std=0.1):
    dense = nk.Dense(w_std=w_std, b_std=b_std)
    return nk.Sequential(*[dense, activation()] * depth, dense)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


class RandomNetwork:
    """A seeded network that neural-tangents also accepts, and the shape of its examples."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.axes = seed % 4
        self.shape = tuple(self.rng.integers(4, (0, 13, 8, 6)[self.axes], self.axes).tolist())
        self.example = (*self.shape, self.pick(2, 3, 10))
        layers = [self.affine()]
        for _ in range(self.rng.integers(1, 4)):
            layers += self.pick(self.plain, self.plain, self.skip, self.branches, self.pool)()
        layers += [self.activation(), self.pick(nk.Flatten, nk.GlobalAvgPool)(), self.dense()]
        self.net = nk.Sequential(*layers, *[self.activation(), self.dense()] * self.pick(0, 1))

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def scales(self):
        return {"w_std": self.rng.uniform(0.8, 1.8), "b_std": self.pick(None, self.rng.uniform())}

    def activation(self):
        return self.pick(nk.Relu, nk.Erf)()

    def dense(self):
        return nk.Dense(**self.scales())

    def window(self, keep_shape):
        size = tuple(int(self.rng.integers(1, min(extent, 4) + 1)) for extent in self.shape)
        if keep_shape:
            return size, {"strides": 1, "padding": self.pick("SAME", "CIRCULAR")}
        strides = tuple(self.pick(1, 1, 2, 3) for _ in size)
        padding = self.pick("SAME", "VALID", "CIRCULAR")
        lost = [w - 1 if padding == "VALID" else 0 for w in size]
        self.shape = tuple(
            -((x - n) // s) for n, x, s in zip(self.shape, lost, strides, strict=True)
        )
        return size, {"strides": strides, "padding": padding}

    def affine(self, keep_shape=False):
        if not self.axes or self.rng.uniform() < 0.15:
            return self.dense()
        size, options = self.window(keep_shape)
        return nk.Conv(size, **options, **self.scales())

    def plain(self):
        if self.rng.uniform() < 0.5:
            return [self.activation(), self.affine()]
        return [self.activation(), self.affine(keep_shape=True)] * 3  # folds into a loop

    def skip(self):
        return [nk.Residual(self.activation(), self.affine(keep_shape=True))] * self.pick(1, 2)

    def branches(self):
        inner = [self.affine(keep_shape=True), *self.pool(keep_shape=True), self.activation()]
        return [nk.Sum(self.affine(keep_shape=True), nk.Sequential(*inner, self.dense()))]

    def pool(self, keep_shape=False):
        if not self.axes:
            return []
        size, options = self.window(keep_shape)
        return [nk.AvgPool(size, **options)]
