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
        """Student's interval, with Satterthwaite's degrees of freedom for the two variances."""
        seeds = len(self.by_seed)
        freedoms = np.maximum([seeds - 1, pictures - 1], 1)
        variances = np.array([self.by_seed.var(), self.by_resample.var() * pictures]) / freedoms
        variances += 1e-30  # both are zero for one seed on one picture
        freedom = variances.sum() ** 2 / (variances**2 / freedoms).sum()
        half = float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom) * np.sqrt(variances.sum()))
        return [self.value - half, self.value + half]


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
