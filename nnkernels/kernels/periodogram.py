"""The sinusoids that stand out in a series, which need not be evenly spaced."""

import numpy as np

PER_CYCLE = 4  # frequencies tried, for each further cycle over the whole series
MOST_FREQUENCIES = 4096
TREND_DEGREE = 2


def strongest_waves(t: np.ndarray, y: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The frequencies and the variances of `count` waves in y, shaped (n, outputs), less its trend.

    Each is the highest peak of the periodogram, once the earlier ones are taken out.
    """
    span = np.ptp(t)
    if span == 0:
        return np.ones(count), np.zeros(count)
    t = (t - t.min()) / span
    nyquist = 0.5 / np.median(np.diff(np.unique(t)))
    cycles = 1.5 + np.arange(np.clip(PER_CYCLE * (nyquist - 1.5), 1, MOST_FREQUENCIES)) / PER_CYCLE
    waves = np.exp(2j * np.pi * np.outer(cycles, t).astype(np.float32))
    rest = _less_its_fit(y, np.vander(t, TREND_DEGREE + 1))
    found = []
    for _ in range(count):
        power = (np.abs(waves @ rest.astype(np.float32)) ** 2).sum(1)
        peak = cycles[power.argmax()]
        angles = 2 * np.pi * peak * t
        # An amplitude that changes with time would leave side lobes, to be found as new waves.
        basis = np.stack([np.cos(angles), np.sin(angles)], 1)
        before, rest = rest, _less_its_fit(rest, np.hstack([basis, basis * t[:, None]]))
        found.append((peak / span, np.mean((before - rest) ** 2)))
    frequencies, variances = np.transpose(found)
    return frequencies, variances


def _less_its_fit(y: np.ndarray, basis: np.ndarray) -> np.ndarray:
    return y - basis @ np.linalg.lstsq(basis, y)[0]
