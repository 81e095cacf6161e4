"""Intervals for a study's scores, over both the training seeds and the choice of test pictures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from cfa_ext.scores import QUANTILES, Score

CONFIDENCE, RESAMPLES = 0.95, 400


@dataclass(frozen=True)
class Estimate:
    """One figure for each seed, and its mean over seeds for each resampling of the pictures."""

    by_seed: np.ndarray
    by_resample: np.ndarray

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Paired: both saw the same patches, noise and resamplings, so most variation cancels."""
        return Estimate(self.by_seed - other.by_seed, self.by_resample - other.by_resample)

    @property
    def value(self) -> float:
        return float(self.by_seed.mean())

    def interval(self, pictures: int) -> list[float]:
        """Student's interval for each source of variation that has two samples, in quadrature."""

        def half_width(deviation: float, count: int) -> float:
            return stats.t.ppf((1 + CONFIDENCE) / 2, count - 1) * deviation if count > 1 else 0.0

        seeds = len(self.by_seed)
        half = np.hypot(
            half_width(self.by_seed.std() / np.sqrt(max(seeds - 1, 1)), seeds),
            half_width(self.by_resample.std() * np.sqrt(pictures / max(pictures - 1, 1)), pictures),
        )
        return [self.value - float(half), self.value + float(half)]


def estimates(seeds: Sequence[Score]) -> dict[str, Estimate]:
    """Each of the protocol's figures. Whole pictures are resampled, as their patches are alike."""
    counts = np.array([patches.numel() for patches in seeds[0].patches])
    scored = np.flatnonzero(counts)

    def draws(size: int) -> np.ndarray:  # how often each resampling takes each picture
        return np.random.default_rng(0).multinomial(size, np.full(size, 1 / size), RESAMPLES)

    owner = np.repeat(np.arange(len(scored)), counts[scored])
    resampled = np.zeros((RESAMPLES, len(QUANTILES)))
    for score in seeds:
        values = np.concatenate([patches.flatten().numpy() for patches in score.patches])
        order = values.argsort()
        for row, times in zip(resampled, draws(len(scored)), strict=True):
            row += np.quantile(
                np.repeat(values[order], times[owner[order]]), list(QUANTILES.values())
            )
    by_picture = np.mean([score.pictures for score in seeds], axis=0)
    columns = dict(zip(QUANTILES, resampled.T / len(seeds), strict=True))
    columns["mean_psnr"] = draws(len(counts)) @ by_picture / len(counts)
    summaries = [score.summary() for score in seeds]
    return {
        key: Estimate(np.array([s[key] for s in summaries]), column)
        for key, column in columns.items()
    }
