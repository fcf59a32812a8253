"""The grid, the channel and the seeds of an evaluation."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from edgejscc.errors import InputError
from edgejscc.evaluation.image_scores import ImageScorer
from edgejscc.link.channels import Channel
from edgejscc.rate import validate_snr
from edgejscc.tasks.base import OperatingPoint
from edgejscc.tasks.reconstruction.metric import compute_image_scores

MAX_DECODES_PER_IMAGE = 100_000


@dataclass(frozen=True)
class EvaluationConfig:
    """What every system of an evaluation is measured under.

    Attributes:
        snrs_db: The channel's SNRs.
        cbrs: The rates, in complex symbols per source value.
        assumed_snrs_db: Each adds a sweep in which the transmitter assumes that SNR.
        blind_decoder: Whether the decoder assumes it too, instead of getting the channel's.
        trial_count: The number of noise realizations for each image and point.
        seed: The root of all noise seeds.
        channel: The impairments besides noise.
        link: Whether to use the link layer. By default, every channel but AWGN does.
        free_side_information: Whether the symbol counts exclude side information.
        image_scorer: Computes the scores of one reconstruction.
    """

    snrs_db: tuple[float, ...]
    cbrs: tuple[Fraction, ...]
    assumed_snrs_db: tuple[float, ...] = ()
    blind_decoder: bool = False
    trial_count: int = 3
    seed: int = 0
    channel: Channel = field(default_factory=Channel)
    link: bool | None = None
    free_side_information: bool = False
    image_scorer: ImageScorer = field(default_factory=lambda: compute_image_scores)

    def __post_init__(self) -> None:
        for snr_db in (*self.snrs_db, *self.assumed_snrs_db):
            validate_snr(snr_db)
        if self.blind_decoder and not self.assumed_snrs_db:
            raise InputError("`blind_decoder` requires an SNR to assume. Add `assumed_snr_db`.")
        point_count = len(self.snrs_db) * len(self.cbrs) * (1 + len(self.assumed_snrs_db))
        if not 1 <= point_count * self.trial_count <= MAX_DECODES_PER_IMAGE:
            raise InputError(
                f"{point_count} operating points with `draws={self.trial_count}` require "
                f"{point_count * self.trial_count} decodes of each image. "
                f"The allowed range is 1 to {MAX_DECODES_PER_IMAGE}."
            )

    def list_points(self, cbrs: Iterable[Fraction] | None = None) -> list[OperatingPoint]:
        """Return the grid by assumed SNR, CBR and channel SNR. `cbrs` overrides the rates."""
        return [
            OperatingPoint(cbr, snr_db, assumed_snr_db)
            for assumed_snr_db in (None, *self.assumed_snrs_db)
            for cbr in cbrs or self.cbrs
            for snr_db in self.snrs_db
        ]

    def make_noise_seeds(self, sample_index: int) -> list[int]:
        """Return one seed per trial. They depend on no system or point, so results are paired."""
        sequence = np.random.SeedSequence([self.seed, sample_index])
        return [int(seed) for seed in sequence.generate_state(self.trial_count, np.uint64)]
