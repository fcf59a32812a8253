"""Divides a frame's symbols among its tiles at one threshold, and finds the budget for a PSNR."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgejscc.variable_rate.tiles import RateCurve


def divide_budget(curves: Sequence[RateCurve], symbol_budget: int) -> tuple[int, ...]:
    """Return each tile's symbol count. The counts sum to `symbol_budget` if the curves reach it.

    `symbol_budget` must be at least the sum of the curves' first counts, and no tile gets fewer.
    """
    counts = np.array([curve.symbol_counts for curve in curves])
    totals = counts.sum(axis=0)
    upper = int(np.searchsorted(totals, symbol_budget).clip(1, len(totals) - 1))
    increments = counts[:, upper] - counts[:, upper - 1]
    remaining = min(symbol_budget, totals[upper]) - totals[upper - 1]
    cumulative = np.rint(increments.cumsum() / max(increments.sum(), 1) * remaining)
    return tuple(map(int, counts[:, upper - 1] + np.diff(cumulative, prepend=0)))


class PsnrCurve:
    """A frame's estimated PSNR as a function of its symbol count, from each tile's curve."""

    def __init__(self, curves: Sequence[RateCurve]) -> None:
        totals = np.sum([curve.symbol_counts for curve in curves], axis=0)
        weights = [max(curve.valid_cell_count, 1e-9) for curve in curves]
        mses = np.average([curve.mses for curve in curves], 0, weights)
        self._log_counts = np.log(totals)
        self._psnrs_db = -10 * np.log10(mses)

    def estimate_psnr(self, symbol_counts: Sequence[int]) -> NDArray[np.float64]:
        """Return the PSNR in dB of a frame of each of `symbol_counts`."""
        return np.asarray(np.interp(np.log(symbol_counts), self._log_counts, self._psnrs_db))
