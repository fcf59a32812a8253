"""The manifest's description of a model whose code has a variable length."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class AllocationRule:
    """The parameters of reverse water-filling, with which the runtime computes the rate map.

    Attributes:
        moment_order: The order of the absolute moment that estimates a coefficient's variance.
        sharpness: The slope of the sigmoid that compares a log variance with the threshold.
    """

    moment_order: float
    sharpness: float

    def __post_init__(self) -> None:
        if not (0.1 <= self.moment_order <= 4 and 0 < self.sharpness < math.inf):
            raise ValueError(f"moment_order must be 0.1 to 4 and sharpness positive, got {self}")


@dataclass(frozen=True)
class VariableRateInfo:
    """The geometry of a dense code, of which each cell transmits only its first channels.

    Attributes:
        code_stride: The pixels per code position, along each axis.
        cell_size: The pixels per entry of the rate map, along each axis.
        channel_counts: The transmitted channels for each level of the rate map, ascending.
        allocation: The rule that computes the rate map, or None if the encoder graph outputs it.
    """

    code_stride: int
    cell_size: int
    channel_counts: tuple[int, ...]
    allocation: AllocationRule | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.code_stride <= self.cell_size or self.cell_size % self.code_stride:
            raise ValueError(f"cell_size must be a multiple of code_stride, got {self}")
        counts = (-1, *self.channel_counts)
        if len(counts) < 3 or any(lower >= upper for lower, upper in pairwise(counts)):
            raise ValueError(f"channel_counts must be two or more ascending counts, got {self}")

    @property
    def positions_per_cell(self) -> int:
        """The number of code positions that share one entry of the rate map."""
        return (self.cell_size // self.code_stride) ** 2
